"""Printing. Text from models, users and files is data, and never controls a terminal."""

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, TextIO

import click

# One character at a time, so that a sequence split over two writes is caught too.
_VISIBLE_CONTROLS = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
    | dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}")
    | {ord("\r"): ""}
)


class CommandError(click.ClickException):
    """One line on standard error, and exit code 1."""

    def show(self, file: IO[Any] | None = None) -> None:
        note(f"Error: {' '.join(self.message.splitlines())}", fg="red")


def neutralised(text: str) -> str:
    return text.translate(_VISIBLE_CONTROLS)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def say(text: str = "", *, end: str = "\n", **style: Any) -> None:
    """A result, on standard output. `style` is click.style's, and applies on a terminal."""
    _write(sys.stdout, text, end, style)


def note(text: str = "", *, end: str = "\n", **style: Any) -> None:
    """Anything but a result, on standard error."""
    _write(sys.stderr, text, end, style or {"dim": True})


def say_bytes(data: bytes) -> None:
    """Exactly these bytes, unless a terminal would obey them."""
    if is_terminal(sys.stdout):
        say(data.decode(errors="replace"), end="")
    else:
        click.echo(data, nl=False)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row and nothing cut, so that ids can be copied and lines searched."""
    lines = [headings, *([_one_line(cell) or "-" for cell in row] for row in rows)]
    widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]
    heading, *body = (
        "  ".join(
            cell + " " * (width - width_of(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
    say(heading, bold=True)
    say("\n".join(body))


def note_rest(shown: int, total: int, things: str) -> None:
    if shown < total:
        note(f"These are {shown:,} of {total:,} {things}. --limit 0 lists all.")


def say_fields(fields: Mapping[str, object]) -> None:
    """Leaves out the empty ones."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if text := _one_line(value):
            say(f"{name}:".ljust(width), end="", bold=True)
            say(text)


def width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _one_line(value: object) -> str:
    return neutralised(" ".join(str(value).splitlines()))


def _write(stream: TextIO | None, text: str, end: str, style: Mapping[str, Any]) -> None:
    if stream is None:  # the process was started with it closed
        return
    if stream.isatty():
        text = neutralised(text)
        if text and style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = click.style(text, **style)
    stream.write((text + end).encode(stream.encoding, "replace").decode(stream.encoding))
    stream.flush()
