"""What needs an operator, and what helps."""

import re
import shlex
from collections.abc import Iterator
from itertools import islice

from treadle._proto.treadle.v1 import status_pb2 as pb
from treadle.core.advice import advice_for
from treadle.core.entries import AskKind
from treadle.core.records import turn_id
from treadle.core.text import clip_bytes, well_formed
from treadle.core.units import size_text, span_text
from treadle.runtime.engine import Engine
from treadle.store.census import Room, TurnCensus, TurnSighting

ERROR, WARNING = pb.SEVERITY_ERROR, pb.SEVERITY_WARNING
LISTED_OF_A_KIND = 20
_TEXT_BYTES = 2_000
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
_ASKS: dict[AskKind, tuple[str, str]] = {
    "approval": (
        "approval of {}",
        "`treadle approvals approve {0}` or `treadle approvals deny {0}`",
    ),
    "question": ("an answer", "`treadle approvals answer {} TEXT`"),
    "unknown": ("word of how {} ended", "`treadle turns resolve {} done` (or failed, or retry)"),
}


def store_problems(error: str, room: Room) -> Iterator[pb.Problem]:
    if error:
        fix = advice_for("store_damaged").action if "damaged" in error else _MAKE_ROOM
        yield _problem(ERROR, "store", "", error, fix)
    if room.size and room.is_low:
        message = f"Only {size_text(room.free)} is free, for a store of {size_text(room.size)}."
        yield _problem(ERROR if room.is_full else WARNING, "disk", "", message, _MAKE_ROOM)


def database_problems(error: str) -> Iterator[pb.Problem]:
    if error:
        fix = advice_for("store_damaged").action if "damaged" in error else _MEND_DATABASE
        yield _problem(ERROR, "store", "", error, fix)


def valkey_problems(engine: Engine) -> Iterator[pb.Problem]:
    if engine.valkey and (why := engine.valkey.link.trouble):
        fix = "Check that Valkey runs, has room and can be reached. It is tried every second."
        yield _problem(ERROR, "valkey", "", why, fix)


def file_problems(engine: Engine) -> Iterator[pb.Problem]:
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


def deployment_problems(engine: Engine) -> Iterator[pb.Problem]:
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


def tool_problems(engine: Engine) -> Iterator[pb.Problem]:
    for slot in engine.registry.listed():
        for why in slot.live.agent.problems() if slot.live else ():
            fix = f"`treadle agents show {shlex.quote(slot.name)}` names the file that asks for it."
            if (found := _MCP_SERVER.search(why)) and found[1] in engine.toolbox.mcp.specs:
                fix = f"Put that right, and run `treadle mcp restart {shlex.quote(found[1])}`."
            if why.endswith("it is still starting."):
                yield _problem(WARNING, "tools", slot.name, why, "Look again in a moment.")
            else:
                yield _problem(ERROR, "tools", slot.name, why, fix)


def model_problem(model: pb.ModelStatus, now: float) -> pb.Problem:
    when = f"Its last call failed {span_text(now - model.last_call_at)} ago: "
    message = f"{when if model.last_call_at else ''}{model.error}"
    fix = "Run `treadle doctor` where the server runs, to check the provider's key and address."
    return _problem(ERROR, "model", model.name, message, fix)


async def waiting_turns(engine: Engine, census: TurnCensus, now: float) -> list[pb.Problem]:
    problems = []
    for turn in islice(census.waiting, LISTED_OF_A_KIND):
        if record := await engine.approvals.index.approval(turn.session.owner, turn.approval):
            what, commands = _ASKS[record.asked.about]
            message = (
                f"has waited {span_text(now - record.at)} for {what.format(record.asked.tool)}."
            )
            fix = f"`treadle approvals` shows it. Then {commands.format(turn.approval)}."
            problems.append(_turn_problem(engine, WARNING, "waiting_turn", turn, message, fix))
    return problems


def stalled_turns(engine: Engine, census: TurnCensus, now: float) -> Iterator[pb.Problem]:
    for turn in islice(census.stuck, LISTED_OF_A_KIND):
        message = f"has stored nothing for {span_text(now - turn.last_entry_at)}."
        fix = (
            f"{_command('watch', turn)} shows where it is, and {_command('cancel', turn)} ends it."
        )
        yield _turn_problem(engine, ERROR, "stuck_turn", turn, message, fix)
    for turn in islice(census.set_aside, LISTED_OF_A_KIND):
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
        subject=sendable(subject),
        message=sendable(message),
        fix=well_formed(fix),
        file=sendable(file),
        line=line,
    )


def sendable(text: str) -> str:
    return clip_bytes(well_formed(text), _TEXT_BYTES)
