"""What every RPC has in common: who calls, how errors read, how large a reply may be."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar
from urllib.parse import quote

from google.protobuf import any_pb2
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2

from treadle.core.advice import advice_for
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import Caller, Role
from treadle.core.logs import log_bug
from treadle.core.records import SessionKey
from treadle.core.text import clip_bytes, well_formed

M = TypeVar("M", bound=Message)
Begin = Callable[[Sequence[tuple[str, str]]], Awaitable[None]]
REPLY_BYTES = 3_800_000  # gRPC clients refuse more than 4 MiB unless told otherwise
_STATUS_BYTES = 1_400  # and more than 8 KiB of metadata, where it stands twice, escaped
PIECE_BYTES = 1024 * 1024  # of a streamed file
_DEFAULT_PAGE, _MAX_PAGE = 50, 500
_MAX_ID_BYTES = 1_024
_CUT = "\n[Cut to fit a gRPC reply. `treadle sessions export` has all of it.]"


class Call:
    """One request, on any transport. The gate says who makes it."""

    def __init__(
        self,
        metadata: Mapping[str, str | bytes],
        peer: Callable[[], str],
        begin: Begin | None = None,
    ) -> None:
        self.metadata = metadata  # by lower-case names
        self.peer = peer  # such as "http 127.0.0.1:40000"
        self.admitted: Caller | None = None
        self.facts: dict[str, str] = {}  # go into the details of an error
        self.trailers: list[tuple[str, str]] = []
        self.target = ""  # for the audit log, where the request does not tell
        self._begin = begin

    @property
    def caller(self) -> Caller:
        assert self.admitted is not None, "no call is served before the gate has admitted it"
        return self.admitted

    @property
    def owner(self) -> str:
        return self.caller.owner

    def everyone_if(self, is_wanted: bool, role: Role) -> str | None:
        """None stands for every user. A caller without that role gets only their own."""
        return None if is_wanted and self.caller.has(role) else self.owner

    def user(self, named: str) -> str:
        """For a request that may name a user."""
        if named in ("", self.owner):
            return self.owner
        if not self.caller.has("operator"):
            raise TreadleError(Code.PERMISSION_DENIED, "Only an operator may name another user.")
        return named

    @property
    def idempotency_key(self) -> str:
        return str(self.metadata.get("idempotency-key", ""))

    def session(self, session_id: str) -> SessionKey:
        if not 0 < len(session_id.encode()) <= _MAX_ID_BYTES:
            raise TreadleError(
                Code.INVALID_ARGUMENT, f"session_id needs 1 to {_MAX_ID_BYTES} bytes."
            )
        return SessionKey(self.owner, session_id)

    async def begin(self, metadata: Sequence[tuple[str, str]] = ()) -> None:
        """Tells the client that its stream is open, before there is anything in it."""
        if self._begin:
            await self._begin(metadata)

    def warn(self, text: str) -> None:
        """For a part of the request that has no effect."""
        self.trailers.append(("warning", text))

    def note_unpriced(self, models: Iterable[str]) -> None:
        """Loom's messages have no way to say that a cost is unknown."""
        self.trailers += [("unpriced", quote(model, safe="/:@")) for model in sorted(models)]

    def status_of(self, error: Exception) -> status_pb2.Status:
        """What the client is told. Anything but a TreadleError is logged as a bug."""
        if not isinstance(error, TreadleError):
            log_bug("call failed", error)
            error = TreadleError(Code.INTERNAL, "A bug in Treadle failed the call. See its log.")
        if error.cause == "no_revision" and not self.caller.has("operator"):  # it quotes the file
            error = TreadleError(
                error.code, "The agent's file has an error. Tell an operator.", error.cause
            )
        retryable, advice = advice_for(error.cause)
        self.facts |= {"cause": error.cause, "retryable": str(retryable).lower(), "advice": advice}
        details, name = any_pb2.Any(), error.code.name
        details.Pack(
            error_details_pb2.ErrorInfo(reason=name, domain="treadle", metadata=self.facts)
        )
        message = clip_bytes(well_formed(error.message), _STATUS_BYTES)
        return status_pb2.Status(code=code_pb2.Code.Value(name), message=message, details=[details])


def fitted(text: str, limit: int = REPLY_BYTES) -> str:
    if len(text) * 4 <= limit or len(kept := clip_bytes(text, limit - len(_CUT))) == len(text):
        return text
    return kept + _CUT


def page_of(messages: Iterable[M], room: int = REPLY_BYTES) -> Iterator[M]:
    """As many as fit in one reply, and at least one."""
    size = 0
    for index, message in enumerate(messages):
        if (size := size + message.ByteSize() + 8) > room and index:
            return
        yield message


def require_not_negative(**numbers: int) -> None:
    for name, number in numbers.items():
        if number < 0:
            raise TreadleError(Code.INVALID_ARGUMENT, f"{name} cannot be negative.")


def page_size(limit: int, offset: int) -> int:
    require_not_negative(limit=limit, offset=offset)
    return min(limit or _DEFAULT_PAGE, _MAX_PAGE)
