"""The reply of GetStatus: the server's counts, and its worst problems of each kind."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from treadle import __version__
from treadle._proto.treadle.v1 import status_pb2 as pb
from treadle.api.rpcs.status.problems import (
    LISTED_OF_A_KIND,
    database_problems,
    deployment_problems,
    file_problems,
    model_problem,
    sendable,
    stalled_turns,
    store_problems,
    tool_problems,
    valkey_problems,
    waiting_turns,
)
from treadle.core.errors import TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import well_formed
from treadle.runtime.engine import Engine
from treadle.runtime.models.model_calls import LastCall
from treadle.spec.settings import Settings
from treadle.spec.worker import whole_data
from treadle.store.census import Room, TurnCensus, count_turns, room_for
from treadle.store.postgres.census import live_replicas, size_in_bytes

_LISTED_MODELS = 200
_SET_ASIDE_SECONDS = 7 * 86_400
_LOCAL_COMMAND = re.compile(r"`treadle (doctor|db stats|db verify)(?=`)")


async def report_status(engine: Engine, stuck_after: float) -> pb.GetStatusResponse:
    """It answers also when the store does not."""
    database, now = engine.database, time.time()
    room, replicas, is_shared = Room(0, 0), 0, database.fleet.is_shared
    if not is_shared:
        room = await in_daemon_thread(lambda: room_for(Path(database.location)))
    census, version, store_error = TurnCensus(), 0, database.problem
    problems: list[pb.Problem] = []
    try:
        version = await database.version()
        if is_shared:
            room = Room(await database.read(size_in_bytes), 0)
            replicas = await database.read(live_replicas)
        census = await database.read(
            lambda db: count_turns(
                db, stuck_before=now - stuck_after, set_aside_since=now - _SET_ASIDE_SECONDS
            )
        )
        problems += await waiting_turns(engine, census, now)
    except TreadleError as error:
        store_error = error.message
    models = list(_models(engine))
    problems += (
        *(database_problems(store_error) if is_shared else store_problems(store_error, room)),
        *valkey_problems(engine),
        *file_problems(engine),
        *deployment_problems(engine),
        *tool_problems(engine),
        *(model_problem(model, now) for model in models if model.error),
        *stalled_turns(engine, census, now),
    )
    listed, shown = [], Counter[str]()
    for problem in sorted(problems, key=lambda each: -each.severity):
        if shown[problem.kind] < LISTED_OF_A_KIND:
            problem.fix = well_formed(_with_paths(problem.fix, engine.settings.current))
            listed.append(problem)
            shown[problem.kind] += 1
    totals = Counter(problem.kind for problem in problems) | Counter(
        waiting_turn=len(census.waiting),
        stuck_turn=len(census.stuck),
        set_aside_turn=len(census.set_aside),
    )
    return pb.GetStatusResponse(
        version=__version__,
        uptime_seconds=int(now - engine.started_at),
        agents=Counter(slot.status for slot in engine.registry.listed()),
        store=pb.StoreStatus(
            healthy=not store_error,
            path=sendable(database.location),
            encrypted=database.is_encrypted,
            format=version,
            size_bytes=room.size,
            free_bytes=room.free,
            is_postgres=is_shared,
            replicas=replicas,
        ),
        turns=pb.TurnCounts(
            running=census.running,
            queued=census.queued,
            waiting=len(census.waiting),
            stuck=len(census.stuck),
            set_aside=len(census.set_aside),
        ),
        models=models[:_LISTED_MODELS],
        problems=listed,
        unlisted_problems=totals - shown,
    )


def _with_paths(fix: str, settings: Settings) -> str:
    """Commands that read the server's files must work from any folder."""
    root = str(settings.root.absolute())
    words = ["--dir", root, "--data", str(whole_data(settings).absolute())]
    if settings.file:
        words += ["--config", str(settings.file.absolute())]
    fix = _LOCAL_COMMAND.sub(lambda found: f"{found[0]} {shlex.join(words)}", fix)
    return fix.replace("`treadle validate`", f"`treadle validate {shlex.quote(root)}`")


def _models(engine: Engine) -> Iterator[pb.ModelStatus]:
    live = [slot.live.agent for slot in engine.registry.listed() if slot.live]
    in_use = {model.label: model for each in live for model in each.models}
    for label, model in sorted(in_use.items()):
        last = engine.models.last_calls.get(label) or LastCall(0, 0, "")
        yield pb.ModelStatus(
            name=sendable(label),
            last_call_at=last.at,
            last_call_seconds=last.seconds,
            error=sendable(model.problem or last.problem),
        )
