"""The scheduler in this process, on a clock that the test sets."""

import asyncio
from contextlib import asynccontextmanager
from datetime import datetime

import pytest
from msgspec.structs import replace
from workflow_support import Cast, line, members, workflow_file

from treadle.app import running
from treadle.core.errors import TreadleError
from treadle.core.schedules import Event
from treadle.spec.settings import load_settings
from treadle.store.removal import Choice
from treadle.store.turns import RunFilter
from treadle.teams.runs import Runs
from treadle.teams.schedules import rules
from treadle.teams.schedules.keeper import ScheduleKeeper
from treadle.testing import eventually

OWNER = "default-user"


class World:
    def __init__(self, root, model):
        self.root, self.cast = root, Cast(model)
        self.environ = {"OPENAI_BASE_URL": model.url, "TREADLE_DB_KEY": "00" * 32}
        self.set("2024-05-01T12:00Z")
        for folder in ("agents", "workflows"):
            (root / folder).mkdir()
        (root / "agents/a.yaml").write_text(members("a")["agents/a.yaml"])

    def set(self, time):
        self.now = datetime.fromisoformat(time).timestamp()

    def write(self, name="w", prompt="go", agent="a", **keys):
        flow = line(agent, initial_prompt=prompt)
        text = workflow_file(name, flow, schedule={"enabled": True, **keys})
        (self.root / f"workflows/{name}.yaml").write_text(text)

    @asynccontextmanager
    async def up(self):
        async with running(load_settings(self.root, environ=self.environ)) as self.engine:
            self.keeper = self.engine.knowledge.keeper(ScheduleKeeper)
            self.keeper.clock = lambda: self.now
            await self.engine.runtime.recover()
            await self.keeper.look()
            yield

    async def at(self, time):
        self.set(time)
        await self.keeper.look()
        await self.settled()

    async def settled(self):
        async def is_quiet():
            return not await self.keeper.store.open_firings()

        await eventually(is_quiet)

    async def schedule(self, name="w"):
        return await anext(s async for s in self.keeper.store.each(None) if s.workflow == name)

    async def history(self, name="w"):
        return (await self.keeper.store.history((await self.schedule(name)).id, 500))[::-1]

    async def statuses(self, name="w"):
        return [each.status for each in await self.history(name)]

    async def pause(self, is_paused=True):
        await self.keeper.store.change(
            (await self.schedule()).id,
            lambda old: rules.revised(old, replace(old, is_paused=is_paused), self.now),
        )

    async def runs(self):
        return (await Runs(self.engine).page(None, RunFilter(), 0, 1))[1]

    def hold(self):
        gate = asyncio.Event()

        async def answer(_):
            await gate.wait()
            return "At last."

        self.cast.will("a", answer)
        return gate


@pytest.fixture
def world(tmp_path, model):
    return World(tmp_path, model)


async def test_nothing_fires_early_or_twice_across_restarts_and_a_clock_set_back(world):
    world.write(cron="0 21 * * *", timezone="America/Sao_Paulo")
    async with world.up():
        assert await world.history() == []
    world.set("2024-05-01T17:12-03")
    async with world.up():
        await world.at("2024-05-01T20:59:59.9-03")
        assert await world.history() == []
        await world.at("2024-05-01T21:00-03")
        await world.at("2024-05-01T20:30-03")
        await world.at("2024-05-01T21:00:01-03")
        await world.at("2024-05-01T20:30-03")
        await world.pause()
        await world.pause(False)
        await world.at("2024-05-01T21:00-03")
        assert (await world.statuses(), await world.runs()) == (["success"], 1)


async def test_missed_slots_are_skipped_or_the_latest_runs_within_its_bound(world):
    world.write("skips", cron="@hourly")
    world.write("late", cron="@hourly", missed="latest", catch_up_seconds=1800)
    async with world.up():
        await world.at("2024-05-04T09:20Z")
        assert await world.statuses("skips") == ["missed"]
        gap, ran = await world.history("late")
        assert "from 2024-05-01 13:00:00 UTC until 2024-05-04 09:00:00 UTC" in gap.reason
        assert (ran.status, ran.at) == ("success", world.now - 1200)

        await world.at("2024-05-04T10:31Z")
        await world.at("2024-05-04T11:00:59Z")
        assert await world.statuses("skips") == ["missed", "missed", "success"]
        assert await world.statuses("late") == ["missed", "success", "missed", "success"]


@pytest.mark.slow
async def test_no_slot_from_before_a_change_runs_and_a_pause_outlasts_edits_and_restarts(world):
    world.write(cron="@hourly", missed="latest")
    async with world.up():
        pass
    world.write(cron="@hourly", missed="latest", variables={"new": "yes"})
    world.set("2024-05-01T13:30Z")
    async with world.up():
        await world.pause()
        world.write(cron="*/5 * * * *", missed="latest")
        await world.engine.registry.refresh()
        await world.at("2024-05-01T15:00Z")
    async with world.up():
        await world.at("2024-05-01T16:01Z")
        await world.pause(False)
        await world.at("2024-05-01T16:02Z")
        assert await world.history() == []
        await world.at("2024-05-01T16:05Z")
        assert await world.statuses() == ["success"]

        world.write(cron="@hourly", user="ada")
        await world.engine.registry.refresh()
        await world.keeper.look()
        assert ((await world.schedule()).owner, await world.history()) == ("ada", [])
        (world.root / "workflows/w.yaml").write_text(workflow_file("w", line("a")))
        await world.engine.registry.refresh()
        await world.keeper.look()
        assert [each async for each in world.keeper.store.each(None)] == []


@pytest.mark.slow
@pytest.mark.parametrize("point", ["claimed", "started", "claimed long ago"])
async def test_a_crash_around_the_start_gives_one_run_at_most(world, monkeypatch, point):
    start = Runs.start

    async def crash(*arguments):
        if point == "started":
            await start(*arguments)
        raise RuntimeError("crash")

    world.write(cron="@hourly")
    async with world.up():
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr(Runs, "start", crash)
            await world.at("2024-05-01T13:00Z")
    world.now += 600 if point == "claimed long ago" else 5
    async with world.up():
        await world.settled()
        expected = (["missed"], 0) if point == "claimed long ago" else (["success"], 1)
        assert (await world.statuses(), await world.runs()) == expected


@pytest.mark.slow
async def test_a_full_server_and_an_unknown_agent_fail_only_their_slots(world):
    world.environ["TREADLE_LIMITS_RUNNING_TURNS"] = "2"
    world.write(cron="@every 10m")
    world.write("lost", agent="nobody", cron="@every 15m")
    gate = world.hold()
    async with world.up():
        world.set("2024-05-01T12:10Z")
        await world.keeper.look()
        await eventually(lambda: world.cast.asked)
        world.set("2024-05-01T12:20Z")
        await world.keeper.look()
        gate.set()
        await world.settled()
        await eventually(lambda: not world.engine.runtime.open_turns)
        await world.at("2024-05-01T12:40Z")
        assert await world.statuses() == ["success", "failed", "missed", "success"]
        assert "limits.running_turns" in (await world.history())[1].reason
        await eventually(lambda: not world.engine.runtime.open_turns)
        await world.at("2024-05-01T12:45Z")
        assert 'no agent "nobody"' in (await world.history("lost"))[-1].reason


@pytest.mark.slow
async def test_overlap_is_skipped_and_a_resumed_session_remembers(world):
    world.write(cron="@every 10m", skip_if_running=True, session_mode="resume")
    gate = world.hold()
    async with world.up():
        for time in ("12:10", "12:20"):
            world.set(f"2024-05-01T{time}Z")
            await asyncio.gather(world.keeper.look(), world.keeper.look())
        assert await world.statuses() == ["running", "skipped"]
        gate.set()
        await world.settled()
        await world.at("2024-05-01T12:30Z")
        assert world.cast.asked[-1][1].texts == ["go", "At last.", "go"]

        await world.engine.retention.remove(Choice(OWNER), purge=False, dry_run=False)
        await world.at("2024-05-01T12:40Z")
        assert (await world.history())[-1].reason == ""
        assert world.cast.asked[-1][1].texts == ["go"]


@pytest.mark.slow
async def test_what_cannot_start_or_end_is_in_a_bounded_history_with_its_reason(world):
    world.environ |= {"TREADLE_SCHEDULER_HISTORY": "3", "TREADLE_SCHEDULER_MAX_OVERLAP": "1"}
    world.write(cron="@every 10m", max_execution_seconds=1)
    world.hold()
    async with world.up():
        world.set("2024-05-01T12:10Z")
        await world.keeper.look()
        await world.at("2024-05-01T12:20Z")
        late, crowded = await world.history()
        assert late.run_id and "longer than" in late.reason and "max_overlap" in crowded.reason
        for name, time in (("a", "12:30"), ("w", "12:40")):
            await world.engine.registry.set_flags(name, stopped=True)
            await world.at(f"2024-05-01T{time}Z")
            assert f'"{name}" is stopped' in (await world.history())[-1].reason
        assert await world.statuses() == ["skipped", "failed", "failed"]
        assert (await world.schedule()).counts == {"failed": 3, "skipped": 1}
        with pytest.raises(TreadleError, match="stopped"):
            await world.keeper.trigger((await world.schedule()).id, {}, "", skip_if_running=False)
        await world.keeper.wake(Event(OWNER, "any", "1", "wakes nothing"))
        assert await world.runs() == 1


async def test_an_event_wakes_its_owners_schedules_once_and_cannot_loop(world):
    world.environ |= {"TREADLE_SCHEDULER_MAX_WAKE_CHAIN": "3"}
    world.environ |= {"TREADLE_SCHEDULER_MAX_WAKES_PER_HOUR": "5"}
    world.write(prompt="{{event_topic}}: {{event_text}}", wake_on=["alerts.*"], user="ada")
    world.write("stopped", wake_on=["*"], user="ada")
    async with world.up():

        def wake(*fields, **more):
            return world.keeper.wake(Event(*fields, **more))

        await world.engine.registry.set_flags("stopped", stopped=True)
        await wake("bob", "alerts.disk", "1", "not hers")
        await wake("ada", "alerts.disk", "5", "not with that key", only_agents=("a",))
        await wake("ada", "news", "2", "another topic")
        await asyncio.gather(*(wake("ada", "alerts.disk", "3", "{{date}}") for _ in range(3)))
        await world.settled()
        assert world.cast.prompts("a") == ["alerts.disk: {{date}}"]
        assert await world.statuses("stopped") == ["failed", "failed"]

        async def publishes(_):
            key = f"schedule:{(await world.history())[-1].cause}"
            await wake("ada", "alerts.echo", f"echo {len(world.cast.asked)}", "again", turn_key=key)
            return "Told them."

        world.cast.will("a", *[publishes] * 3)
        await wake("ada", "alerts.disk", "4", "first")
        await world.settled()
        assert await world.statuses() == ["success"] * 4 + ["skipped"]
        assert "max_wake_chain" in (await world.history())[-1].reason

        for number, seconds in enumerate((0, 0, 3600)):
            world.now += seconds
            await wake("ada", "alerts.disk", f"more {number}", "more")
            await world.settled()
        assert (await world.statuses())[5:] == ["success", "skipped", "success"]
        await world.pause()
        await wake("ada", "alerts.disk", "5", "paused")
        assert len(await world.history()) == 8
