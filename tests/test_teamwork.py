"""Where workflows, teams, shared memory, topics and schedules meet."""

import pytest
from messaging_support import quiet, send, team
from support import caller, refused, weave
from workflow_support import Cast, execute, line, members, run_now, start, workflow_file, workflows

from treadle._proto.loom.v1 import messaging_pb2, schedule_pb2, session_pb2
from treadle._proto.treadle.v1 import runs_pb2
from treadle.testing import call, eventually

pytestmark = pytest.mark.slow
READ = "shared_memory_read"


def read(key):
    return call(READ, {"key": key, "namespace": "workflow"})


async def test_stages_share_their_outputs_and_a_restart_can_empty_the_memory(serve, model):
    policy = {"enabled": True, "reset_shared_memory": True}
    loop = {"type": "iterative", "pipeline": line("a", "b"), "restart_policy": policy}
    del loop["pipeline"]["type"]
    files = members("a", "b", tools=[READ, "shared_memory_write"]) | workflows(loop=loop)
    server, cast = await serve(files), Cast(model)
    note = call("shared_memory_write", {"key": "note", "value": "kept", "namespace": "workflow"})
    back = call("publish_restart_request", {"target_stage_id": "a", "reason": "Again"})
    cast.will("a", note, "First.", "Second.")
    cast.will("b", read("note"), read("stage-1-output"), back, "Back.")
    cast.will("b", read("note"), read("stage-1-output"), "Done.")

    assert (await execute(server, "loop")).merged_output == "Done."
    _, note_before, first, _, _, note_after, second = cast.prompts("b")
    assert "kept" in note_before and "kept" not in note_after
    assert "First." in first and "Second." in second


async def test_a_published_event_wakes_its_owners_schedule_once(serve, model):
    spec = line("a", initial_prompt="{{event_topic}}: {{event_text}}")
    schedule = {"cron": "0 0 1 1 *", "enabled": True, "wake_on": ["orders.*"]}
    file = workflow_file("watch", spec, schedule=schedule)
    server, cast = await serve(members("a") | {"workflows/watch.yaml": file}), Cast(model)

    for user, text in (("ada", "Hers"), ("", "One"), ("", "One")):
        message = messaging_pb2.BusMessage(
            id=text, from_agent="a", payload={"value": text.encode()}
        )
        request = messaging_pb2.PublishRequest(topic="orders.new", message=message)
        await server.client.loom.Publish(request, metadata=caller(user))

    assert await eventually(lambda: cast.prompts("a")) == ["orders.new: One"]


async def test_runs_that_wake_each_other_end(serve, model):
    schedule = {"enabled": True, "wake_on": ["echo"]}
    file = workflow_file("echo", line("a", initial_prompt="Go"), schedule=schedule)
    settings = {"workflows/echo.yaml": file, "treadle.yaml": "scheduler: {max_wake_chain: 3}"}
    server = await serve(members("a", tools=["publish"]) | settings)
    again = call("publish", {"topic": "echo", "message": "Again"})
    model.otherwise = lambda request: "Done." if len(request.messages) > 1 else again

    await weave(server, "Begin", agent_id="a")

    await eventually(lambda: "max_wake_chain" in server.log and len(model.requests) == 8)


async def test_a_heartbeat_outlives_its_deleted_session_and_a_pause_its_missing_file(serve, model):
    schedule = {"enabled": True, "cron": "@yearly", "session_mode": "resume"}
    file = workflow_file("beat", line("a", initial_prompt="Go"), schedule=schedule)
    settings = "storage: {retention: {keep_deleted_days: 1}}"
    server = await serve(members("a") | {"workflows/beat.yaml": file, "treadle.yaml": settings})
    loom, cast = server.client.loom, Cast(model)

    async def beat():
        request = schedule_pb2.TriggerScheduledWorkflowRequest(schedule_id="beat")
        session, _, turn = (await loom.TriggerScheduledWorkflow(request)).execution_id.partition(
            "/"
        )
        await server.client.wait(f"{session}/{turn or 1}")
        return session

    async def listed():
        request = schedule_pb2.ListScheduledWorkflowsRequest()
        return (await loom.ListScheduledWorkflows(request)).schedules

    async def is_gone():
        return not await listed()

    await loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=await beat()))
    assert await beat() == await beat()
    assert [len(request.messages) for _, request in cast.asked] == [1, 1, 3]

    await loom.PauseSchedule(schedule_pb2.PauseScheduleRequest(schedule_id="beat"))
    (server.root / "workflows/beat.yaml").unlink()
    await eventually(is_gone)
    server.write("workflows/beat.yaml", file)
    (back,) = await eventually(listed)
    assert not back.schedule.enabled and back.stats.total_executions == 3


async def test_a_coordinators_budget_counts_its_members(serve, model):
    files = members("boss", budget={"session": {"tokens": 20_000}}) | members("ann", "bob")
    server = await serve(files | team("crew", "boss", "ann", "bob"))

    def chatter(request):
        name, is_told = request.system.split()[0], request.messages[-1]["role"] == "user"
        is_asked = is_told and (name != "boss" or len(request.messages) == 1)
        return send("bob" if name == "ann" else "ann", "Yours.") if is_asked else "Done."

    model.otherwise = chatter
    await weave(server, "Go", agent_id="crew")
    await quiet(server)

    assert any("budget.session" in request.texts[-1] for request in model.requests)
    assert 6 < len(model.requests) < 60


async def test_a_retry_asks_a_changed_member_and_a_capped_one_fails_its_step(serve, model):
    inner = line({"agent_id": "b", "prompt_template": "{{tone}}"}, variables={"tone": None})
    files = members("a") | members("b", tools=["workspace"], config={"max_turns": 1})
    server, cast = (
        await serve(files | workflows(outer=line("a", "inner"), inner=inner)),
        Cast(model),
    )
    cast.will("b", call("workspace", {"action": "list"}), "I ran out of calls.")

    run = await start(server, "outer", tone="dry")
    assert "its limit of calls" in (await server.client.wait(run.turn.id)).error.message
    nested = (await run_now(server, run)).steps[-1].turn_id
    with refused("FAILED_PRECONDITION", "is a step of"):
        await server.client.runs.RetryRun(runs_pb2.RetryRunRequest(id=nested))
    await server.save("agents/a.yaml", members("a", description="New")["agents/a.yaml"])
    again = await server.client.runs.RetryRun(runs_pb2.RetryRunRequest(id=run.id))
    await server.client.wait(again.run.turn.id)

    assert cast.order == list("abbab") and cast.prompts("b")[-1] == "dry"
