"""Schedules through the real server."""

import asyncio
import json
import signal

import pytest
from access_support import bearer, make_key, team_server
from cli_support import client_of
from sharing_support import module_fixture, shares_server
from support import refused
from workflow_support import Cast, line, members, workflow_file, workflows

from treadle._proto.loom.v1 import schedule_pb2 as pb
from treadle._proto.loom.v1 import workflow_pb2
from treadle._proto.treadle.v1 import access_pb2, runs_pb2, schedules_pb2, store_pb2
from treadle.testing import eventually

PATTERN = {"pipeline": {"initial_prompt": "Inline {{what}}", "stages": [{"agent_id": "a"}]}}
BY_ID = {
    "GetScheduledWorkflow": pb.GetScheduledWorkflowRequest,
    "UpdateScheduledWorkflow": pb.UpdateScheduledWorkflowRequest,
    "DeleteScheduledWorkflow": pb.DeleteScheduledWorkflowRequest,
    "TriggerScheduledWorkflow": pb.TriggerScheduledWorkflowRequest,
    "PauseSchedule": pb.PauseScheduleRequest,
    "ResumeSchedule": pb.ResumeScheduleRequest,
    "GetScheduleHistory": pb.GetScheduleHistoryRequest,
}


def scheduled(name, prompt="go", **keys):
    flow = line("a", initial_prompt=prompt)
    return {f"workflows/{name}.yaml": workflow_file(name, flow, schedule=keys)}


FILES = {
    **members("a", "b"),
    **workflows(plain=line("a")),
    **scheduled("hers", cron="@yearly", enabled=True, user="ada"),
    **scheduled("idle", cron="@daily"),
    "treadle.yaml": "scheduler: {max_per_user: 3, min_interval_seconds: 1}",
}


class User:
    def __init__(self, server, token=""):
        self.client, self.metadata = server.client, bearer(token) if token else []

    def __getattr__(self, rpc):
        def call(schedule_id, key="", **fields):
            request = BY_ID[rpc](schedule_id=schedule_id, **fields)
            return getattr(self.client.loom, rpc)(request, metadata=self._with(key))

        return call

    def _with(self, key):
        return self.metadata + [("idempotency-key", key)] * bool(key)

    async def make(self, name="plain", pattern=None, key="", **config):
        config = {"cron": "@yearly", "enabled": True, "variables": {"input": "go"}} | config
        request = pb.ScheduleWorkflowRequest(workflow_name=name, pattern=pattern, schedule=config)
        return (await self.client.loom.ScheduleWorkflow(request, metadata=self._with(key))).schedule

    def page(self, **fields):
        request = pb.ListScheduledWorkflowsRequest(**fields)
        return self.client.loom.ListScheduledWorkflows(request, metadata=self.metadata)

    async def names(self, **fields):
        return [each.workflow_name for each in (await self.page(**fields)).schedules]

    async def until(self, schedule_id, status, count=1):
        async def matching():
            found = (await self.GetScheduleHistory(schedule_id)).executions
            found = [each for each in found if each.status == status]
            return found if len(found) >= count else None

        return await eventually(matching, 30)


@module_fixture
async def server(tmp_path_factory):
    async with team_server(tmp_path_factory.mktemp("schedules"), FILES) as started:
        started.cast = Cast(started.model)
        yield started


async def new_user(server, name, **fields):
    return User(server, (await make_key(server, name, **fields)).token)


@shares_server
async def test_a_schedule_from_its_making_to_its_deletion(server):
    user = await new_user(server, "cleo")
    made = await user.make("my report", PATTERN, key="k", enabled=False)
    assert made.id.startswith("rpc-my-report-") and made.next_execution_at == 0
    assert (made.schedule.timezone, made.schedule.max_execution_seconds) == ("UTC", 3600)
    assert made.pattern.pipeline.stages[0].agent_id == "a"
    assert (await user.make("my report", PATTERN, key="k", enabled=False)).id == made.id
    with refused("ALREADY_EXISTS"):
        await user.make("my report", PATTERN, key="k")

    once = {"key": "t", "variables": {"what": "now"}}
    run_id = (await user.TriggerScheduledWorkflow(made.id, **once)).execution_id
    assert (await user.TriggerScheduledWorkflow(made.id, **once)).execution_id == run_id
    assert [each.execution_id for each in await user.until(made.id, "success")] == [run_id]
    request = workflow_pb2.GetWorkflowExecutionRequest(execution_id=run_id)
    run = await server.client.loom.GetWorkflowExecution(request, metadata=user.metadata)
    assert run.result.merged_output == "a(Inline now)"

    assert await user.names(enabled_only=True) == []
    await user.ResumeSchedule(made.id)
    assert await user.names(enabled_only=True) == ["my report"]
    config = {"cron": "@every 1s", "enabled": True, "variables": {"what": "often"}}
    await user.UpdateScheduledWorkflow(made.id, schedule=config)
    await user.until(made.id, "success", 2)
    await user.PauseSchedule(made.id)
    got = await user.GetScheduledWorkflow(made.id)
    assert (got.schedule.enabled, got.next_execution_at) == (False, 0)
    assert got.stats.successful_executions >= 2 and got.stats.last_status == "success"
    assert "Inline often" in server.cast.prompts("a")

    await user.DeleteScheduledWorkflow(made.id)
    with refused("NOT_FOUND"):
        await user.GetScheduledWorkflow(made.id)


@shares_server
async def test_bad_requests_and_too_many_are_refused(server):
    user = await new_user(server, "dora")
    for fields, phrase in (
        ({"cron": ""}, "cron is empty"),
        ({"cron": "* * 32 * *"}, "schedule.cron has a bad day"),
        ({"timezone": "Mars/Olympus"}, "IANA"),
        ({"max_execution_seconds": -1}, "max_execution_seconds should be"),
        ({"variables": {}}, "needs a value for: input"),
        ({"variables": {"input": "x" * 70_000}}, "bytes"),
        ({"name": ""}, "workflow_name"),
    ):
        with refused("INVALID_ARGUMENT", phrase):
            await user.make(**fields)
    with refused("NOT_FOUND", "plain"):
        await user.make("plian")
    with refused("NOT_FOUND", "nobody"):
        stages = [{"agent_id": "nobody"}]
        await user.make(pattern={"pipeline": {"initial_prompt": "go", "stages": stages}})

    made = await asyncio.gather(*(user.make() for _ in range(5)), return_exceptions=True)
    refusals = [each.code().name for each in made if isinstance(each, Exception)]
    assert refusals == ["RESOURCE_EXHAUSTED"] * 2
    first = await user.page(page_size=2)
    last = await user.page(page_size=2, page_token=first.next_page_token)
    assert (len(first.schedules), len(last.schedules), last.next_page_token) == (2, 1, "")
    with refused("INVALID_ARGUMENT", "several"):
        await user.PauseSchedule("plain")


@shares_server
async def test_who_sees_a_schedule(server):
    ada, bob, olga = (User(server, server.tokens[name]) for name in ("ada", "bob", "olga"))
    limited, own = await new_user(server, "ada", agents=["b"]), await ada.make()
    of_file = await ada.GetScheduledWorkflow("hers")
    assert (await ada.names(), await olga.names()) == (["hers", "plain"], ["hers", "idle"])
    assert (await bob.names(), await limited.names()) == ([], [])
    for rpc in BY_ID:
        for user in (bob, limited):
            for schedule_id in (own.id, of_file.id):
                with refused("NOT_FOUND"):
                    await getattr(user, rpc)(schedule_id)
    for pattern in (None, PATTERN):
        with refused("PERMISSION_DENIED"):
            await limited.make(pattern=pattern)
    for name, sees in (("olga", True), ("bob", False)):
        request = schedules_pb2.ListSchedulesRequest(all_users=True)
        listed = await server.clients[name].schedules.ListSchedules(request)
        assert (own.id in [each.id for each in listed.schedules]) == sees

    for rpc in (ada.DeleteScheduledWorkflow, ada.UpdateScheduledWorkflow):
        with refused("FAILED_PRECONDITION", "workflows/hers.yaml"):
            await rpc(of_file.id)
    with refused("FAILED_PRECONDITION", "enabled: true"):
        await olga.ResumeSchedule("idle")
    run_id = (await olga.TriggerScheduledWorkflow("hers")).execution_id
    run = await server.clients["ada"].runs.GetRun(runs_pb2.GetRunRequest(id=run_id))
    assert run.run.workflow == "hers"


@shares_server
@pytest.mark.slow
async def test_a_schedule_is_paused_once_its_key_is_revoked(server):
    key, other = await make_key(server, "eve"), await new_user(server, "eve")
    made = await User(server, key.token).make(cron="@every 1s")
    await server.clients["olga"].access.RevokeKey(access_pb2.RevokeKeyRequest(id=key.key.id))

    (failed,) = await other.until(made.id, "failed")
    assert "revoked" in failed.error and not failed.execution_id
    paused = await other.GetScheduledWorkflow(made.id)
    assert not paused.schedule.enabled
    await other.ResumeSchedule(made.id)
    await other.until(made.id, "success", paused.stats.successful_executions + 1)
    await other.DeleteScheduledWorkflow(made.id)


@shares_server
async def test_a_users_schedules_are_exported_and_erased(server):
    user, store = await new_user(server, "finn"), server.clients["olga"].store
    server.write(*scheduled("his", cron="@yearly", enabled=True, user="finn").popitem())
    await eventually(user.names)
    await user.make()
    await user.PauseSchedule("his")
    await user.TriggerScheduledWorkflow("his")
    await user.until("his", "success")

    pieces = [each async for each in store.ExportUser(store_pb2.ExportUserRequest(user="finn"))]
    lines = b"".join(each.data for each in pieces if each.path == "schedules/schedules.jsonl")
    exported = [
        (each["workflow"], len(each["history"])) for each in map(json.loads, lines.splitlines())
    ]
    assert exported == [("his", 1), ("plain", 0)]

    await store.EraseUser(store_pb2.EraseUserRequest(user="finn"))
    (left,) = (await user.page()).schedules
    assert (left.workflow_name, left.schedule.enabled) == ("his", False)
    assert not (left.stats.total_executions or (await user.GetScheduleHistory("his")).executions)


@pytest.mark.slow
async def test_each_slot_has_one_run_across_kill_9(serve, model):
    cast, gate = Cast(model), asyncio.Event()

    async def held(_):
        await gate.wait()
        return "At last."

    cast.will("a", held)
    server = await serve(members("a") | scheduled("w", cron="@every 1s", enabled=True))
    await eventually(lambda: cast.asked)
    for more in (2, 1):
        await server.restart(signal.SIGKILL)
        gate.set()
        done = (await User(server).GetScheduledWorkflow("w")).stats.successful_executions
        await User(server).until("w", "success", done + more)
    await User(server).PauseSchedule("w")

    async def settled():
        request = schedules_pb2.GetScheduleRequest(id="w", history=500)
        history = (await server.client.schedules.GetSchedule(request)).schedule.history
        return all(each.status not in ("starting", "running") for each in history) and history

    history = await eventually(settled)
    runs = (await server.client.runs.ListRuns(runs_pb2.ListRunsRequest(limit=500))).runs
    assert len({each.due_at for each in history}) == len(history)
    assert sorted(each.run_id for each in history if each.run_id) == sorted(r.id for r in runs)
    assert all(each.status == "success" for each in history if each.run_id)
    assert history[-1].status == "success"


@pytest.mark.slow
async def test_the_commands_and_what_is_reported_at_load(serve, model):
    model.otherwise = "Done."
    files = scheduled("w", "{{input}}", cron="0 9 * * *", timezone="Asia/Tokyo")
    server = await serve(members("a") | workflows(plain=line("a")) | files)
    treadle, user = client_of(server), User(server)
    made = await user.make()
    with refused("INVALID_ARGUMENT", "min_interval_seconds"):
        await user.make(cron="@every 59s")

    listed = (await treadle("schedules")).out
    assert "not enabled" in listed and "-01-01 00:00:00 UTC" in listed
    assert 'no value for "input"' in server.log
    assert "needs a value" in (await treadle("schedules", "trigger", "w", status=1)).err
    run_id = (await treadle("schedules", "trigger", "w", "--var", "input=hi")).out.strip()
    shown = (await treadle("schedules", "show", "w", "--times", "3")).out
    assert shown.count("09:00:00 JST") >= 3 and run_id in shown
    assert "is paused" in (await treadle("schedules", "pause", made.id)).out
    assert (await treadle("schedules", "resume", made.id, "--json")).json["state"] == "active"
    assert "Deleted" in (await treadle("schedules", "delete", "plain")).out
    assert await user.names() == ["w"]

    await server.save(*scheduled("w", "{{input}}", cron="@daily", enabled=True).popitem())
    assert not (await user.GetScheduledWorkflow("w")).schedule.enabled  # the last good version
    assert 'no value for "input"' in (await server.agents())["w"].error


@pytest.mark.slow
async def test_the_scheduler_can_be_switched_off(serve):
    settings = {"treadle.yaml": "scheduler: {enabled: false, hot_reload: true}"}
    server = await serve(members("a") | scheduled("w", cron="@every 1s", enabled=True) | settings)
    user = User(server)
    for call in (user.make(), user.page(), *(getattr(user, rpc)("w") for rpc in BY_ID)):
        with refused("FAILED_PRECONDITION", "scheduler is off"):
            await call
    assert '"hot_reload" has no effect' in server.log
