"""Checked answers, through a real server."""

import asyncio
import json
import signal

import aiohttp
import msgspec
import pytest
import pytest_asyncio
from cli_support import client_of
from support import agent_file, history, journal, stream, weave
from turn_support import PNG, assert_valid, cancel, ended, events_of, of_kind, start, state, story

from treadle._proto.loom.v1 import trace_pb2, weave_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.api.rpcs.progress import Narrator
from treadle.api.rpcs.turn_events import note_of
from treadle.cli.journal_formats import remark_on
from treadle.core.entries import Briefed, Briefing, Entry
from treadle.spec.checks import AnswerChecksSpec
from treadle.telemetry.tree import _event_of
from treadle.testing import Failure, Reply, ScriptedModel, Server, call, eventually

shared = pytest.mark.asyncio(loop_scope="module")
TOOLS = """
import treadle

@treadle.tool
def trip(id: str = "TRP-100") -> dict:
    if id != "TRP-100":
        raise treadle.ToolError(f"There is no {id}. Try TRP-200.")
    return {"id": id, "distance_km": 12.34, "stops": 3}

@treadle.tool
def weather() -> str:
    return "temperature: 20 °C"

def unbook() -> str:
    return "Undone."

@treadle.tool(compensate=unbook)
def book() -> str:
    return "Booked."
"""
PASS = '{"verdict": "Pass", "reason": "It is borne out."}'
SCHEMA = {"type": "object", "required": ["km"]}


def agent(name, checks, builtin=(), **spec):
    custom = [{"implementation": f"tools/t.py:{each}"} for each in ("trip", "weather", "book")]
    tools = {"custom": custom, "builtin": list(builtin)}
    spec["config"] = {"allow_code_execution": bool(builtin)}
    return {f"agents/{name}.yaml": agent_file(name, tools=tools, answer_checks=checks, **spec)}


FILES = {
    "tools/t.py": TOOLS,
    "treadle.yaml": "tools: {shell_execute: {allow_unsandboxed: true}}",
    **agent("default", {"claims": True, "ids": True, "plan": True}),
    **agent("plain", {}),
    **agent("judged", {"claims": True, "judge": True, "criteria": "Be {kind}."}, ["run_python"]),
    **agent("hasty", {"judge": True, "judge_timeout_seconds": 0.05}),
    **agent("poor", {"judge": True}, budget={"turn": {"tokens": 5000}}),
    **agent("shaped", {"claims": True, "ids": True}, llm={"output_schema": SCHEMA}),
    **agent("slow", {"ids": True, "id_patterns": ["(a|aa)+$"]}),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder, http=True)
        server.model = model
        for path, content in FILES.items():
            server.write(path, content)
        async with server:
            yield server


def final(answer, **values):
    claims = [{"name": name, "value": value} for name, value in values.items()]
    return call("final_answer", {"answer": answer, "claims": claims})


def plan(*tools):
    steps = [{"description": f"Use {tool}", "tools": [tool]} for tool in tools]
    return call("present_plan", {"title": "Trip", "steps": [*steps, "Sum up"]})


async def take(server, *steps, text="How far?", **fields):
    server.model.will(*steps)
    turn = await ended(server, (await start(server, text, **fields)).id)
    assert state(turn) == "completed" and not server.model.unused, turn
    assert_valid(await journal(server, turn.session_id))
    return await server.client.get_turn(turn.id)


def statuses(items):
    return [each.status for each in items]


async def never(request):
    await asyncio.Event().wait()


@shared
async def test_a_final_answer_is_an_ordinary_reply_whose_claims_are_checked(server):
    answer = final("12,340 m, 4 stops, 9 €.", distance_m=12340, stops=4, fare=9)
    turn = await take(server, call("trip"), answer)

    assert turn.model_calls == 2 and turn.answer_checks.ran == ("claims", "ids")
    assert statuses(turn.answer_checks.claims) == ["matched", "contradicted", "unsourced"]
    entries = await journal(server, turn.session_id)
    assert turn.answer_checks.claims[0].message == of_kind(entries, "tool_result")[0]["seq"]
    assert (await history(server, turn.session_id))[-1] == ("assistant", turn.text)
    assert story(await events_of(server, turn.id))[-3:] == [
        ("reply", "12,340 m, 4 stops, 9 €."),
        ("checked", str(turn.answer_checks)),
        ("completed", turn.text),
    ]
    trace = str(await server.client.loom.GetTrace(trace_pb2.GetTraceRequest(trace_id=turn.id)))
    assert "claims_contradicted" in trace and "fare" not in trace

    compact = sessions_pb2.CompactSessionRequest(session_id=turn.session_id)
    server.model.will("A summary.")
    assert (await server.client.sessions.CompactSession(compact)).folded_messages
    later = await take(server, final("3 stops.", stops=3), session_id=turn.session_id)
    assert statuses(later.answer_checks.claims) == ["matched"]


@shared
async def test_a_faulty_final_answer_is_told_what_is_wrong_and_is_no_source(server):
    crowded = Reply(calls=[call("weather"), final("fare: 9", fare=9)])
    exact = '{"answer": "12.30", "claims": [{"name": "distance", "value": 12.200}]}'
    turn = await take(server, crowded, final("Far.", fare="many"), call("final_answer", exact))

    results = [
        each["text"] for each in of_kind(await journal(server, turn.session_id), "tool_result")
    ]
    assert any("not_alone" in each for each in results) and "give one number" in results[-1]
    assert [(each.value, each.status) for each in turn.answer_checks.claims] == [
        ("12.200", "unsourced")
    ]


@shared
async def test_an_agent_without_checks_has_none(server):
    turn = await take(server, "ORD-999.", agent="plain")

    assert turn.answer_checks is None and "final_answer" not in server.model.requests[-1].tools


@shared
async def test_a_check_whose_tool_is_hidden_is_refused(server):
    text = agent_file("hiding", answer_checks={"claims": True}, tools={"hide": ["final_*"]})
    await server.save("agents/hiding.yaml", text)

    assert "needs the tool final_answer" in (await server.agents())["hiding"].error


@shared
async def test_an_id_from_nowhere_is_sent_back_once(server):
    cited = "TRP-100, TRP-200, TRP-300 and TRP-999."
    calls = Reply(calls=[call("trip"), call("trip", {"id": "TRP-999"})])
    echoes = [call("recall", {"query": "TRP-999"}), call("query_tool_result", {"message_id": 2})]
    turn = await take(server, calls, cited, Reply(calls=echoes), cited, text="And TRP-300?")

    (notice,) = of_kind(await journal(server, turn.session_id), "notice")
    assert "returned: TRP-999. " in notice["text"]
    assert turn.text == cited and turn.answer_checks.unknown_ids == ("TRP-999",)


@shared
async def test_weave_and_its_stream_carry_the_findings(server):
    server.model.will(call("trip"), "TRP-101.", final("TRP-100: 3 stops.", stops=3))
    reply = await weave(server, "Which?")

    found = reply.result.backend_metadata
    assert [(each.strategy, each.success) for each in reply.corrections] == [("unknown_ids", True)]
    assert reply.metadata.guardrails_checked == ["checks.claims", "checks.ids"]
    assert found["checks.claims_matched"] == "1"
    assert json.loads(found["checks"])["claims"][0]["status"] == "matched"

    server.model.will(final("4 stops.", stops=4))
    *_, checked, last = [e async for e in stream(server, "Sure?", session_id=reply.session_id)]
    assert checked.stage == weave_pb2.EXECUTION_STAGE_GUARDRAIL_CHECK
    assert "contradicted: stops = 4" in checked.message and last.partial_content == "4 stops."
    assert last.partial_result.backend_metadata["checks.claims_contradicted"] == "1"


@shared
async def test_a_stream_that_cannot_take_text_back_gets_only_the_last_answer(server):
    server.model.will("It is TRP-101.", "I do not know.")
    body = {"model": "default", "stream": True, "messages": [{"role": "user", "content": "Id?"}]}
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{server.url}/v1/chat/completions", json=body) as reply,
    ):
        text = await reply.text()

    assert "I do not know." in text and "TRP" not in text


@shared
async def test_a_schema_holds_for_a_final_answer_too(server):
    steps = call("trip"), final("Far."), final({"km": 12.3}, distance=12.3)
    turn = await take(server, *steps, agent="shaped")

    assert json.loads(turn.text) == {"km": 12.3} and statuses(turn.answer_checks.claims) == [
        "matched"
    ]


@shared
async def test_a_plan_is_compared_with_what_ran(server):
    planned = plan("weather", "trip", "weather", "nothing")
    turn = await take(
        server, planned, call("trip"), call("weather"), call("book"), call("nothing"), "Done."
    )

    report = turn.answer_checks.plan
    assert statuses(report.steps) == ["done", "out_of_order", "skipped", "failed", "unchecked"]
    assert report.unplanned_tools == ("book",)

    both = Reply(calls=[call("trip", {"id": "x"}), call("book"), call("weather")])
    turn = await take(server, plan("weather", "book", "trip"), both, "Done.")
    assert statuses(turn.answer_checks.plan.steps) == ["done", "done", "failed", "unchecked"]


@shared
async def test_the_judge_observes(server):
    concern = 'Well: {"verdict": "concern", "reason": "Too short."}'
    turn = await take(server, call("trip"), "Far.", concern, agent="judged")

    asked = server.model.requests[-1]
    assert "Be {kind}." in asked.system and not asked.tools
    assert all(each in asked.texts[0] for each in ("How far?", "Far.", "12.34"))
    assert turn.text == "Far." and str(turn.answer_checks) == "Judge: concern. Too short."
    assert of_kind(await journal(server, turn.session_id), "side_call")[0]["purpose"] == "judging"


@shared
@pytest.mark.parametrize("opinion", ["Fine!", '{"verdict": "great"}', Failure(400)])
async def test_a_judge_that_fails_has_abstained(server, opinion):
    turn = await take(server, "Far.", opinion, agent="judged")

    assert (turn.text, turn.answer_checks.judge.verdict) == ("Far.", "abstain")


@shared
async def test_so_has_one_that_is_too_slow_or_too_dear(server):
    server.model.otherwise = never
    slow = await take(server, "Far.", agent="hasty")
    dear = Reply("Far.", usage={"prompt_tokens": 5000, "completion_tokens": 1})
    poor = await take(server, dear, agent="poor")

    assert slow.answer_checks.judge.verdict == poor.answer_checks.judge.verdict == "abstain"
    assert (
        "0.05 s" in slow.answer_checks.judge.reason and "budget" in poor.answer_checks.judge.reason
    )


async def start_until_judged(server, model, **fields):
    asked = len(model.requests) + 3
    model.will(Reply(calls=[call("book"), call("trip")]), final("3 stops.", stops=3), never)
    turn = await start(server, "Book it.", agent="judged", **fields)
    await eventually(lambda: len(model.requests) == asked)
    return turn


@shared
@pytest.mark.parametrize("seconds", [0, pytest.param(3, marks=pytest.mark.slow)])
async def test_a_cancel_or_the_time_limit_stops_only_the_judge(server, seconds):
    turn = await start_until_judged(server, server.model, timeout_seconds=seconds)
    turn = await (ended if seconds else cancel)(server, turn.id)

    assert (state(turn), turn.answer) == ("completed", "3 stops.")
    assert turn.answer_checks.judge.verdict == "abstain" and statuses(
        turn.answer_checks.claims
    ) == ["matched"]
    assert not of_kind(await journal(server, turn.session_id), "compensation")


@pytest.mark.slow
async def test_a_crash_during_the_checks_loses_no_answer(serve, model):
    server = await serve(FILES)
    keyed = await start_until_judged(server, model)
    model.will("Near.", never)
    unkeyed = stream(server, "How far?", agent_id="judged", session_id="unkeyed")
    await eventually(lambda: len(model.requests) == 5)
    model.will(PASS)

    await server.restart(signal.SIGKILL)
    unkeyed.cancel()

    turn, other = await ended(server, keyed.id), await ended(server, "unkeyed/1")
    assert (turn.answer, turn.answer_checks.judge.verdict) == ("3 stops.", "pass")
    assert statuses(turn.answer_checks.claims) == ["matched"] and len(model.requests) == 6
    assert other.answer == "Near." and "stopped before" in other.answer_checks.gaps[0]


@shared
@pytest.mark.slow
async def test_the_judge_sees_the_figures_of_this_turn_only(server):
    draw = call("run_python", {"code": f"open('plot.png', 'wb').write({PNG!r})"})
    turn = await take(server, draw, "See the plot.", PASS, agent="judged")
    assert "data:image/png" in json.dumps(server.model.requests[-1].body)

    other = call("run_python", {"code": "1"})
    await take(server, other, "One.", PASS, session_id=turn.session_id)
    assert "data:image/png" not in json.dumps(server.model.requests[-1].body)


@shared
@pytest.mark.slow
async def test_a_pattern_that_takes_too_long_is_reported(server):
    turn = await take(server, "a" * 80 + "!", agent="slow")

    assert "too slow" in turn.answer_checks.gaps[0]


@shared
@pytest.mark.slow
async def test_the_commands_show_the_plan_and_the_findings(server):
    treadle = client_of(server)
    server.model.will(plan("trip"), call("trip"), final("50% of 4 stops.", stops="4", rest="50%"))

    chat = await treadle("chat", "default", "--session", "shown", "-m", "How far?")

    assert chat.out == "50% of 4 stops.\n"
    assert "Plan: Trip\n1. Use trip (trip)\n2. Sum up\n" in chat.err
    shown = await treadle("turns", "show", "shown/1")
    exported = await treadle("sessions", "export", "shown", "--format", "markdown")
    for text in (chat.err, shown.out, exported.out):
        assert text.count("contradicted: stops = 4; trip has stops = 3") == 1
        assert 'Plan "Trip": 1 done, 1 unchecked' in text
    as_json = (await treadle("turns", "show", "shown/1", "--json")).json
    assert as_json["answer_checks"]["claims"][0]["status"] == "contradicted"


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"criteria": "Be kind."}, 'needs "judge: true"'),
        ({"ids": True, "id_patterns": ["("]}, "no regular expression as item 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, problem):
    with pytest.raises(ValueError, match=problem):
        AnswerChecksSpec(**keys)


def test_watchers_are_told_what_a_briefing_is_about_but_not_its_text():
    memories = Briefing("memory", "secret", ids=("a", "b", "c"))
    named = Briefing("skill", "secret", "review-code"), Briefing("pattern", "secret", "cohorts")
    briefed, note = Briefed((*named, memories)), "Skill review-code is active; Pattern cohorts"

    assert note_of(briefed) == ("briefed", f"{note}; 3 memories")
    assert remark_on({"seq": 1, **msgspec.to_builtins(briefed)}) == f"*{note}; 3 memories.*"
    assert _event_of(briefed) == (
        "briefing",
        {"topics": "skill,pattern,memory", "skills": "review-code", "patterns": "cohorts"},
    )
    stages = [
        next(Narrator(None).tell(Entry(1, 1, 0, each))).stage
        for each in (briefed, Briefed((memories,)))
    ]
    assert stages == [
        weave_pb2.EXECUTION_STAGE_PATTERN_SELECTION,
        weave_pb2.EXECUTION_STAGE_LLM_GENERATION,
    ]
