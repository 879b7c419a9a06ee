"""The server that `treadle chat --serve` runs as its child."""

import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from treadle.cli.chat.server_log import LogLine, parse_log_line
from treadle.cli.output import CommandError, note
from treadle.connection import DEFAULT_SERVER

_LISTENING = "Treadle is listening on "
_PORT_TAKEN = "Error: Cannot listen on"
_FOLDER_TAKEN = "another server is already running"
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 5
_LINES_KEPT = 40


@contextmanager
def own_server(root: Path, *, has_token: bool) -> Iterator[str]:
    """Yields its address. It is stopped however the chat ends."""
    for number in _ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    told: set[str] = set()
    for port in ((), ("--port", "0")):
        with _child("--dir", str(root), *port, *["--has-token"] * has_token) as child:
            log = deque[str](maxlen=_LINES_KEPT)
            if address := _await_address(child, log, told):
                _announce(address, is_second_choice=bool(port))
                # A pipe that nobody reads would fill up and block the server.
                threading.Thread(target=_drain, args=(child, log), daemon=True).start()
                try:
                    yield address
                finally:
                    if (status := child.poll()) is not None:
                        note("\n".join([f"The server had exited with status {status}.", *log]))
                return
        if not any(line.startswith(_PORT_TAKEN) for line in log):
            break
    if any(_FOLDER_TAKEN in line for line in log):
        raise CommandError(
            f"A server is already running on the data of {root.resolve()}. Talk to it with "
            f"`treadle chat` (add --server if it is not at {DEFAULT_SERVER}), or stop it first."
        )
    note("\n".join(line.removeprefix("Error: ") for line in log), fg="red")
    raise CommandError("The server did not start.")


@contextmanager
def _child(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    with ExitStack() as stack:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle.cli.chat.child", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # out of the reach of the terminal's Ctrl-C
        )
        stack.callback(_stop, child)
        # If we are killed outright, this shell's input ends, and it stops the server for us.
        guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill {child.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(guard)
        stack.callback(guard.kill)
        yield child


def _stop(child: subprocess.Popen[str]) -> None:
    handlers = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, *_ENDINGS)}
    # The first SIGTERM lets running turns finish, and the second cuts them short.
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL):
        child.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _await_address(child: subprocess.Popen[str], log: deque[str], told: set[str]) -> str | None:
    """None if the server exits first."""
    for text in child.stdout or ():
        _, is_listening, address = text.partition(_LISTENING)
        if is_listening:
            return address.strip()
        line = parse_log_line(text)
        if (news := _news(line)) is None:
            if line.level != "info":
                log.append(line.text)
        elif news not in told:
            told.add(news)
            note(news, **({"fg": "yellow"} if line.level == "warning" else {"dim": True}))
    return None


def _news(line: LogLine) -> str | None:
    """Errors are left out: the chat tells of rejected files, and any other ends the start-up."""
    if line.event == "default model":
        return f"Default model: {line.details.removeprefix('model=')}"
    return f"Server: {line.text}" if line.level == "warning" else None


def _announce(address: str, *, is_second_choice: bool) -> None:
    why = "The usual port is taken. " if is_second_choice else ""
    how = "" if address == DEFAULT_SERVER else f" Other commands reach it with --server {address}."
    if address.startswith("unix:"):
        why = "The project has TLS or tokens, so no port is opened, and no token is checked. "
    note(f"{why}{_LISTENING}{address}.{how}")


def _drain(child: subprocess.Popen[str], log: deque[str]) -> None:
    for text in child.stdout or ():
        log.append(text.rstrip())
