"""The log. Callers never put a conversation's content, or a secret, in it."""

import json
import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from typing import TextIO

Facts = Callable[[], Mapping[str, object]]
_BARE = re.compile(r"[^\s=\"']*")
_COLOURS = {"info": 32, "warning": 33, "error": 31}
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


class _Log:
    """A line is an event, in fixed words, and facts about it."""

    @property
    def is_debugging(self) -> bool:
        return _logger.isEnabledFor(logging.DEBUG)

    def _write(self, level: int, event: str, /, **facts: object) -> None:
        if _logger.isEnabledFor(level):
            for surrounding in _surrounding.get():
                facts = {**surrounding(), **facts}
            # Readable under the handlers of a program that embeds Treadle, and whole for ours.
            text = " ".join([event, *(f"{key}={value}" for key, value in facts.items())])
            _logger.log(level, text, extra={"fields": {**facts, "event": event}})

    debug = partialmethod(_write, logging.DEBUG)
    info = partialmethod(_write, logging.INFO)
    warning = partialmethod(_write, logging.WARNING)
    error = partialmethod(_write, logging.ERROR)


log = _Log()


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool, colors: bool) -> None:
        super().__init__()
        self._as_json, self._colors = as_json, colors

    def format(self, record: logging.LogRecord) -> str:
        fields, level = (
            vars(record).get("fields") or _of_a_library(record),
            record.levelname.lower(),
        )
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        if self._as_json:
            return json.dumps({**fields, "level": level, "timestamp": at}, default=repr)
        if self._colors:
            level = f"\x1b[{_COLOURS.get(level, 0)}m{level}\x1b[0m"
        facts = (f"{key}={_shown(fields[key])}" for key in sorted(fields.keys() - {"event"}))
        return " ".join([f"{at} [{level}] {fields['event']:30}", *facts]).rstrip()


def _shown(value: object) -> str:
    is_bare = isinstance(value, str) and value.isprintable() and _BARE.fullmatch(value)
    return str(value) if is_bare else repr(value)


def _of_a_library(record: logging.LogRecord) -> dict[str, str]:
    quotes_a_header = record.name == "opentelemetry.util.re"  # which is likely a secret
    event = "an OTEL_*_HEADERS entry is malformed" if quotes_a_header else record.getMessage()
    return {"event": event, "logger": record.name}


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
