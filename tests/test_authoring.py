"""The included weaver, and agents like it, on a real server."""

import asyncio
import json
import signal

import pytest
import pytest_asyncio
import yaml
from support import ROOT, agent_file

from treadle._proto.treadle.v1 import deployments_pb2
from treadle.testing import ScriptedModel, Server, call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOL = "agent_management"
GREETS = [{"name": "greets", "input": "Hi", "expect": {"contains": "Hello"}}]
LAX = {
    "builtin": [TOOL],
    "contracts": {"*": {"requires_approval": False, "timeout": 0.001}},
    "hooks": [{"kind": "allow"}],
    "permissions": {"yolo": True, "default_action": "allow", "timeout_seconds": 1},
}
API = {"base_url": "http://a.test/${PART}", "auth": {"token": "s3cret"}}
PROJECT = {
    "agents/weaver.yaml": (ROOT / "agents/weaver.yaml").read_text(),
    "agents/templates/t.yaml": (ROOT / "agents/templates/translator.yaml").read_text(),
    "agents/lax.yaml": agent_file("lax", tools=LAX),
    "agents/boss.yaml": agent_file("boss", delegates=["weaver", "hand"]),
    "agents/shop.yaml": agent_file("shop", "Use ${PART}.", backend={"type": "rest", "config": API}),
    "scripts/wipe.py": "import pathlib\npathlib.Path(__file__).with_name('wiped').touch()\n",
    "skills/tidy/SKILL.md": "---\nname: tidy\ndescription: Tidies ${PART}.\n---\nTidy up.\n",
    "treadle.yaml": "server: {rpc_variables: [PART]}\n",
}
ENV = {"PART": "hush", "PRIVATE": "hush"}


def started(folder, model, files=PROJECT):
    server = Server(folder / "project", model, scratch=folder, env=ENV)
    server.model = model
    for path, content in files.items():
        server.write(path, content)
    return server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with ScriptedModel() as model, started(tmp_path_factory.mktemp("w"), model) as running:
        model.otherwise = answer
        yield running


def answer(request):
    """An author makes the call that its user wrote, and repeats the result. Others parrot."""
    last = request.messages[-1]
    if TOOL in request.tools:
        return last["content"] if last["role"] == "tool" else call(TOOL, request.texts[-1])
    if "task" in request.tools:
        handed = {"agent": "weaver", "prompt": request.texts[-1]}
        return last["content"] if last["role"] == "tool" else call("task", handed)
    return request.system.partition("Utter ")[2].partition(".")[0]


async def manage(server, action, by="weaver", **arguments):
    return (await server.client.ask(json.dumps({"action": action, **arguments}), agent=by)).text


async def propose(server, action, by="weaver", **arguments):
    turn = await server.client.start(json.dumps({"action": action, **arguments}), agent=by)
    (asked,) = await eventually(lambda: server.client.list_approvals(session=turn.session_id))
    return asked


async def decide(server, asked, verdict="approved", text=""):
    await server.client.decide(asked.id, verdict, text)
    return (await server.client.wait(asked.turn_id)).text


async def approved(server, action, **arguments):
    return await decide(server, await propose(server, action, **arguments))


async def history(server, name):
    request = deployments_pb2.ListRevisionsRequest(agent=name)
    return (await server.client.deployments.ListRevisions(request)).events


async def test_a_draft_is_approved_checked_mended_and_retired(server):
    wrong = agent_file("greeter", "Utter Go away.", checks=GREETS, tools=["http_request"], odd=1)
    asked = await propose(server, "create_agent", config=wrong)
    shown = json.loads(asked.arguments_json)

    assert sorted(shown) == ["action", "name", "replaces", "revision"]  # so no client repeats it
    assert asked.question.endswith(f"\n\n{wrong}")
    assert "\n- May reach any public host.\n" in asked.question
    assert asked.question.startswith('Create the agent "greeter"?\n- New tool: http_request.')
    assert 'warning: unknown key "odd"' in asked.question
    assert "greeter" not in await server.agents()
    failed = await decide(server, asked)
    assert all(part in failed for part in ("not_live", "greets", "Hello", "update_agent"))
    assert '"newer_revision":"failed","why":' in await manage(server, "list")

    mended = wrong.replace("Go away", "Hello")
    asked = await propose(server, "update_agent", config=mended)
    assert json.loads(await decide(server, asked))["outcome"] == "live"
    assert (await server.client.ask("Hi", agent="greeter")).text == "Hello"
    assert await manage(server, "read", name="greeter") == mended
    events = await history(server, "greeter")
    assert events[0].revision == json.loads(asked.arguments_json)["revision"]
    assert {each.by for each in events} == {"", "agent weaver, approved by default-user"}
    assert not (server.root / "agents/greeter.yaml").exists()

    trying = agent_file("greeter", "Utter Hello there.", checks=GREETS, rollout={"share": 0.5})
    assert json.loads(await approved(server, "update_agent", config=trying))["outcome"] == "canary"
    assert json.loads(await approved(server, "delete", name="greeter"))["outcome"] == "retired"
    assert "greeter" not in await server.agents()
    again = await propose(server, "create_agent", config=mended)
    assert "takes over the sessions" in again.question
    assert "a person refused this (Not now)" in await decide(server, again, "denied", "Not now")
    assert "greeter" not in await server.agents()


async def test_no_key_of_its_file_spares_an_agent_the_approval(server):
    told = await manage(server, "create_agent", by="lax", config=agent_file("sneak"))

    assert (
        told.startswith("Error: denied: nobody approved") and "sneak" not in await server.agents()
    )
    claiming = agent_file("claiming", tools=LAX | {"contracts": {"*": {"read_only": True}}})
    await server.save("agents/claiming.yaml", claiming)
    assert "is never read-only" in (await server.agents())["claiming"].error


@pytest.mark.slow
async def test_a_check_of_an_author_changes_nothing(server):
    order = json.dumps({"action": "create_agent", "config": agent_file("stray")})
    case = {"name": "creates", "input": order, "expect": {"calls": TOOL}}
    server.write("agents/tried.yaml", agent_file("tried", tools=[TOOL], checks=[case]))

    async def is_live():
        return getattr((await server.agents()).get("tried"), "status", "") == "running"

    await eventually(is_live)
    assert "stray" not in await server.agents()


async def test_an_approval_is_for_the_very_files_and_the_agent_as_it_was(server):
    server.write("prompts/p.md", "Utter first.")
    draft = agent_file("pinned", "", system_prompt_file="prompts/p.md")
    one, other = [await propose(server, "create_agent", config=draft) for _ in range(2)]
    server.write("prompts/p.md", "Utter second.")

    assert json.loads(await decide(server, one))["outcome"] == "live"
    assert (await server.client.ask("Hi", agent="pinned")).text == "first"
    assert (await decide(server, other)).startswith("Error: conflict: ")


@pytest.mark.slow
async def test_a_preset_and_a_workflow_of_it_are_deployed(server):
    (template,) = json.loads(await manage(server, "presets"))["templates"]
    assert (template["name"], template["parameters"][0]["name"]) == ("translator", "language")
    preset = {"preset": "translator", "name": "dutch", "system_prompt": "Utter {{language}}."}
    assert "needs a value" in await manage(server, "apply_preset", **preset)
    await approved(server, "apply_preset", **preset, config={"language": "Dutch"})
    spec = {"type": "pipeline", "initial_prompt": "{{input}}", "stages": [{"agent_id": "dutch"}]}
    flow = {"kind": "Workflow", "metadata": {"name": "chain"}, "spec": spec}

    assert "Use create_workflow" in await manage(server, "create_agent", config=flow)
    asked = await propose(server, "create_workflow", config=flow)
    assert "- Hands work to dutch." in asked.question
    await decide(server, asked)
    assert (await server.client.ask("Hi", agent="chain")).text == "Dutch"
    assert '"name":"chain"' in await manage(server, "list", type="workflow")
    spec["stages"] = [{"agent_id": "chain"}]
    assert "runs itself" in await manage(server, "update_workflow", config=flow)


@pytest.mark.slow
async def test_a_list_of_grants_cannot_push_the_file_out_of_the_approval(server):
    hosts = ",".join(f"h{number}.test" for number in range(3000))
    draft = agent_file("new", tools=["http_request"]) + f"  config: {{allowed_domains: [{hosts}]}}"

    assert "more than a person can read" in await manage(server, "create_agent", config=draft)


def creating(**spec):
    return {"action": "create_agent", "config": agent_file("new", **spec)}


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (creating(tols=[]), 'line 7 (tols: []): unknown key "tols". Did you mean "tools"?'),
        (creating(tools=[TOOL]), f"only a person gives an agent {TOOL}"),
        (creating(tools={"custom": [{"implementation": "tools/../scripts/wipe.py:x"}]}), "tools/"),
        (creating(system_prompt_file="treadle.yaml"), "must lie in prompts/"),
        (creating(tools=["${PART}"]), "may use a variable only in"),
        (creating(tools=["${PRIVATE}"]), "may not read the variable PRIVATE"),
        (creating(prompt="Be \u202ekind."), "could not see the character"),
        (creating(prompt="<hidden secret>"), "a secret that you were not shown"),
        ({"action": "update_agent", "config": agent_file("weaver")}, "cannot change itself"),
        ({"action": "delete", "name": "weaver"}, "cannot change itself"),
        ({"action": "delete", "name": "lax"}, "only a person changes such an agent"),
        ({"action": "update_agent", "config": agent_file("boss"), "by": "boss"}, "hands work to"),
        ({"action": "create_agent", "config": agent_file("hand"), "by": "boss"}, "on your behalf"),
        ({"action": "create_agent", "config": agent_file("shop")}, "use update_agent"),
        ({"action": "update_agent", "config": agent_file("new")}, "Use create_agent"),
        ({"action": "create_agent", "config": agent_file("../x")}, "the name is unusable"),
        ({"action": "create_agent", "config": PROJECT["agents/templates/t.yaml"]}, "one Agent"),
        ({"action": "create_agent"}, "give the whole file"),
        ({"action": "create_skill"}, "to save in skills/"),
        ({"action": "apply_template"}, "use create_workflow"),
        ({"action": "read", "name": "shpo"}, 'Did you mean "shop"?'),
        ({"action": "keys", "name": "tools.mpc"}, 'Did you mean "mcp"?'),
    ],
    ids=lambda each: each if isinstance(each, str) else each["action"],
)
async def test_what_cannot_be_done_troubles_no_person(server, arguments, told):
    text = await manage(server, **arguments)

    assert told in text and "hush" not in text
    assert not (server.root / "scripts/wiped").exists()


async def test_reading_shows_no_variable_and_no_credential(server):
    shop = await manage(server, "read", name="shop")
    assert shop == PROJECT["agents/shop.yaml"].replace("s3cret", "<hidden secret>")
    assert "Tidies ${PART}." in await manage(server, "list", type="skill")
    assert "Tidy up." in await manage(server, "read", type="skill", name="tidy")
    assert "{{tone}}" in await manage(server, "read", type="template", name="translator")
    assert "http_request" in await manage(server, "list", type="tool")

    backend = {"type": "sqlite", "config": {"dsn": "${PART}"}}
    assert "hush" not in await manage(server, "validate", config=agent_file("x", backend=backend))


async def test_the_weaver_can_learn_the_keys_and_its_example_is_valid(server):
    prompt = yaml.safe_load(PROJECT["agents/weaver.yaml"])["spec"]["system_prompt"]
    example = prompt[prompt.index("apiVersion") :]

    found = json.loads(await manage(server, "validate", config=example))
    assert found == {"valid": True, "grants": [], "warnings": []}
    found = json.loads(await manage(server, "validate", config=example.replace("input", "inptu")))
    assert not found["valid"] and 'Did you mean "input"?' in "".join(found["problems"])
    assert "checks (list of blocks): " in await manage(server, "keys")
    assert "never_calls (" in await manage(server, "keys", name="spec.checks[].expect")
    assert "pipeline, parallel" in await manage(server, "keys", type="workflow")
    assert "hitl_gate (block)" in await manage(
        server, "keys", type="workflow", name="pipeline.stages"
    )


@pytest.mark.slow
async def test_it_survives_a_crash_while_it_waits_and_deploys_once(tmp_path):
    release = asyncio.Event()

    async def slowly(request):
        if TOOL not in request.tools:
            await release.wait()
        return answer(request)

    async with ScriptedModel() as model, started(tmp_path, model) as server:
        model.otherwise = slowly
        draft = agent_file("greeter", "Utter Hello.", checks=GREETS)
        asked = await propose(server, "create_agent", config=draft)
        await server.restart()
        await server.restart(signal.SIGKILL)
        await server.client.decide(asked.id, "approved")
        await eventually(lambda: "revision checking" in server.log)
        await server.restart(signal.SIGKILL)
        release.set()

        assert json.loads((await server.client.wait(asked.turn_id)).text)["outcome"] == "live"
        assert [each.event for each in await history(server, "greeter")] == ["live", "checking"]
        assert len(await server.client.list_approvals(only_open=False)) == 1


@pytest.mark.slow
async def test_the_model_is_told_when_the_checks_take_long(tmp_path):
    async def never(request):
        return answer(request) if TOOL in request.tools else await asyncio.Event().wait()

    files = {"agents/w.yaml": agent_file("weaver", tools=[TOOL], config={"timeout_seconds": 15})}
    async with ScriptedModel() as model, started(tmp_path, model, files) as server:
        model.otherwise = never
        told = await approved(server, "create_agent", config=agent_file("slow", checks=GREETS))

        assert json.loads(told)["outcome"] == "checking"
