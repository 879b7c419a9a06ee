"""Reading the log of an agent's revisions. No I/O."""

from collections.abc import Sequence

from treadle.core.agents import RevisionEvent
from treadle.core.errors import Code, TreadleError

_FEWEST_DIGITS = 6


def previous(events: Sequence[RevisionEvent], live: str) -> str:
    """Rollbacks walk back, so a second one never returns to what the first has left."""
    line: list[str] = []
    for event in events:
        if event.kind == "restored" and event.revision in line:
            del line[line.index(event.revision) + 1 :]
        elif event.kind in ("live", "restored"):
            line = [*(each for each in line if each != event.revision), event.revision]
    return next((each for each in reversed(line) if each != live), "")


def was_live(events: Sequence[RevisionEvent], revision: str) -> bool:
    return any(each.revision == revision and each.kind == "live" for each in events)


def revision_called(events: Sequence[RevisionEvent], start: str) -> str:
    """Raises TreadleError."""
    found = {each.revision for each in events if each.revision.startswith(start.lower())}
    if len(start) < _FEWEST_DIGITS or len(found) > 1:
        message = f'Give more of the revision "{start}": at least {_FEWEST_DIGITS} digits.'
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    if not found:
        message = f'The agent has no revision "{start[:64]}". `treadle agents history` lists them.'
        raise TreadleError(Code.NOT_FOUND, message)
    return found.pop()
