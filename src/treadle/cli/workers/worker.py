"""One run of a worker, as its parent sees it."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from treadle.cli.workers.child import REFUSAL, Orders
from treadle.spec.worker import WORKER_VARIABLE

_GREETING = re.compile(rb"Treadle is listening on .*\n(HTTP is at .*\n)?")
_READ_BYTES = 64 * 1024
_LAST_WORDS_SECONDS = 1


class Worker:
    def __init__(self, number: int, orders: Orders, on_change: Callable[[], None]) -> None:
        """`on_change` is called in a thread, when it is ready and when it has exited."""
        self.number, self._on_change = number, on_change
        self.greeting = b""  # its start-up lines, once it is ready
        self.status: int | None = None
        self._said = b""  # the end of what it printed until then
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle.cli.workers.child"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, WORKER_VARIABLE: str(number)},
            start_new_session=True,  # or Ctrl-C would reach it twice
        )
        self._reading = threading.Thread(target=self._read, daemon=True)
        self._reading.start()
        threading.Thread(target=self._attend, args=[orders], daemon=True).start()

    @property
    def refusal(self) -> str:
        """Why it would not start, in its own words."""
        return os.fsdecode(self._said.partition(REFUSAL)[2])

    @property
    def ending(self) -> str:
        status = self.status or 0
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def _attend(self, orders: Orders) -> None:
        assert self.process.stdin
        with self.process.stdin as lifeline:  # whose end tells it that we are gone
            with suppress(BrokenPipeError):
                lifeline.write(msgspec.json.encode(orders) + b"\n")
            status = self.process.wait()
        self._reading.join(_LAST_WORDS_SECONDS)  # a tool's child may keep the pipe open
        self.status = status
        self._on_change()

    def _read(self) -> None:
        """Passes on what tools print."""
        assert self.process.stdout
        with self.process.stdout as output:
            while printed := output.read(_READ_BYTES):
                if not self.greeting:
                    printed = self._before_ready(printed)
                with suppress(OSError):
                    sys.stdout.buffer.write(printed)
                    sys.stdout.flush()

    def _before_ready(self, printed: bytes) -> bytes:
        self._said = self._said[-_READ_BYTES:] + printed
        if not (found := _GREETING.search(self._said)):
            return b""
        said, self._said, self.greeting = self._said, b"", found[0]
        self._on_change()
        return said[: found.start()] + said[found.end() :]
