"""How a call fails."""

from dataclasses import dataclass


@dataclass(eq=False)
class CallError(Exception):
    """A call that the server refused or never got, or a turn that did not complete."""

    code: str  # the name of a gRPC status code
    message: str
    cause: str  # finer than the code, such as model_rate_limit
    retryable: bool = False
    advice: str = ""
    turn_id: str = ""  # if the turn was stored
    key: str = ""  # if the turn may go on: the same message with this key joins it
    retry_after: float = 0  # the seconds until the token's rate limit lets a call in

    def __post_init__(self) -> None:
        self.args = self.code, self.message, self.cause  # for pickle and copy

    def __str__(self) -> str:
        return self.message
