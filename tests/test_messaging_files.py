"""Coordinator files, and what outlasts a server."""

import asyncio
import signal

import pytest
from messaging_support import User, quiet, send, team
from support import agent_file, history, outside_folder, refused, weave
from workflow_support import Cast, members

from treadle.spec.layouts import parse_file
from treadle.spec.limits import Limits
from treadle.testing import Reply, call, eventually

OLDER = """
name: old
system_prompt: boss
rom: none
workflow:
  agents:
    - {name: scout, role: You scout., tools: [contact_human]}
"""


@pytest.mark.parametrize(
    ("roles", "spec", "problem"),
    [
        (["a", "a"], {}, 'two members are called "a"'),
        (["a", "b]"], {}, "a name in a team"),
        (["lead"], {"entrypoint": "laed"}, 'Did you mean "lead"?'),
        (["a"], {"agents": [{"name": "a"}]}, '"agents.agent" is missing'),
        (["a"], {"agents": []}, "1 to 50 members"),
        (["a"], {"communication": {"hub": "a"}}, 'warning: "hub" has no effect'),
        (["a"], {"config": {"timeout_seconds": 5}}, 'warning: "timeout_seconds" has no effect'),
    ],
)
def test_a_mistake_in_a_team_is_explained(roles, spec, problem):
    ((path, text),) = team("crew", *roles, **spec).items()
    (found,) = parse_file(path, text.encode(), Limits()).problems
    assert problem in str(found)


@pytest.mark.slow
async def test_looms_brainstorm_runs(serve, model):
    folder = outside_folder("loom", "samples", "brainstorm-session")
    server = await serve({str(p.relative_to(folder)): p.read_text() for p in folder.glob("*/*")})

    def play(request):
        name, heard = request.system.partition("# Your team\nYou are ")[2], request.texts[-1]
        if heard != "Ideas?" and not heard.endswith("FROM brainstorm-session]:\n\nI have one."):
            return "Noted."
        assert name.startswith("brainstorm-session")
        return call("publish", {"topic": "brainstorm-chat", "message": "I have one."})

    model.otherwise = play
    reply = await weave(server, "Ideas?", agent_id="brainstorm-session")
    await quiet(server)
    heard = [text for role, text in await history(server, reply.session_id) if role == "user"]
    assert sorted(heard[1:]) == [
        f"[BROADCAST on topic 'brainstorm-chat' FROM brainstorm-session:{role}]:\n\nI have one."
        for role in ("analyst", "creative")
    ]


@pytest.mark.slow
async def test_members_follow_their_files_and_none_is_the_default(serve, model):
    files = {"agents/solo.yaml": agent_file("boss", "boss", rom="none", tools=["send_message"])}
    server = await serve(files | team("crew", "boss", "ann") | {"workflows/old.yaml": OLDER})
    cast = Cast(model)
    assert "only the copies that a coordinator" in server.log
    assert 'no file defines an agent "ann"' in (await server.agents())["crew:ann"].error
    assert (await weave(server, "Hi")).agent_id == (await server.agents())["boss"].id
    cast.will("boss", send("ann", "Hi"))
    assert "Its file has an error" in (await weave(server, "go", agent_id="crew")).text

    for prompt in ("first", "second"):  # by the file's stem, whatever the agent is called
        await server.save("agents/ann.yaml", agent_file("other", prompt, rom="none"))
        assert (await weave(server, "Hi", agent_id="crew:ann")).text == f"{prompt}(Hi)"
    await server.save("agents/ann.yaml", "spec: [")
    await server.restart()
    assert (await weave(server, "Hi", agent_id="crew:ann")).text == "second(Hi)"

    model.otherwise = lambda r: send("scout", "Go") if r.texts[-1] == "go" else "Fine."
    reply = await weave(server, "go", agent_id="old")
    await quiet(server)
    assert ("user", "[MESSAGE FROM old:scout]:\n\nFine.") in await history(server, reply.session_id)
    (scout,) = (each for each in model.requests if "You are old:scout" in each.system)
    assert "contact_human" in scout.tools


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_stop_in_mid_exchange_delivers_each_message_once(serve, model, how):
    files = members("boss", "ann", "bob") | team("crew", "boss", "ann", "bob")
    server = await serve(files | {"treadle.yaml": "server: {drain_seconds: 0}"})
    cast, never, ada = Cast(model), asyncio.Event(), User(server)
    cast.will("boss", send("ann", "one"), send("ann", "two"), "Asked.")
    cast.will("ann", send("bob", "three"), Reply("Held here.", hold=never))
    cast.will("bob", Reply("Held too.", hold=never))
    await ada.put("k", "kept")
    stream = await ada.subscribe("*")
    session = (await weave(server, "go", agent_id="crew")).session_id
    await eventually(lambda: not (cast.lines["ann"] or cast.lines["bob"]))
    cast.will("ann", "A1", "A2", "A3")
    cast.will("bob", "B")

    async def hear_the_end():
        with refused("UNAVAILABLE"):
            await stream.read()

    server.process.send_signal(how)
    await hear_the_end()
    await server.process.wait()
    await server.restart()
    await quiet(server)

    def heard(texts):
        return [text.rpartition("\n")[2] for text in texts if text.startswith("[MESSAGE")]

    asked = dict(cast.asked)
    assert heard(asked["ann"].texts) == ["one", "two", "B"]
    assert heard(asked["bob"].texts) == ["three"]
    assert heard(text for _, text in await history(server, session)) == ["A2", "A3"]
    assert await ada.get("k") == "kept"
