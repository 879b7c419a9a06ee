"""For whom the running task uses the store. Tasks that it starts do so for the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# PostgreSQL shows only this user's rows, whatever a statement asks for. None is the server itself.
acting_user: ContextVar[str | None] = ContextVar("treadle_acting_user", default=None)
# For as long as this says so, work waits for a database that is away, and does not fail.
is_patient: ContextVar[Callable[[], bool]] = ContextVar("treadle_is_patient", default=bool)


@contextmanager
def as_server() -> Iterator[None]:
    """For work that concerns every user. No `yield` may stand in the block."""
    token = acting_user.set(None)
    try:
        yield
    finally:
        acting_user.reset(token)
