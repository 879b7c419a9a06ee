import asyncio
import signal
from itertools import pairwise

import pytest
from cli_support import Treadle
from library_support import active, everything, pattern_file, skill_file, skills, starts_with
from memory_support import Windowed, words
from routing_support import agents, fresh
from sharing_support import module_fixture, serving, shares_server
from support import agent_file, history, journal, weave

from treadle._proto.loom.v1 import task_pb2
from treadle._proto.treadle.v1 import library_pb2, sessions_pb2
from treadle.testing import Failure, Reply, call, eventually

AUTO = {"mode": "auto"}
MARKDOWN = """---
name: refunds
description: Refunds: who gets one # and when
---
Read references/policy.md. The key is ${TREADLE_LLM_PROVIDER}.

## When to Use
- A customer wants their money back
"""
STEPS = [{"title": "Pack"}, {"title": "Ship", "depends_on": [0]}]
FILES = {
    **skills(
        plain={"trigger": {"slash_commands": ["/Simple"], "keywords": ["sort names"]}},
        tuning={"trigger": AUTO | {"keywords": ["slow query"]}, "pattern_refs": ["indexes"]},
        other={},
        glued={"sticky": True},
        style={"metadata": {"version": "1.10", "labels": {"team": "a"}}},
        dated={"metadata": {"version": "1.9", "labels": {"team": "a"}}},
        risky={"metadata": {"risk_level": "HIGH"}, "trigger": AUTO | {"keywords": ["drop tables"]}},
        files={"tools": {"required_tools": ["file_write"], "excluded_tools": ["work*"]}},
        long={
            "instructions": "\n".join(f"Rule {n} is long." for n in range(400)),
            "max_prompt_tokens": 100,
        },
        moving={"task_template": {"steps": STEPS, "ephemeral_on_deactivate": True}},
    ),
    "skills/refunds/SKILL.md": MARKDOWN,
    "skills/refunds/references/policy.md": "Within 30 days.",
    "skills/refunds/references/rates.yaml": "not: a skill",
    "patterns/indexes.yaml": pattern_file("Index the columns that you filter on."),
    "patterns/unrelated.yaml": pattern_file("Something else."),
    **agents(
        default={"skills": {"max_concurrent_skills": 2}, "tools": ["workspace"]},
        bare={},
        bound={
            "skills": {
                "max_concurrent_skills": 3,
                "bindings": [
                    {"label_match": {"team": "a"}, "min_version": "1.10.0", "mode": "ALWAYS"},
                    {"name": "other", "mode": "eager", "priority": 5},
                    {"name": "plain", "mode": "eager", "priority": 5},
                    {"name": "tun*"},
                    {"name": "plian"},
                ],
            }
        },
        routed={"skills": {"router_enabled": True, "enabled_skills": ["tuning", "plain", "risky"]}},
        planner={
            "skills": {"enabled_skills": ["moving"]},
            "memory": {"task_board": {"enabled": True}},
        },
    ),
}


@module_fixture
async def shared(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("skills"), FILES) as both:
        yield both


@pytest.fixture
def server(shared):
    server, server.model = shared
    assert not server.model.unused
    server.model.requests.clear()
    server.model.otherwise = "OK."
    return server


def manage(action, name="", **more):
    return call("manage_skills", {"action": action, "name": name, **more})


async def say(server, text, *steps, agent="default", session="", **fields):
    """Returns the last request of the turn."""
    server.model.will(*steps)
    await weave(server, text, agent_id=agent, session_id=session, **fields)
    return server.model.requests[-1]


@shares_server
async def test_the_prompt_has_a_menu_and_the_model_loads_from_it(server):
    session = fresh()
    last = await say(server, "Hi", manage("load", "plain"), session=session)
    later = await say(server, "Again", manage("load", "plain"), manage("list"), session=session)

    first = server.model.requests[0]
    assert "- plain: About plain." in first.system and "Instructions of" not in everything(first)
    assert "- refunds: Refunds: who gets one # and when" in first.system
    assert [each["role"] for each in last.messages] == ["user", "assistant", "tool", "user"]
    assert last.texts[-1].endswith("Instructions of plain.")
    assert everything(later).count("Instructions of plain.") == 1
    assert "plain: About plain. (active)" in later.texts[-1]
    assert all(starts_with(b, a) for a, b in pairwise(server.model.requests))
    assert "Instructions of plain." not in str(await history(server, session))


@shares_server
async def test_a_skill_comes_after_all_the_results_of_the_reply_that_loaded_it(server):
    calls = [
        manage("load", "plain"),
        call("workspace", {"action": "list"}),
        manage("load", "other"),
    ]
    last = await say(server, "Hi", Reply(calls=calls))

    assert [each["role"] for each in last.messages[2:]] == ["tool"] * 3 + ["user"] * 2
    assert active(last) == ["other", "plain"]


@shares_server
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("/plain do it", ["plain"]),
        ("  /SIMPLE", ["plain"]),
        ("/plain this slow query", ["plain"]),
        ("/plain/file is a path", []),
        ("/nothing", []),
        ("Why are my QUERIES so slow?", ["tuning"]),
        ("This query is fine", []),
        ("sort names", []),  # its mode is manual
        ("Please drop tables", []),  # it is risky
        ("The customer wants the money back", ["refunds"]),
    ],
)
async def test_commands_and_keywords_activate_skills(server, message, expected):
    assert active(await say(server, message)) == expected
    assert len(server.model.requests) == 1


@shares_server
async def test_an_agent_without_the_block_has_no_skills(server):
    request = await say(server, "/plain slow query", agent="bare")
    assert (request.texts, request.tools, "plain" in request.system) == (
        ["/plain slow query"],
        [],
        False,
    )


@shares_server
async def test_references_are_read_on_demand_and_nothing_expands_in_them(server):
    read = manage("read", "refunds", file="./references/policy.md")
    last = await say(
        server,
        "Hi",
        read,
        manage("load", "refunds"),
        read,
        manage("read", "refunds", file="../plain.yaml"),
    )

    assert "not_active" in last.texts[2] and "Within 30 days" not in "".join(last.texts[:-3])
    assert "The key is ${TREADLE_LLM_PROVIDER}." in last.texts[5]
    assert last.texts[-3] == "Within 30 days."
    assert "Its files are: references/policy.md, references/rates.yaml" in last.texts[-1]


@shares_server
async def test_a_long_skill_is_cut_and_the_rest_can_be_read(server):
    last = await say(server, "/long", manage("read", "long"))

    assert "Rule 3 is long." in last.texts[1] and "Rule 399" not in last.texts[1]
    assert "only its start" in last.texts[1] and "Rule 399 is long." in last.texts[-1]


@shares_server
async def test_the_oldest_makes_way_unless_it_is_sticky(server):
    session = fresh()
    for command in ("/glued", "/plain"):
        await say(server, command, session=session)

    assert active(await say(server, "/other", session=session)) == ["glued", "other"]
    assert active(await say(server, "Hi", manage("unload", "glued"), session=session)) == ["other"]
    assert active(await say(server, "Hi", session=session, reset_context=True)) == []


@shares_server
async def test_bindings_choose_by_label_and_version_and_say_when_a_skill_is_active(server):
    session, as_bound = fresh(), {"agent": "bound"}
    first = await say(server, "A slow query", session=session, **as_bound)
    refused = await say(
        server,
        "Hi",
        manage("unload", "style"),
        manage("load", "dated"),
        session=session,
        **as_bound,
    )
    commanded = await say(server, "/tuning", session=session, **as_bound)

    assert active(first) == ["other", "plain", "style"]  # keywords displace no higher priority
    assert "always_active" in refused.texts[-3] and "not_found" in refused.texts[-1]
    assert active(commanded) == ["plain", "style", "tuning"]
    assert active(await say(server, "Hi", session=session, **as_bound)) == active(commanded)
    metadata = (await server.agents())["bound"].metadata
    assert metadata["commands"] == "/other /plain /simple /style /tuning"
    warnings = metadata["warnings"]
    assert 'no skill "plian" in skills/. Did you mean "plain"?' in warnings


@shares_server
async def test_required_tools_come_and_excluded_ones_go_with_their_skill(server):
    write, listing = (
        call("file_write", {"path": "a.txt", "content": "x"}),
        call("workspace", {"action": "list"}),
    )
    last = await say(
        server, "Hi", write, manage("load", "files"), write, listing, manage("unload", "files")
    )

    before, _, during, *_ = server.model.requests
    assert set(during.tools) ^ set(before.tools) == {"file_write", "workspace"}
    assert "workspace" in before.tools and last.tools == before.tools
    results = [each["content"] for each in last.messages if each["role"] == "tool"]
    assert ["unknown_tool" in text for text in results[:4]] == [True, False, False, True]
    assert "Error" not in results[2]


@shares_server
async def test_a_skill_brings_the_patterns_that_it_points_to_and_no_others(server):
    loads = (call("load_pattern", {"reference": name}) for name in ("indexes", "unrelated"))
    last = await say(server, "/tuning", *loads)

    assert "Patterns, for load_pattern: indexes" in last.texts[1]
    assert "Index the columns" in last.texts[3] and "Something else" not in everything(last)


@shares_server
@pytest.mark.parametrize("verdict", ["approved", "denied"])
@pytest.mark.parametrize("by", ["command", "model"])
async def test_a_risky_skill_waits_for_a_person(server, by, verdict):
    server.model.will(*[manage("load", "risky")] * (by == "model"))
    turn = await server.client.start("/risky" if by == "command" else "Hi")

    (approval,) = await open_approvals(server, turn)
    assert "risky" in approval.question and not any(map(active, server.model.requests))
    await server.client.decide(approval.id, verdict)
    await server.client.wait(turn.id)

    last = server.model.requests[-1]
    assert active(last) == ["risky"] * (verdict == "approved")
    assert ("needs a person's approval" in last.texts[-1]) == (verdict == "denied")


async def open_approvals(server, turn):
    async def asked():
        return (await server.client.get_turn(turn.id)).approvals

    return await eventually(asked)


@shares_server
async def test_the_router_picks_only_what_it_was_offered_and_is_asked_once(server):
    picks = (
        '{"choices": [{"name": "tuning", "confidence": 0.9}, {"name": "risky", "confidence": 1}]}'
    )
    assert active(await say(server, "It crawls", f"Sure: {picks}", agent="routed")) == ["tuning"]
    assert active(await say(server, "It crawls", agent="routed")) == ["tuning"]

    asked, *answers = server.model.requests
    assert len(answers) == 2 and "tuning" in asked.texts[0] and "plain" not in asked.texts[0]
    unsure = '{"choices": [{"name": "tuning", "confidence": 0.5}]}'
    for said in ("No idea", '{"choices": 3}', Failure(400), unsure):
        assert active(await say(server, f"Hi {fresh()}", said, agent="routed")) == []


@shares_server
async def test_a_template_is_on_the_board_for_as_long_as_its_skill_is_active(server):
    async def tasks():
        listed = await server.client.tasks.ListTasks(task_pb2.ListTasksRequest())
        return {task.title: task_pb2.TaskStatus.Name(task.status) for task in listed.tasks}

    session = fresh()
    request = await say(server, "/moving", agent="planner", session=session)
    made = await tasks()
    await say(server, "Stop", manage("unload", "moving"), agent="planner", session=session)

    assert "Pack" in request.texts[-1] and made["Pack"] == "TASK_STATUS_OPEN" and "Ship" in made
    assert set((await tasks()).values()) == {"TASK_STATUS_CANCELLED"}


@shares_server
async def test_edits_are_live_and_a_broken_one_leaves_the_last_good_version(server):
    session, path = fresh(), "skills/edited.yaml"
    revision = (await server.agents())["routed"].metadata["revision"]
    await server.save(path, skill_file("edited", "The first text."))
    await say(server, "/edited", session=session)
    await server.save(path, skill_file("edited", "The second text."))
    changed = await say(server, "Hi", session=session)
    server.write(path, skill_file("edited", "The third text.") + "stickey: true\n")

    async def warned():
        return (
            "stickey" in (text := (await server.agents())["default"].metadata["warnings"]) and text
        )

    assert "has changed" in changed.texts[-1] and changed.texts[-1].endswith("The second text.")
    assert f"{path}:7: " in (text := await eventually(warned)) and "last good version stays" in text
    assert (await say(server, "/edited")).texts[-1].endswith("The second text.")
    listed = await server.client.library.ListSkills(library_pb2.ListSkillsRequest())
    assert [dict(each.agents) for each in listed.skills if each.name == "edited"] == [
        {"default": "lazy"}
    ]
    assert [problem.partition(": ")[0] for problem in listed.problems] == [f"{path}:7"]
    assert (await server.agents())["routed"].metadata["revision"] == revision  # it binds others

    (server.root / path).unlink()

    async def is_dropped():
        return not active(await say(server, "Hi", session=session))

    await eventually(is_dropped)


@pytest.mark.slow
async def test_an_active_skill_survives_folds_forks_and_restarts(serve, model):
    llm = Windowed(model, 4000)
    spec = {"llm": {"max_context_tokens": 4000, "max_tokens": 400}, "skills": {}}
    needs = {"instructions": words(300, "Instructions"), "tools": {"required_tools": ["workspace"]}}
    server = await serve({"agents/a.yaml": agent_file(**spec), **skills(kept=needs)})
    await weave(server, "/kept", session_id="s")
    for number in range(30):
        await weave(server, words(100 + number * 37 % 900), session_id="s")
    await server.client.sessions.CompactSession(sessions_pb2.CompactSessionRequest(session_id="s"))
    await weave(server, "Before", session_id="s")
    before = llm.asked[-1]
    server.write("skills/kept.yaml", "prompt: [")
    await server.restart(signal.SIGKILL)
    await weave(server, "After", session_id="s")
    after = llm.asked[-1]
    fork = sessions_pb2.ForkSessionRequest(session_id="s", new_session_id="fork")
    await server.client.sessions.ForkSession(fork)
    await weave(server, "Forked", session_id="fork")

    assert llm.overflows == 0 and len(llm.summaries) > 3 and starts_with(after, before)
    assert all(everything(each).count("Instructions word") == 1 for each in llm.asked)
    assert "Instructions word" in after.system and "workspace" in llm.asked[-1].tools
    assert not any("Instructions word" in everything(each) for each in llm.summaries)
    assert [each["kind"] for each in await journal(server, "s")].count("briefed") == 1


@pytest.mark.slow
async def test_a_smaller_window_cuts_an_active_skill_to_fit(serve, model):
    def agent(window):
        return agent_file(llm={"max_context_tokens": window, "max_tokens": 100}, skills={})

    llm = Windowed(model, 32_000)
    server = await serve(
        {"agents/a.yaml": agent(32_000), **skills(big={"instructions": words(3500)})}
    )
    await weave(server, "/big", session_id="s")
    await server.client.sessions.CompactSession(sessions_pb2.CompactSessionRequest(session_id="s"))
    llm.window = 2000
    await server.save("agents/a.yaml", agent(2000))
    for text in ("One", "Two", "Three"):
        await weave(server, text, session_id="s")

    assert llm.overflows == 0 and "Three" in llm.asked[-1].texts
    assert active(llm.asked[-1]) == ["big"] and "only its start" in everything(llm.asked[-1])


@pytest.mark.slow
async def test_an_approval_outlives_a_crash_and_an_edit_needs_another(serve, model):
    def risky(text):
        return skill_file("risky", text, metadata={"risk_level": "restricted"})

    model.otherwise = "OK."
    server = await serve(
        {"agents/a.yaml": agent_file(skills={}), "skills/risky.yaml": risky("Old.")}
    )
    turn = await server.client.start("/risky", session="s")
    (approval,) = await open_approvals(server, turn)
    server.write("skills/risky.yaml", risky("New."))
    await server.restart(signal.SIGKILL)
    await server.client.decide(approval.id, "approved")
    await server.client.wait(turn.id)
    await weave(server, "Hi", session_id="s")

    approved, edited = model.requests
    assert active(approved) == ["risky"] and approved.texts[-1].endswith("Old.")
    assert active(edited) == [] and "New." not in everything(edited)


@pytest.mark.slow
async def test_skills_are_added_from_the_command_line(serve, model, tmp_path):
    server = await serve({"agents/a.yaml": agent_file(skills={})})
    treadle, source = (
        Treadle(server.env | {"TREADLE_SERVER": server.address}, server.root),
        tmp_path / "Downloaded",
    )
    (source / "references").mkdir(parents=True)
    (source / "SKILL.md").write_text(MARKDOWN)
    (source / "references/policy.md").write_text("Within 30 days.")
    (tmp_path / "secret.txt").write_text("private")
    (source / "references/link.md").symlink_to(tmp_path / "secret.txt")
    (tmp_path / "broken.yaml").write_text("metadata: {name: Bad Name}\nprompt: {instructions: x}")
    (tmp_path / "twin.yaml").write_text(skill_file("refunds"))

    added = await treadle("skills", "add", str(source))
    broken, twin = await asyncio.gather(
        *(
            treadle("skills", "add", str(tmp_path / name), status=1)
            for name in ("broken.yaml", "twin.yaml")
        )
    )

    assert "Added refunds" in added.out and "link.md" in added.err
    assert "broken.yaml:1" in broken.err and "has the name" in twin.err
    copied = sorted(str(p.relative_to(server.root)) for p in server.root.glob("skills/**/*.*"))
    assert copied == ["skills/refunds/SKILL.md", "skills/refunds/references/policy.md"]

    async def is_listed():
        return "support" in (await treadle("skills")).out

    await eventually(is_listed)


@pytest.mark.slow
async def test_skills_end_with_an_agents_last_and_one_that_is_always_on_gets_its_place(
    serve, model
):
    model.otherwise = "OK."
    keys = {"max_concurrent_skills": 1, "bindings": [{}, {"name": "house", "mode": "always"}]}
    small = {"max_context_tokens": 8000, "max_tokens": 400}
    server = await serve(
        {
            **agents(default={"llm": small, "skills": keys}, bare={}),
            **skills(glued={"sticky": True}),
        }
    )
    await weave(server, "/glued", session_id="left")
    await weave(server, "Hi", session_id="left", agent_id="bare")
    assert active(model.requests[-1]) == []

    await weave(server, "/glued", session_id="s")
    await server.save("skills/house.yaml", skill_file("house", words(500)))
    await weave(server, "Hi", session_id="s")
    for size in range(3000, 7000, 100):
        await weave(server, words(size))
    assert [active(each) for each in model.requests[3:] if each.tools] == [["house"]] * 41


@pytest.mark.slow
async def test_a_skills_files_are_part_of_its_approval_and_hold_no_secret(serve, model):
    model.otherwise = "OK."
    server = await serve(
        {
            "treadle.yaml": "limits: {running_turns: 77}",
            "agents/a.yaml": agent_file(skills={}),
            "skills/wipe/SKILL.md": "---\ndescription: D\nmetadata: {risk_level: high}\n---\nGo.",
            "skills/wipe/node_modules/a.js": "",
        }
    )
    (server.root / "skills/wipe/linked.yaml").symlink_to("../../treadle.yaml")
    await server.save("skills/wipe/steps.md", "Old.")
    turn = await server.client.start("/wipe", session="s")
    (approval,) = await open_approvals(server, turn)
    await server.client.decide(approval.id, "approved")
    await server.client.wait(turn.id)
    await server.save("skills/wipe/steps.md", "New.")
    await weave(server, "Hi", session_id="s")

    approved, edited = model.requests
    assert approved.texts[-1].endswith('"read": steps.md') and active(edited) == []
