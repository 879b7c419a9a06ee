"""What needs an operator, and what helps."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from treadle import __version__
from treadle._proto.treadle.v1 import status_pb2 as pb
from treadle.core.advice import advice_for
from treadle.core.entries import AskKind
from treadle.core.errors import TreadleError
from treadle.core.records import turn_id
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import clip_bytes, well_formed
from treadle.core.units import size_text, span_text
from treadle.runtime.engine import Engine
from treadle.runtime.model_calls import LastCall
from treadle.spec.settings import Settings
from treadle.spec.worker import whole_data
from treadle.store.census import Room, TurnCensus, TurnSighting, count_turns, room_for
from treadle.store.postgres.census import live_replicas, size_in_bytes

ERROR, WARNING = pb.SEVERITY_ERROR, pb.SEVERITY_WARNING
_LISTED_OF_A_KIND, _LISTED_MODELS = 20, 200
_TEXT_BYTES = 2_000
_SET_ASIDE_SECONDS = 7 * 86_400
_PLACED = re.compile(r"(?P<file>.+?):(?P<line>\d{1,9}): (?P<message>.*)")
_MCP_SERVER = re.compile(r'MCP server "([^"]+)" is not connected')
_MAKE_ROOM = (
    "Make room on the disk. `treadle db stats` shows what the store holds, and "
    "`treadle db prune --idle-days 30 --dry-run` what could go."
)
_MEND_DATABASE = (
    "Check that PostgreSQL runs, has room and can be reached, as `treadle doctor` does. "
    "The server then recovers by itself."
)
_LOCAL_COMMAND = re.compile(r"`treadle (doctor|db stats|db verify)(?=`)")
_ASKS: dict[AskKind, tuple[str, str]] = {
    "approval": (
        "approval of {}",
        "`treadle approvals approve {0}` or `treadle approvals deny {0}`",
    ),
    "question": ("an answer", "`treadle approvals answer {} TEXT`"),
    "unknown": ("word of how {} ended", "`treadle turns resolve {} done` (or failed, or retry)"),
}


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
        problems += await _waiting_turns(engine, census, now)
    except TreadleError as error:
        store_error = error.message
    models = list(_models(engine))
    problems += (
        *(_database_problems(store_error) if is_shared else _store_problems(store_error, room)),
        *_valkey_problems(engine),
        *_file_problems(engine),
        *_deployment_problems(engine),
        *_tool_problems(engine),
        *(_model_problem(model, now) for model in models if model.error),
        *_stalled_turns(engine, census, now),
    )
    listed, shown = [], Counter[str]()
    for problem in sorted(problems, key=lambda each: -each.severity):
        if shown[problem.kind] < _LISTED_OF_A_KIND:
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
            path=_sendable(database.location),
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


def _store_problems(error: str, room: Room) -> Iterator[pb.Problem]:
    if error:
        fix = advice_for("store_damaged").action if "damaged" in error else _MAKE_ROOM
        yield _problem(ERROR, "store", "", error, fix)
    if room.size and room.is_low:
        message = f"Only {size_text(room.free)} is free, for a store of {size_text(room.size)}."
        yield _problem(ERROR if room.is_full else WARNING, "disk", "", message, _MAKE_ROOM)


def _database_problems(error: str) -> Iterator[pb.Problem]:
    if error:
        fix = advice_for("store_damaged").action if "damaged" in error else _MEND_DATABASE
        yield _problem(ERROR, "store", "", error, fix)


def _valkey_problems(engine: Engine) -> Iterator[pb.Problem]:
    if engine.valkey and (why := engine.valkey.link.trouble):
        fix = "Check that Valkey runs, has room and can be reached. It is tried every second."
        yield _problem(ERROR, "valkey", "", why, fix)


def _file_problems(engine: Engine) -> Iterator[pb.Problem]:
    check = "Correct the file; `treadle validate` checks it."
    for line in engine.settings.error.splitlines():
        found, fix = _PLACED.fullmatch(line), f"{check} The last good settings apply meanwhile."
        place = (found["file"], int(found["line"])) if found else ("", 0)
        yield _problem(ERROR, "rejected_file", "", found["message"] if found else line, fix, *place)
    for slot in engine.registry.listed():
        meanwhile = "Its last good revision serves" if slot.live else "The agent takes no calls"
        for each in dict.fromkeys((*slot.errors, *slot.broken)):
            fix, place = f"{check} {meanwhile} meanwhile.", (each.place.file, each.place.line)
            yield _problem(ERROR, "rejected_file", slot.name, each.message, fix, *place)
        for each in slot.live.warnings if slot.live else ():
            if slot.live and all(
                each.message != model.problem for model in slot.live.agent.models
            ):  # told with the model
                place = each.place.file, each.place.line
                yield _problem(WARNING, "file_warning", slot.name, each.message, check, *place)


def _deployment_problems(engine: Engine) -> Iterator[pb.Problem]:
    for slot in engine.registry.listed():
        if not (slot.is_deployed and (record := slot.record)):
            continue
        name, live, disk = shlex.quote(slot.name), record.revision[:12], record.disk_revision[:12]
        again = f"Correct the file, or try it again with `treadle agents reload {name}`."
        if why := record.note or slot.doubt:
            meanwhile = f"Revision {live} serves" if slot.live else "The agent takes no calls"
            yield _problem(ERROR, "deployment", slot.name, why, f"{again} {meanwhile} meanwhile.")
        elif record.stage:
            doing = "a canary" if record.stage == "canary" else "being checked"
            message = f"Revision {record.candidate[:12]} is {doing}. {slot.delay}".strip()
            fix = f"`treadle agents history {name}` shows how far it is."
            yield _problem(WARNING, "deployment", slot.name, message, fix)
        if record.disk_revision not in ("", record.revision, record.candidate):
            message = f"Disk and live differ: {record.source} holds {disk}, and {live} is live."
            fix = (
                f"`treadle agents diff {name}` shows how. That lasts until the file changes, or "
                f"until `treadle agents reload {name}`."
            )
            yield _problem(WARNING, "deployment", slot.name, message, fix)


def _tool_problems(engine: Engine) -> Iterator[pb.Problem]:
    for slot in engine.registry.listed():
        for why in slot.live.agent.problems() if slot.live else ():
            fix = f"`treadle agents show {shlex.quote(slot.name)}` names the file that asks for it."
            if (found := _MCP_SERVER.search(why)) and found[1] in engine.toolbox.mcp.specs:
                fix = f"Put that right, and run `treadle mcp restart {shlex.quote(found[1])}`."
            if why.endswith("it is still starting."):
                yield _problem(WARNING, "tools", slot.name, why, "Look again in a moment.")
            else:
                yield _problem(ERROR, "tools", slot.name, why, fix)


def _models(engine: Engine) -> Iterator[pb.ModelStatus]:
    live = [slot.live.agent for slot in engine.registry.listed() if slot.live]
    in_use = {model.label: model for each in live for model in each.models}
    for label, model in sorted(in_use.items()):
        last = engine.models.last_calls.get(label) or LastCall(0, 0, "")
        yield pb.ModelStatus(
            name=_sendable(label),
            last_call_at=last.at,
            last_call_seconds=last.seconds,
            error=_sendable(model.problem or last.problem),
        )


def _model_problem(model: pb.ModelStatus, now: float) -> pb.Problem:
    when = f"Its last call failed {span_text(now - model.last_call_at)} ago: "
    message = f"{when if model.last_call_at else ''}{model.error}"
    fix = "Run `treadle doctor` where the server runs, to check the provider's key and address."
    return _problem(ERROR, "model", model.name, message, fix)


async def _waiting_turns(engine: Engine, census: TurnCensus, now: float) -> list[pb.Problem]:
    problems = []
    for turn in islice(census.waiting, _LISTED_OF_A_KIND):
        if record := await engine.approvals.index.approval(turn.session.owner, turn.approval):
            what, commands = _ASKS[record.asked.about]
            message = (
                f"has waited {span_text(now - record.at)} for {what.format(record.asked.tool)}."
            )
            fix = f"`treadle approvals` shows it. Then {commands.format(turn.approval)}."
            problems.append(_turn_problem(engine, WARNING, "waiting_turn", turn, message, fix))
    return problems


def _stalled_turns(engine: Engine, census: TurnCensus, now: float) -> Iterator[pb.Problem]:
    for turn in islice(census.stuck, _LISTED_OF_A_KIND):
        message = f"has stored nothing for {span_text(now - turn.last_entry_at)}."
        fix = (
            f"{_command('watch', turn)} shows where it is, and {_command('cancel', turn)} ends it."
        )
        yield _turn_problem(engine, ERROR, "stuck_turn", turn, message, fix)
    for turn in islice(census.set_aside, _LISTED_OF_A_KIND):
        ago = span_text(now - turn.last_entry_at)
        message = f"was set aside {ago} ago, as the server kept dying during it."
        fix = f"{advice_for('crash_loop').action} {_command('watch', turn)} shows its steps."
        yield _turn_problem(engine, WARNING, "set_aside_turn", turn, message, fix)


def _command(verb: str, turn: TurnSighting) -> str:
    name, owner = turn_id(turn.session.id, turn.number), turn.session.owner
    as_user = "--as", owner  # also the default one, as the reader may have set TREADLE_USER
    words = (*as_user, "--", name) if name.startswith("-") else (name, *as_user)
    return f"`treadle turns {verb} {shlex.join(words)}`"


def _turn_problem(
    engine: Engine,
    severity: "pb.Severity.ValueType",
    kind: str,
    turn: TurnSighting,
    message: str,
    fix: str,
) -> pb.Problem:
    whose = f"The turn of {turn.session.owner} with {engine.registry.name_of(turn.agent_id)}"
    return _problem(
        severity, kind, turn_id(turn.session.id, turn.number), f"{whose} {message}", fix
    )


def _problem(
    severity: "pb.Severity.ValueType",
    kind: str,
    subject: str,
    message: str,
    fix: str,
    file: str = "",
    line: int = 0,
) -> pb.Problem:
    return pb.Problem(
        severity=severity,
        kind=kind,
        subject=_sendable(subject),
        message=_sendable(message),
        fix=well_formed(fix),
        file=_sendable(file),
        line=line,
    )


def _sendable(text: str) -> str:
    return clip_bytes(well_formed(text), _TEXT_BYTES)
