"""Calls that wait for a person, and contact_human."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
import pytest_asyncio
from support import refused
from tool_support import NOTING, Talk, project_server, shop_agent

from treadle._proto.loom.v1 import approval_pb2, weave_pb2
from treadle._proto.treadle.v1 import approvals_pb2 as pb
from treadle._proto.treadle.v1 import sessions_pb2, turns_pb2
from treadle.core.entries import Asked, Decided
from treadle.core.progress import Progress
from treadle.runtime.endings import CANCELLED
from treadle.runtime.tooling.asking import decide
from treadle.testing import call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
SHOP = f"""{NOTING}
@treadle.tool(requires_approval=True)
def refund(context: ToolContext, order: int, amount: float = 5):
    note(context, f"refund {{order}} {{amount}}")
    return "Refunded."

@treadle.tool
def lookup(context: ToolContext, order: int):
    note(context, f"lookup {{order}}")
    return "Shipped."

@treadle.tool(requires_approval=True)
def log_in(context: ToolContext, name: str, password: pydantic.SecretStr):
    note(context, password.get_secret_value())
"""
TOOLS = ("refund", "lookup", "log_in")
BRIEF = {"require_approval": True, "default_action": "allow", "timeout_seconds": 1}
FILES = {
    "tools/shop.py": SHOP,
    "treadle.yaml": "tools: {web_search: {default_provider: duckduckgo}}",
    **shop_agent(
        "support",
        *TOOLS,
        builtin=["contact_human", "web_search"],
        contracts={"web_search": {"requires_approval": True}},
    ),
    **shop_agent(
        "hasty",
        *TOOLS,
        builtin=["contact_human"],
        permissions=BRIEF,
        contracts={"*": {"timeout": 2}},
        config={"timeout_seconds": 2},
    ),
}
REFUND = call("refund", {"order": "7"})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with project_server(tmp_path_factory.mktemp("approvals"), FILES) as running:
        yield running


def answer(server, question_id, text, **fields):
    request = approval_pb2.AnswerClarificationRequest(
        question_id=question_id, answer=text, **fields
    )
    return server.client.loom.AnswerClarificationQuestion(request)


async def read_until_asked(rpc):
    while (event := await rpc.read()).stage != weave_pb2.EXECUTION_STAGE_HUMAN_IN_THE_LOOP:
        pass
    return event.hitl_request


async def read_rest(rpc):
    events = []
    while event := await rpc.read():
        events.append(event)
    return events


async def test_a_loom_client_sees_the_approval_and_answers_it(server):
    talk = Talk(server, "support", REFUND)
    rpc = talk.stream()

    asked = await read_until_asked(rpc)

    assert asked.request_id == asked.question_id == (await talk.asked()).id
    assert (asked.request_type, list(asked.options)) == ("approval", ["approve", "deny"])
    assert json.loads(asked.context_json) == {"order": 7, "amount": 5}
    assert 290 < asked.timeout_seconds <= 300 and not talk.ran
    for unclear in ("yes", "approve not", ""):
        with refused("INVALID_ARGUMENT"):
            await answer(server, asked.request_id, unclear)
    assert not (await answer(server, "apr_unknown", "approve")).success
    assert not (await answer(server, asked.request_id, "approve", session_id="other")).success
    assert (await answer(server, asked.request_id, " Approve ")).accepted
    assert (await read_rest(rpc))[-1].partial_content == "Done."
    assert (talk.ran, talk.results) == (["refund 7 5"], ["Refunded."])
    assert "already decided" in (await answer(server, asked.request_id, "deny")).error


async def test_a_denial_reaches_the_model_and_the_stream_with_its_reason(server):
    talk = Talk(server, "support", REFUND)
    rpc = talk.stream()

    await answer(server, (await read_until_asked(rpc)).request_id, "deny: too late")

    (ended,) = [event for event in await read_rest(rpc) if event.is_tool_completed]
    assert (
        ended.tool_error == "denied: a person refused this call (too late). The tool did not run."
    )
    assert talk.results == [f"Error: {ended.tool_error}"] and not talk.ran


async def test_a_server_owned_turn_shows_who_decided_what(server):
    talk = Talk(server, "support", REFUND)
    start = turns_pb2.StartTurnRequest(text="Go.", agent="support", session_id=talk.session)
    turn = (await server.client.turns.StartTurn(start)).turn
    approval = await talk.asked()
    waiting = (await server.client.turns.GetTurn(turns_pb2.GetTurnRequest(id=turn.id))).turn
    assert (waiting.state, list(waiting.approvals)) == (turns_pb2.TURN_STATE_WAITING, [approval])

    with refused("NOT_FOUND"):
        await talk.decide(approval, "APPROVED", user="eve")
    for unfit in ("UNSPECIFIED", "ANSWERED", "EXPIRED"):
        with refused("INVALID_ARGUMENT", "approve or deny"):
            await talk.decide(approval, unfit, "text")
    await talk.decide(approval, "APPROVED", user="boss", all_users=True)

    watch = server.client.turns.WatchTurn(turns_pb2.WatchTurnRequest(id=turn.id))
    events = [event async for event in watch]
    (decided,) = [event.decided for event in events if event.HasField("decided")]
    assert (decided.verdict, decided.decided_by) == (pb.VERDICT_APPROVED, "boss")
    assert await talk.approvals() == [] and await talk.approvals(include_decided=True) == [decided]
    assert events[-1].ended.answer == "Done." and talk.ran == ["refund 7 5"]


async def test_an_approval_is_for_one_call_with_its_arguments(server):
    other = call("refund", {"order": 7, "amount": 900})
    talk = Talk(server, "support", [REFUND, other, REFUND, call("lookup", {"order": 1})], REFUND)
    turn = talk.weave()

    async def both():
        found = await talk.approvals()
        return found[1:] and {json.loads(each.arguments_json)["amount"]: each for each in found}

    by_amount = await eventually(both)
    await talk.decide(by_amount[5], "APPROVED")
    await eventually(lambda: sorted(talk.ran) == ["lookup 1", "refund 7 5"])
    await talk.decide(by_amount[900], "DENIED")
    await talk.decide(await talk.asked(), "DENIED")  # the same call again needs its own
    await turn

    assert len(talk.ran) == 2
    assert ["denied" in each for each in talk.results] == [False, True, False, False, True]


@pytest.mark.parametrize("verdicts", [["APPROVED"] * 6, ["DENIED", "APPROVED"] * 3])
async def test_of_racing_decisions_one_wins_and_the_others_are_told(server, verdicts):
    talk = Talk(server, "support", REFUND)
    turn, approval = talk.weave(), await talk.asked()

    replies = await asyncio.gather(
        *(talk.decide(approval, verdict) for verdict in verdicts), return_exceptions=True
    )
    await turn

    (verdict,) = await talk.entries("decided", "verdict")
    losers = [each for each in replies if isinstance(each, Exception)]
    assert len(losers) == 5 and len(talk.ran) == (verdict == "approved")
    assert all(f"already decided by default-user: {verdict}" in each.details() for each in losers)


async def test_a_cancel_closes_the_approval_and_the_session_goes_on(server):
    talk = Talk(server, "support", REFUND)
    turn, approval = talk.weave(), await talk.asked()

    turn.cancel()

    assert "not_run" in (await talk.finish())[0]
    with refused("FAILED_PRECONDITION", "is closed"):
        await talk.decide(approval, "APPROVED")
    assert await talk.entries("decided", "verdict") == ["closed"] and not talk.ran


async def test_the_deadline_of_a_request_closes_its_approval(server):
    talk = Talk(server, "support", REFUND)

    with refused("DEADLINE_EXCEEDED"):
        await talk.weave(timeout_seconds=2)

    (approval,) = await talk.approvals(include_decided=True)
    assert approval.verdict == pb.VERDICT_CLOSED


async def test_silence_expires_and_waiting_takes_none_of_the_agents_time(server):
    question = call("contact_human", {"question": "Anyone?", "timeout_seconds": 3})
    talk = Talk(server, "hasty", [REFUND, call("lookup", {"order": 1}), question])

    refund, lookup, unanswered = await talk.finish()

    assert "nobody approved this call in time" in refund  # default_action does not lift a contract
    assert (lookup, talk.ran) == ("Shipped.", ["lookup 1"])
    assert unanswered == "Error: no_answer: nobody answered within 3 s."
    approvals = await talk.approvals(include_decided=True)
    assert [each.verdict for each in approvals] == [pb.VERDICT_EXPIRED] * 3
    with refused("FAILED_PRECONDITION", "has expired"):
        await talk.decide(approvals[0], "APPROVED")


async def test_an_approval_expires_in_a_turn_that_is_being_stopped():
    """Its asker tries until it has, without yielding to the event loop."""
    turn, written = SimpleNamespace(progress=Progress(1), stopped_by=CANCELLED), []
    turn.progress.tools.undecided["a"] = Asked("a", "approval", "c", "t", "{}", "?", time.time())

    async def append_these(_, choose):
        written.extend(choose())

    await decide(SimpleNamespace(append_these=append_these), turn, Decided("a", "expired"))

    assert written == [Decided("a", "expired")]


async def test_an_approval_outlasts_a_compaction(server):
    talk = Talk(server, "support")
    await talk.weave("An early answer. " * 50)
    turn = talk.weave([call("lookup", {"order": 1}), REFUND], "The gist (msg:1).")
    approval = await talk.asked()

    compact = sessions_pb2.CompactSessionRequest(session_id=talk.session)
    assert (await server.client.sessions.CompactSession(compact)).folded_messages == 2
    await talk.decide(approval, "APPROVED")

    assert (await turn).text == "Done."
    assert "The gist" in talk.requests[-1].system
    assert talk.requests[-1].texts == ["Go.", "", "Shipped.", "Refunded."]


async def test_an_approver_is_not_shown_a_key_or_a_secret(server):
    search = call("web_search", {"query": "looms", "api_key": "key-of-the-user"})
    talk = Talk(server, "support", search, call("log_in", {"name": "ada", "password": "hunter2"}))
    rpc = talk.stream()

    for hidden, secret, verdict in (
        ("api_key", "key-of", "DENIED"),
        ("password", "hunter", "APPROVED"),
    ):
        asked, approval = await read_until_asked(rpc), await talk.asked()
        assert secret not in f"{asked}{approval}"
        assert json.loads(approval.arguments_json)[hidden] == "[hidden]"
        await talk.decide(approval, verdict)

    await read_rest(rpc)
    assert talk.ran == ["hunter2"] and "key-of" not in server.log


async def test_contact_human_returns_what_the_person_says(server):
    details = {"request_type": "decision", "priority": "high", "context": {"order": 7}}
    questions = [call("contact_human", {"question": text, **details}) for text in ("Red?", "Sure?")]
    talk = Talk(server, "support", *questions)
    rpc = talk.stream()

    first = await read_until_asked(rpc)
    with refused("INVALID_ARGUMENT", "The answer is empty"):
        await talk.decide(await talk.asked(), "ANSWERED", " ")
    await answer(server, first.question_id, "deny: blue")
    await read_until_asked(rpc)
    await talk.decide(await talk.asked(), "DENIED", "Ask Ada.")
    await read_rest(rpc)

    assert (first.question, first.request_type, first.priority) == ("Red?", "decision", "high")
    assert json.loads(first.context_json) == {"order": 7}
    assert talk.results == ["deny: blue", "Denied. Ask Ada."]
