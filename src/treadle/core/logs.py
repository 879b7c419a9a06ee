"""The log. Callers never put a conversation's content, or a secret, in it."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict

Facts = Callable[[], Mapping[str, object]]
_logger = logging.getLogger("treadle")
_surrounding: ContextVar[Sequence[Facts]] = ContextVar("treadle_log_facts", default=())


@contextmanager
def logging_with(facts: Facts) -> Iterator[None]:
    """Adds to each line of this task and of those it starts. Called only for such a line."""
    token = _surrounding.set(held := [facts])
    try:
        yield
    finally:
        held.clear()  # for the tasks that outlive the block
        _surrounding.reset(token)


def _with_surroundings(_: object, level: str, event: EventDict) -> EventDict:
    for facts in _surrounding.get():
        event = {**facts(), **event}
    return event


def _as_record(_: object, level: str, event: EventDict) -> dict[str, Any]:
    """Readable under the handlers of a program that embeds Treadle, and whole for ours."""
    facts = (f"{key}={value}" for key, value in event.items() if key != "event")
    fields = {**event, "level": level}
    return {"msg": " ".join([event["event"], *facts]), "extra": {"fields": fields}}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    _logger, [_with_surroundings, _as_record], structlog.stdlib.BoundLogger
)


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool, colors: bool) -> None:
        super().__init__()
        self._stamp = structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ")
        self._render = (
            structlog.processors.JSONRenderer()
            if as_json
            else structlog.dev.ConsoleRenderer(colors=colors, pad_level=False)
        )

    def format(self, record: logging.LogRecord) -> str:
        fields = vars(record).get("fields") or _of_a_library(record)
        return str(self._render(None, "", self._stamp(None, "", dict(fields))))


def _of_a_library(record: logging.LogRecord) -> dict[str, str]:
    quotes_a_header = record.name == "opentelemetry.util.re"  # which is likely a secret
    event = "an OTEL_*_HEADERS entry is malformed" if quotes_a_header else record.getMessage()
    return {"event": event, "level": record.levelname.lower(), "logger": record.name}


def log_to(stream: TextIO, level: str, *, as_json: bool) -> None:
    """For a process of our own."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(as_json=as_json, colors=stream.isatty()))
    exporters = logging.getLogger("opentelemetry")
    for logger in (_logger, exporters):
        logger.handlers, logger.propagate = [handler], False
    _logger.setLevel(level.upper())
    exporters.setLevel(max(_logger.level, logging.WARNING))
    logging.raiseExceptions = False  # on a full disk, lines are lost in silence


def silence(*libraries: str) -> None:
    """For those whose logs quote messages and URLs."""
    for name in libraries:
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = False


def log_bug(event: str, error: BaseException) -> None:
    """Logs the stack but not the exception's message, which may quote a conversation."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
    log.error(event, error=type(error).__name__, at=places)
