"""What people do with a turn's questions. Each is decided once."""

from collections.abc import Awaitable, Callable, Collection

from msgspec import Struct

from treadle.core.entries import AskKind, Decided, Verdict
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.records import ApprovalRecord, TurnRecord
from treadle.runtime.tooling.asking import decide
from treadle.runtime.turn import Turn
from treadle.store.turns import TurnIndex

VERDICTS: dict[AskKind, tuple[Verdict, ...]] = {
    "approval": ("approved", "denied"),
    "question": ("answered", "approved", "denied"),
    "unknown": ("done", "failed", "retry"),
}
_HOW: dict[AskKind, str] = {
    "approval": "is an approval: approve or deny it",
    "question": "is a question: answer it",
    "unknown": "asks how a call ended: resolve it as done, failed or retry",
}
_TEXT_BYTES = 1024 * 1024


class Approvals(Struct, frozen=True):
    index: TurnIndex
    find: Callable[[TurnRecord], Awaitable[Turn | None]]

    async def get(
        self, owner: str | None, name: str, agent_ids: Collection[str] = ()
    ) -> ApprovalRecord:
        """With `agent_ids`, that of another agent looks like a missing one."""
        record = await self.index.approval(owner, name)
        if record and (not agent_ids or {record.agent_id, record.root_agent_id} & set(agent_ids)):
            return record
        raise TreadleError(Code.NOT_FOUND, f'There is no approval "{name[:100]}".')

    async def decide(self, record: ApprovalRecord, decision: Decided) -> ApprovalRecord:
        """Returns once it is stored. Whoever comes second is told who came first."""
        asked = record.asked
        if decision.verdict not in VERDICTS[asked.about]:
            raise TreadleError(Code.INVALID_ARGUMENT, f"{asked.id} {_HOW[asked.about]}.")
        if decision.verdict == "answered" and not decision.text.strip():
            raise TreadleError(Code.INVALID_ARGUMENT, "The answer is empty. Put it in the text.")
        if len(decision.text.encode()) > _TEXT_BYTES:
            raise TreadleError(Code.INVALID_ARGUMENT, f"The text may take {_TEXT_BYTES:,} bytes.")
        turn = await self.find(TurnRecord(record.session, record.turn))
        if turn and turn.home and await decide(turn.home, turn, decision):
            log.info("decided", approval=asked.id, tool=asked.tool, verdict=decision.verdict)
            return record._replace(decided=decision)
        raise _too_late(await self.get(record.session.owner, asked.id))


def _too_late(record: ApprovalRecord) -> TreadleError:
    name, earlier = record.asked.id, record.decided
    if earlier is None or earlier.verdict == "closed":
        why = "is closed, as its turn has stopped"
    elif earlier.verdict == "expired":
        why = "has expired"
    else:
        why = f"was already decided by {earlier.by}: {earlier.verdict}"
    return TreadleError(Code.FAILED_PRECONDITION, f"{name} {why}.", "already_decided")
