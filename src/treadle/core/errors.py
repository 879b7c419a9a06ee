"""The errors that a caller can be told about. Any other exception is a bug of ours."""

from enum import StrEnum


class Code(StrEnum):
    """What kind of failure it was. The names are gRPC's."""

    INVALID_ARGUMENT = "invalid_argument"
    UNAUTHENTICATED = "unauthenticated"
    PERMISSION_DENIED = "permission_denied"
    NOT_FOUND = "not_found"
    ALREADY_EXISTS = "already_exists"
    FAILED_PRECONDITION = "failed_precondition"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    UNAVAILABLE = "unavailable"
    ABORTED = "aborted"
    CANCELLED = "cancelled"
    DATA_LOSS = "data_loss"
    INTERNAL = "internal"


class TreadleError(Exception):
    """The message names the cause and, where there is one, the fix."""

    def __init__(self, code: Code, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.code, self.cause = code, cause or code.value
        self.message = message

    @property
    def settles_nothing(self) -> bool:
        """The server is stopping or cannot write, so the work is taken up again later."""
        return self.cause in ("suspended", "store_failed")

    @property
    def loggable(self) -> str:
        """The message without anything that could quote a conversation."""
        return self.message


def invalid(message: str, cause: str = "") -> TreadleError:
    return TreadleError(Code.INVALID_ARGUMENT, message, cause)


class StartupError(Exception):
    """The server cannot start. Nothing was changed."""


class Fault(StrEnum):
    """Why a model call failed."""

    SETUP = "setup"  # no key, an unknown provider or model, a missing extra
    AUTH = "auth"
    QUOTA = "quota"
    RATE_LIMIT = "rate_limit"
    OVERFLOW = "overflow"
    BAD_REQUEST = "bad_request"
    PASSING = "passing"


_FAULT_CODES = {
    Fault.SETUP: Code.FAILED_PRECONDITION,
    Fault.AUTH: Code.FAILED_PRECONDITION,
    Fault.QUOTA: Code.RESOURCE_EXHAUSTED,
    Fault.RATE_LIMIT: Code.RESOURCE_EXHAUSTED,
    Fault.OVERFLOW: Code.RESOURCE_EXHAUSTED,
    Fault.BAD_REQUEST: Code.FAILED_PRECONDITION,
    Fault.PASSING: Code.UNAVAILABLE,
}


class ProviderError(TreadleError):
    """`problem` is in our words. `said` is in the provider's, which may quote the prompt."""

    def __init__(
        self, fault: Fault, problem: str, *, said: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(
            _FAULT_CODES[fault], f"{problem}: {said}" if said else problem, f"model_{fault}"
        )
        self.fault = fault
        self.problem, self.said = problem, said
        self.retry_after = retry_after
        self.output_tokens: int | None = None  # set if the provider had begun to work, and bills

    @property
    def loggable(self) -> str:
        return self.problem

    @property
    def may_pass(self) -> bool:
        return self.fault in (Fault.PASSING, Fault.RATE_LIMIT)

    @property
    def is_about_request(self) -> bool:
        """So it says nothing of the provider's health."""
        return self.fault in (Fault.BAD_REQUEST, Fault.OVERFLOW)
