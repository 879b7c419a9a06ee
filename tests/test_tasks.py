"""Task boards, through the tool, gRPC and HTTP."""

import asyncio
import json
import random
from contextlib import suppress

import grpc
import pytest
import pytest_asyncio
from cli_support import client_of
from http_support import http_server
from support import agent_file, caller, refused
from tasks_support import User, a_plan, ids, status_of, with_board

from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import store_pb2
from treadle.testing import Failure

pytestmark = pytest.mark.asyncio(loop_scope="module")
AGENTS = {
    "worker": with_board("worker", default_board_id="b", max_depth=2),
    "mate": with_board("mate", default_board_id="b", context_budget_tokens=30),
    "eager": with_board("eager", auto_decompose=True, default_strategy=3),
    "lister": agent_file("lister", tools={"builtin": ["task_board"]}),
    "off": agent_file("off", memory={"task_board": {"max_depth": 2}}),
}
PLAN = a_plan({"title": "Dig", "priority": "P1"}, {"title": "Plant", "depends_on": [1]})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    files = {f"agents/{name}.yaml": text for name, text in AGENTS.items()}
    async with http_server(tmp_path_factory.mktemp("tasks"), files) as running:
        yield running


@pytest.fixture
def ada(server):
    return User(server)


async def test_the_tool_comes_with_an_enabled_block_or_by_name(server, ada):
    assert "task_board" not in (await ada.say("Hi", agent="off")).tools
    assert "Add `enabled: true`" in server.log
    request = await ada.say("Hi", agent="lister", session="other")
    assert "task_board" in request.tools and request.texts == ["Hi"]
    await ada.use("create", agent="lister", title="Mine")
    assert ids((await ada.ListBoards()).boards) == ["lister"]


async def test_an_agent_works_through_a_plan(server, ada):
    told = await ada.use("decompose", PLAN, goal="A garden", strategy="forward")
    assert told == "t1 Dig (open, high)\nt2 Plant (blocked) waits for t1"
    assert "go forward" in server.model.requests[-2].system
    assert await ada.use("create", title="Water", description="Daily.") == "t3 Water (open)"
    assert "waits for t2" in await ada.use("add_dep", task_id="t3", depends_on="t2")
    assert "t2 → t1" in await ada.use("add_dep", task_id="t1", depends_on=["t3"])
    assert await ada.use("ready", title=None) == "t1 Dig (open, high)"
    assert "t2 waits for t1" in await ada.use("claim", task_id="t2")
    assert "in_progress" in await ada.use("claim", task_id="t1")
    assert "claimed by worker" in await ada.use("claim", agent="mate", session="m", task_id="t1")
    await ada.use("update", task_id="t1", notes="Stony.")
    assert "Last note: Stony." in await ada.use("board")
    assert "Now ready: t2" in await ada.use("close", task_id="t1", notes="Deep.", reason="Dug.")
    assert "notes: Stony.\nDeep." in await ada.use("show", task_id="T1")
    assert await ada.use("list", query="DAILY") == "t3 Water (blocked) waits for t2"
    assert "t1" not in await ada.use("list")


async def test_the_tool_says_what_to_do_about_a_bad_call(ada):
    assert "needs task_id" in await ada.use("claim")
    assert "An id looks like t12" in await ada.use("show", task_id="the first")
    assert "no task" in await ada.use("create", title="Lost", depends_on=["t9"])
    assert "takes no query" in await ada.use("create", title="Top", query="x")
    await ada.use("create", title="Below", parent_id="t1")
    assert "only 2 deep" in await ada.use("create", title="Too deep", parent_id="t2")
    assert "only 2 deep" in await ada.use("decompose", task_id="t2")
    assert "Yours include: b" in await ada.use("ready", board_id="c")
    assert await ada.statuses() == {"t1": "blocked", "t2": "open"}


async def test_the_summary_is_told_when_it_changed_and_keeps_to_its_budget(ada):
    await ada.add(*(f"Chore number {n}" for n in range(8)))
    first, second = await ada.say("One"), await ada.say("Two")
    assert 'Task board "b": 8 open.\nReady: t1 Chore number 0' in first.texts[-1]
    assert second.messages[: len(first.messages)] == first.messages and second.texts[-1] == "Two"
    await ada.ClaimTask(task_id="t3", session_id="s")
    assert "Yours: t3" in (await ada.say("Three")).texts[-1]
    short = (await ada.say("Hi", agent="mate", session="m")).texts[-1]
    assert "Ready: t1" in short and "t4" not in short


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ("Sorry.", "not the JSON"),
        (a_plan(), "no tasks"),
        (a_plan({"title": "A", "depends_on": [2]}, {"title": "B", "depends_on": [1]}), "cycle"),
        (a_plan({"title": "A"}, {"title": "B", "parent": 1, "depends_on": [1]}), "cycle"),
        (a_plan({"title": "A", "parent": 1}), "cycle"),
        (a_plan({"title": "A", "depends_on": [7]}), "does not have"),
        (a_plan({"title": "A"}, {"title": " "}), "no title"),
        (a_plan({"title": "A"}, *({"title": "B", "parent": n} for n in (1, 2))), "too deeply"),
    ],
)
async def test_a_bad_plan_adds_nothing(server, ada, answer, why):
    server.model.will(answer)
    with refused("FAILED_PRECONDITION", why):
        await ada.DecomposeTask(goal="A garden", agent_id="worker")
    assert not (await ada.ListBoards()).boards and not await ada.statuses()


async def test_subtasks_inherit_what_their_parent_waits_for(server, ada):
    await ada.add("Buy land", "Garden")
    await ada.depend("t2", "t1")
    server.model.will(PLAN)
    reply = await ada.DecomposeTask(parent_task_id="t2", agent_id="eager")
    assert "Garden" in server.model.requests[-1].texts[0]
    assert [(d.from_task_id, d.to_task_id) for d in reply.dependencies] == [("t4", "t3")]
    blockers = (await ada.GetBlockedTasks(board_id="b")).blockers
    assert {task: list(each.task_ids) for task, each in blockers.items()} == {
        "t2": ["t1", "t3", "t4"],
        "t3": ["t1"],
        "t4": ["t1", "t3"],
    }
    await ada.ClaimTask(task_id="t1", agent_id="worker")
    context = await ada.GetTaskContext(agent_id="worker")
    assert (ids(context.current_tasks), ids(context.blocked_by_me)) == (["t1"], ["t2", "t3", "t4"])
    await ada.move("t2", "cancelled")
    assert (await ada.GetBoard(board_id="b")).stats.cancelled == 3
    with refused("FAILED_PRECONDITION", "parent t2 is cancelled"):
        await ada.move("t3", "open")


async def test_auto_decompose_plans_a_long_message_when_there_is_nothing_to_do(server, ada):
    wish = "Please lay out a garden behind the house, with beds, a path and a pond."
    assert (await ada.say("Hi", agent="eager")).texts == ["Hi"]
    for answer in (a_plan(), Failure(400)):
        assert (await ada.say(wish, answer, agent="eager")).texts[-1] == wish
    assert "Ready: t1 Dig" in (await ada.say(wish, PLAN, agent="eager")).texts[-1]
    assert "need nothing of each other" in server.model.requests[-2].system
    before = len(server.model.requests)
    await ada.say(wish, agent="eager")
    assert len(server.model.requests) == before + 1


async def test_of_racing_claims_and_racing_links_one_wins(ada):
    await ada.add("A", "B", "C")
    claims = await asyncio.gather(*(ada.ClaimTask(task_id="t1") for _ in range(30)))
    assert sum(each.success for each in claims) == 1
    assert sum("already claimed" in each.error for each in claims) == 29
    links = ada.depend("t2", "t3"), ada.depend("t3", "t2")
    outcomes = await asyncio.gather(*links, return_exceptions=True)
    assert sum(isinstance(each, grpc.aio.AioRpcError) for each in outcomes) == 1


async def test_a_claim_lapses_with_its_session(server, ada):
    await ada.add("A")
    await ada.use("claim", task_id="t1")
    assert (await ada.GetTask(task_id="t1")).task.claimed_by_session == "s"
    with refused("FAILED_PRECONDITION", "not this session's"):
        await ada.ReleaseTask(task_id="t1", session_id="other")
    request = session_pb2.DeleteSessionRequest(session_id="s")
    await server.client.loom.DeleteSession(request, metadata=caller(ada.name))
    await ada.say("A new session with the old id")
    task = (await ada.GetTask(task_id="t1")).task
    assert (status_of(task), task.claimed_by_session, task.assignee_agent_id) == ("open", "", "")
    assert (await ada.ClaimTask(task_id="t1")).success


async def test_lanes_assignees_and_priorities_shape_what_can_be_taken(ada):
    lane = {"status": "TASK_STATUS_IN_PROGRESS", "wip_limit": 1}
    await ada.CreateBoard(board={"id": "b", "lanes": [lane]})
    with refused("ALREADY_EXISTS"):
        await ada.CreateBoard(board={"name": "b"})
    await ada.add("Later", priority="TASK_PRIORITY_LOW")
    await ada.add("Mate's", assignee_agent_id="mate")
    assert await ada.ready() == await ada.ready(agent_id="mate") == ["t2", "t1"]
    assert await ada.ready(agent_id="worker") == ["t1"]
    assert await ada.ready(min_priority="TASK_PRIORITY_MEDIUM") == ["t2"]
    assert "assigned to mate" in (await ada.ClaimTask(task_id="t2", agent_id="worker")).error
    await ada.ClaimTask(task_id="t1")
    assert "allows 1" in (await ada.ClaimTask(task_id="t2")).error
    assert (await ada.GetBoard(board_id="b")).board.lanes[0].task_ids == ["t1"]


async def test_updates_and_fields_that_have_no_effect(ada):
    made = ada.CreateTask(task={"title": "A", "notes": "N", "output_policy": {}, "id": "mine"})
    task = (await made).task
    assert "id, output_policy" in (await made.trailing_metadata())["warning"]
    task.acceptance_criteria = "Green"
    whole = ada.UpdateTask(task=task)
    assert (await whole).task.notes == "N" and "warning" not in await whole.trailing_metadata()
    task = (await ada.UpdateTask(task={"id": "t1"}, update_mask=["notes"])).task
    assert (task.title, task.notes, task.board_id) == ("A", "", "default")
    closed = await ada.CloseTask(task_id="t1", output="42")
    assert closed.task.metadata["output"] == "42" and "not checked" in closed.validation_feedback
    for bad in ({"title": ""}, {"title": "A", "notes": "x" * 8001}, {"title": "A", "priority": 9}):
        with refused("INVALID_ARGUMENT"):
            await ada.CreateTask(task=bad)
    with refused("INVALID_ARGUMENT", "board_id"):
        await ada.UpdateTask(task={"id": "t1"}, update_mask=["board_id"])
    await ada.add("Elsewhere")
    with refused("FAILED_PRECONDITION", "within a board"):
        await ada.depend("t2", "t1")


async def test_another_users_tasks_look_like_none(server, ada):
    bob = User(server)
    await ada.add("Secret", "Secret too")
    await ada.depend("t2", "t1")
    for attempt in (
        *(getattr(bob, f"{verb}Task")(task_id="t1") for verb in ("Get", "Delete", "Claim")),
        *(getattr(bob, f"{verb}Task")(task_id="t1") for verb in ("Release", "Close")),
        *(getattr(bob, f"Get{n}")(board_id="b") for n in ("Board", "ReadyFront", "BlockedTasks")),
        bob.UpdateTask(task={"id": "t1", "title": "Mine"}),
        bob.move("t1", "done"),
        bob.depend("t1", "t2"),
        bob.RemoveDependency(from_task_id="t2", to_task_id="t1"),
        bob.DecomposeTask(parent_task_id="t1", agent_id="worker"),
    ):
        with refused("NOT_FOUND"):
            await attempt
    assert not await bob.statuses() and not (await bob.ListBoards()).boards
    assert not (await bob.GetTaskContext(agent_id="worker")).stats.total
    assert (await bob.say("Hi")).texts == ["Hi"]
    assert await ada.statuses() == {"t1": "open", "t2": "blocked"}


async def test_a_stream_has_the_callers_changes_in_order(server, ada):
    await ada.add("Before")
    updates = ada.StreamTaskUpdates(board_id="b")
    await updates.initial_metadata()
    await User(server).add("Another user's")
    await ada.add("After")
    await ada.add("Another board's", board="c")
    await ada.depend("t2", "t1")
    await ada.ClaimTask(task_id="t1", agent_id="mate")
    await ada.CloseTask(task_id="t1")
    await ada.DeleteTask(task_id="t2")
    seen = [await updates.read() for _ in range(7)]
    updates.cancel()
    assert ", ".join(f"{each.task.id} {each.action}" for each in seen) == (
        "t2 created, t2 updated, t2 blocked, t1 claimed, t1 closed, t2 unblocked, t2 deleted"
    )
    assert seen[3].agent_id == "mate"


async def test_looms_http_routes(server, ada):
    async def http(verb, path, **body):
        user = dict(caller(ada.name))
        reply = await server.http.request(verb, f"/v1/{path}", headers=user, json=body or None)
        assert reply.status_code == 200, reply.text
        return reply.json()

    await http("POST", "boards", board={"id": "a/b"})
    for title in "AB":
        await http("POST", "tasks", task={"title": title, "boardId": "a/b"})
    await http("POST", "tasks/dependencies", dependency={"fromTaskId": "t2", "toTaskId": "t1"})
    assert (await http("GET", "boards/a%2Fb/blocked"))["blockers"] == {"t2": {"taskIds": ["t1"]}}
    assert (await http("GET", "tasks?status=TASK_STATUS_BLOCKED"))["totalCount"] == 1
    await http("DELETE", "tasks/dependencies/t2/t1")
    path, user = "/v1/boards/a%2Fb/updates:stream", dict(caller(ada.name))
    async with server.http.stream("GET", path, headers=user) as updates:
        await http("PATCH", "tasks/t2", task={"title": "C"})
        assert json.loads(await anext(updates.aiter_lines()))["result"]["task"]["title"] == "C"
    assert (await http("POST", "tasks/t1:claim"))["success"]
    assert ids_in(await http("GET", "boards/a%2Fb/ready")) == ["t2"]
    described = (await server.http.get("/openapi.json")).json()["paths"]["/v1/tasks/{task.id}"]
    assert described["patch"]["parameters"][0]["name"] == "task.id"


def ids_in(front):
    return [task["id"] for task in front["readyTasks"]]


async def test_a_users_tasks_are_exported_and_erased(server, ada):
    bob, store = User(server), server.client.store
    await bob.add("Stays")
    await ada.add("A", "B")
    await ada.depend("t2", "t1")
    pieces = store.ExportUser(store_pb2.ExportUserRequest(user=ada.name))
    files = {piece.path: piece.data async for piece in pieces}
    _, second = map(json.loads, files["tasks/tasks.jsonl"].splitlines())
    assert (second["title"], second["links"][0]["other"]) == ("B", "t1")
    assert json.loads(files["tasks/boards.json"])[0]["id"] == "b"
    await store.EraseUser(store_pb2.EraseUserRequest(user=ada.name))
    assert not await ada.statuses() and not (await ada.ListBoards()).boards
    assert await bob.statuses() == {"t1": "open"}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
async def test_no_operations_make_a_cycle_or_a_wrong_ready_front(ada, seed):
    """The oracle follows the manual's wording, and also judges each refusal of a link."""
    chance, needs = random.Random(seed), set()
    await ada.add(*"ABCDEF")

    def waits_for(task, parents, needs):
        found, above = {child for child in parents if parents[child] == task}, [task]
        while parents[above[-1]] and parents[above[-1]] not in above:
            above.append(parents[above[-1]])
        return found | {other for each, other in needs if each in above}

    def has_cycle(parents, needs):
        left = set(parents)
        while free := {task for task in left if not waits_for(task, parents, needs) & left}:
            left -= free
        return bool(left)

    for _ in range(150):
        tasks = (await ada.ListTasks(limit=500)).tasks
        parents, status = {t.id: t.parent_id for t in tasks}, {t.id: status_of(t) for t in tasks}
        unfinished = {task for task in status if status[task] not in ("done", "cancelled")}
        idle = {task for task in status if status[task] in ("open", "blocked")}
        ready = {task for task in idle if not waits_for(task, parents, needs) & unfinished}
        assert not has_cycle(parents, needs) and set(await ada.ready(max_results=500)) == ready
        one, other = chance.sample(sorted(status), 2)
        what = chance.choice("link link link unlink adopt add claim move move move delete".split())
        if what == "link" and has_cycle(parents, needs | {(one, other)}):
            with refused("FAILED_PRECONDITION", "cycle"):
                await ada.depend(one, other)
        elif what == "link":
            await ada.depend(one, other)
            needs.add((one, other))
        elif what == "unlink" and needs:
            needs.remove(gone := chance.choice(sorted(needs)))
            await ada.RemoveDependency(from_task_id=gone[0], to_task_id=gone[1])
        elif what == "claim":
            assert (await ada.ClaimTask(task_id=one)).success == (one in ready)
        elif what == "delete" and len(status) > 4:
            await ada.DeleteTask(task_id=one)
            needs = {link for link in needs if one not in link}
        else:
            with suppress(pytest.fail.Exception), refused("FAILED_PRECONDITION"):  # or it works
                if what == "adopt":
                    await ada.depend(one, other, "PARENT_CHILD")
                elif what == "add":
                    await ada.add("New", parent_id=chance.choice(("", one)))
                else:
                    await ada.move(one, chance.choice("open open done cancelled deferred".split()))


@pytest.mark.slow
async def test_a_full_board_refuses_more_and_is_listed_in_pages(server, ada):
    for _ in range(40):
        server.model.will(a_plan(*[{"title": "A", "description": "x" * 8000}] * 50))
        await ada.DecomposeTask(goal="Much", agent_id="worker")
    with refused("RESOURCE_EXHAUSTED", "2,000 tasks"):
        await ada.add("One more")
    page = await ada.ListTasks(limit=500)
    assert page.total_count == 2000 and 400 < len(page.tasks) < 500
    assert "1970 more" in await ada.use("ready")


@pytest.mark.slow
async def test_the_commands(server, ada):
    async def tasks(*args, status=0):
        return await client_of(server)("tasks", *args, "--as", ada.name, status=status)

    server.model.will(PLAN)
    planned = await tasks("decompose", "A garden", "--agent", "worker", "--strategy", "parallel")
    assert "Plant" in planned.out
    assert "t3 is open" in (await tasks("add", "Water", "--board", "b", "--priority", "low")).out
    assert "t3 is blocked" in (await tasks("depend", "t3", "t2")).out
    assert "waits for t1" in (await tasks("claim", "t2", status=1)).err
    assert "in_progress" in (await tasks("claim", "t1")).out
    assert "t1 is open" in (await tasks("release", "t1")).out
    await tasks("close", "t1", "--reason", "Dug.")
    assert "Dug." in (await tasks("show", "t1")).out
    assert [task["id"] for task in (await tasks("ready", "b", "--json")).json] == ["t2"]
    await tasks("delete", "t2")
    assert [task["id"] for task in (await tasks("list", "--status", "open", "--json")).json] == [
        "t3"
    ]
    assert (await tasks("boards")).out.splitlines()[1].split() == list("b100010")
