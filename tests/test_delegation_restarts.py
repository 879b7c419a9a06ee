import asyncio
import signal

import pytest
from delegation_support import SHOP, TOOLS, agent, costing, manage, outcome, results, role, task
from support import journal, weave
from workflow_support import Cast

from treadle.testing import Reply, call, eventually

FILES = {
    "tools/shop.py": SHOP,
    **agent("clerk", tools=TOOLS),
    **agent(
        "lead",
        delegates=["clerk"],
        tools=TOOLS,
        ephemeral_agents=[
            role("expert", template={"tools": ["refund"]}, max_spawns=1, cost_limit_usd=3)
        ],
    ),
}
pytestmark = pytest.mark.slow


@pytest.fixture
async def server(serve, model):
    server = await serve(FILES)
    server.cast = Cast(model)
    return server


async def approvals_on(server, turn, count):
    async def shown():
        approvals = (await server.client.get_turn(turn.id)).approvals
        return len(approvals) == count and sorted(each.id for each in approvals)

    return await eventually(shown)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_children_that_wait_for_approval_resume_at_that_call(server, how):
    spawn = manage("spawn", agent_id="expert", initial_message="Refund.")
    server.cast.will(
        "lead", costing(1, task("clerk"), spawn), lambda r: costing(1, text=results(r))
    )
    for name in ("clerk", "expert"):
        server.cast.will(name, costing(1, call("refund")), costing(1, text=f"{name} paid"))
    turn = await server.client.start("Go.", agent="lead")
    before = await approvals_on(server, turn, 2)

    await server.restart(how)

    assert await approvals_on(server, turn, 2) == before
    for approval in before:
        await server.client.decide(approval, "approved")
    ended = await server.client.wait(turn.id)

    assert "clerk paid" in ended.text and "expert paid" in ended.text
    assert (server.root / "tools/refunds.txt").read_text() == "paid\n" * 2
    assert len(server.cast.order) == 6 and ended.cost_usd == pytest.approx(6)


async def test_a_parent_waits_for_a_child_that_is_taken_up_after_many_other_sessions(server):
    go_on = asyncio.Event()

    async def late(_):
        await go_on.wait()
        return task("clerk")

    server.cast.will("lead", late, results)
    server.cast.will("clerk", *[call("refund")] * 41, "Paid.")
    turn = await server.client.start("Go.", agent="lead")
    await asyncio.gather(*(server.client.start("Go.", agent="clerk") for _ in range(40)))
    await eventually(lambda: len(server.cast.order) == 41)
    go_on.set()
    await approvals_on(server, turn, 1)

    await server.restart(signal.SIGKILL)

    await server.client.decide(*await approvals_on(server, turn, 1), "approved")
    assert (await server.client.wait(turn.id)).text == "Paid."


async def test_a_crash_repeats_no_finished_task_and_joins_the_one_at_work(server):
    server.cast.will("lead", Reply(calls=[task("clerk", "A"), task("clerk", "B")]), results)
    server.cast.will("clerk", "First.", Reply("Lost.", hold=asyncio.Event()), "Second.")
    turn = await server.client.start("Go.", agent="lead", session="s")

    async def one_is_done():
        kinds = [each["kind"] for each in await journal(server, "s")]
        return "tool_result" in kinds and len(server.cast.order) == 3

    await eventually(one_is_done)
    await server.restart(signal.SIGKILL)

    ended = await server.client.wait(turn.id)
    assert sorted(ended.text.split()) == ["First.", "Second."] and ended.crashes == 0
    assert [each["kind"] for each in await journal(server, "s")].count("stepping") == 2


async def test_a_crash_closes_an_unkeyed_parents_child_and_the_limits_hold(server):
    spawn = manage("spawn", agent_id="expert", initial_message="Refund.")
    server.cast.will("lead", spawn)
    server.cast.will("expert", costing(2, call("refund")), costing(1))
    lost = weave(server, "Go.", agent_id="lead", session_id="s")
    (approval,) = await eventually(server.client.list_approvals)

    await server.restart(signal.SIGKILL)

    lost.cancel()
    assert (await server.client.get_turn(approval.turn_id)).state == "interrupted"
    assert (await journal(server, "s"))[-1]["outcome"] == "interrupted"
    assert not await server.client.list_approvals()
    assert "spawn_limit" in await outcome(server, "lead", spawn, session="s")
    assert await outcome(server, "lead", task("expert#1", "Again."), session="s") == "Done."
    assert server.cast.asked[-2][1].texts[0] == "Refund."
    assert "cost_limit" in await outcome(server, "lead", task("expert#1"), session="s")
