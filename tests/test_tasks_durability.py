"""What is left of tasks after a restart, and what is done only once."""

import signal
from types import SimpleNamespace

import pytest
from support import open_store, refused, weave
from tasks_support import User, a_plan, with_board

from treadle.core.errors import TreadleError
from treadle.knowledge.tasks.board import TaskBoard
from treadle.spec.agent import AgentSpec
from treadle.spec.skills import TaskTemplateSpec
from treadle.store.sqlite import SqliteDatabase
from treadle.store.tasks.records import KEPT_CHANGES, Details, Step, Wanted
from treadle.store.tasks.store import TaskStore
from treadle.testing import Reply, call, eventually

FILES = {"agents/worker.yaml": with_board("worker", default_board_id="b")}


def sql(server, on_sqlite, on_postgres):
    if "TREADLE_DATABASE" in server.env:
        from replica_support import query

        query(server, on_postgres)
    else:
        with open_store(server) as db:
            db.execute(on_sqlite)


@pytest.fixture
async def store(tmp_path):
    database = SqliteDatabase(tmp_path / "treadle.db", None)
    row = "1, 'ada', 's', '', 0, 0, '', '', '{}', 0, 0, 0, 0, 0"
    columns = "number, owner, id, agent_id, created_at, updated_at, name, backend, metadata, last_seq, epoch, restore_from, messages, cost"
    await database.write(lambda db: db.execute(f"INSERT INTO sessions ({columns}) VALUES ({row})"))
    yield TaskStore(database)
    await database.aclose()


@pytest.mark.slow
async def test_a_stream_ends_at_shutdown_and_tasks_and_claims_stay(serve, model):
    server = await serve(FILES)
    server.model, ada = model, User(server)
    await ada.add("A", "B")
    await ada.depend("t2", "t1")
    await ada.use("claim", task_id="t1")
    updates = ada.StreamTaskUpdates()
    await updates.initial_metadata()
    server.process.send_signal(signal.SIGTERM)
    with refused("UNAVAILABLE"):
        await updates.read()
    assert await server.process.wait() == 0
    await server.restart()
    assert await ada.statuses() == {"t1": "in_progress", "t2": "blocked"}
    assert "Now ready: t2" in await ada.use("close", task_id="t1")
    assert (await ada.add("C")).id == "t3"


@pytest.mark.slow
@pytest.mark.parametrize("action", ["create", "decompose"])
async def test_a_call_whose_result_was_lost_in_a_crash_makes_nothing_twice(serve, model, action):
    server = await serve(FILES)
    ada = User(server)
    sql(  # the journal takes no result, as if the crash came first
        server,
        "CREATE TRIGGER stall BEFORE INSERT ON entries WHEN EXISTS (SELECT 1 FROM tasks) "
        "BEGIN SELECT raise(ABORT, 'stalled'); END",
        "CREATE FUNCTION stall() RETURNS TRIGGER LANGUAGE plpgsql AS $$ BEGIN IF EXISTS "
        "(SELECT FROM tasks) THEN RAISE disk_full; END IF; RETURN new; END $$; "
        "CREATE TRIGGER stall BEFORE INSERT ON entries FOR EACH ROW EXECUTE FUNCTION stall()",
    )
    arguments = {"title": "Dig"} if action == "create" else {"goal": "A hole"}
    model.will(call("task_board", {"action": action, **arguments}))
    model.will(*[a_plan({"title": "Dig"})] * (action == "decompose"), Reply("Done."))
    first = weave(server, "Go.", user=ada.name, key="k")
    await eventually(ada.statuses)
    await server.stop(signal.SIGKILL)
    first.cancel()
    sql(server, "DROP TRIGGER stall", "DROP TRIGGER stall ON entries")
    await server.start()
    assert (await weave(server, "Go.", user=ada.name, key="k")).text == "Done."
    assert model.requests[-1].texts[-1] == "t1 Dig (open)"
    assert await ada.statuses() == {"t1": "open"}


async def test_a_skills_steps_are_made_once_until_they_are_cancelled(store):
    agent = AgentSpec(name="worker")
    board = TaskBoard(agent, lambda: store, None)
    scene = SimpleNamespace(owner="ada", spec=agent, session=SimpleNamespace(number=1))
    steps = [
        {"title": "Read", "priority": "P1", "category": "odd"},
        {"title": "Fix", "depends_on": [0]},
    ]
    template = TaskTemplateSpec(root_title="Review", steps=[*steps, {"title": "Cut"}], max_tasks=2)

    for _ in range(2):
        assert (await board.add_template(scene, "review", template, "")).splitlines() == [
            'Its tasks, on the board "worker":',
            "t1 Review (blocked) waits for t2, t3",
            "t2 Read (open, high, under t1)",
            "t3 Fix (blocked, under t1) waits for t2",
        ]
    await store.write("ada", lambda editing: editing.move(2, "done"))
    await board.cancel_template(scene, "review")
    tasks = await store.read("ada", lambda reading: reading.page(Wanted(), 9))
    assert [task.status for task in tasks] == ["cancelled", "done", "cancelled"]
    assert "t4 Review" in await board.add_template(scene, "review", template, "other")


@pytest.mark.slow
async def test_a_follower_ends_when_it_is_far_behind_or_the_store_closes(store):
    def churn(editing):
        editing.add("b", [Step(Details("A"))])
        for number in range(KEPT_CHANGES):
            editing.edit(1, {"notes": str(number)})

    await store.write("ada", churn)
    with pytest.raises(TreadleError, match="behind"):
        await anext(store.follow("ada", 0))
    assert (await anext(store.follow("ada", 1)))[0].number == 2
    follower = store.follow("ada", KEPT_CHANGES)
    store.close()
    assert (await anext(follower))[0].action == "updated"
    with pytest.raises(TreadleError, match="shutting down"):
        await anext(follower)
