"""CSV as people and spreadsheets save it."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.tools.documents.job import Job, Room, Unreadable
from treadle.tools.documents.sniffing import likeliest_delimiter
from treadle.tools.documents.table import tabulate

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark is the start of this one
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARATION = re.compile(r'"?sep=([^\r\n"])"?[ \t]*(\r\n|\r|\n)', re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_NOT_A_TABLE = re.compile(r'\s*(<[?!]?[a-z][^>]*>\s*<|\[\s*[{\[]|\{\s*")', re.IGNORECASE)


def read_csv(job: Job, data: bytes, room: Room) -> dict[str, Any]:
    text, encoding = _decoded(data, job.encoding, room)
    text = text.lstrip("\ufeff").rstrip("\x1a\0")  # DOS ends a file with Ctrl-Z
    start = text[:4096]
    if is_binary(text):
        raise Unreadable("it is binary, and not CSV, PDF or XLSX.")
    if job.format == "auto" and _NOT_A_TABLE.match(start):
        raise Unreadable("it looks like JSON, HTML or XML, not CSV. Read it as text.")
    csv.field_size_limit(len(text) + 1)
    if declared := _DECLARATION.match(text):
        text = "\n" + text[declared.end() :]  # which keeps the line numbers
    delimiter = job.delimiter or (declared[1] if declared else likeliest_delimiter(text))
    table = tabulate(_rows(text, delimiter), job, room, prefers_point=delimiter == ",")
    return {"encoding": encoding, "delimiter": delimiter, **table}


def is_binary(text: str) -> bool:
    start = text[:4096]
    return len(_CONTROL.findall(start)) > max(1, len(start) // 50)


def is_mostly_utf8(replaced: str) -> bool:
    """Of a text that was decoded with errors="replace"."""
    return len(replaced) - len(replaced.encode("ascii", "ignore")) > 3 * replaced.count("\ufffd")


def _decoded(data: bytes, encoding: str, room: Room) -> tuple[str, str]:
    if encoding := encoding or _wide_encoding(data):
        try:
            return data.decode(encoding), encoding
        except LookupError:
            raise Unreadable(f'there is no encoding "{encoding}". Try utf-8 or cp1252.') from None
        except UnicodeError:
            raise Unreadable(f"it is not valid {encoding}. Set options.encoding.") from None
    with suppress(UnicodeError):
        return data.decode(), "utf-8"
    text = data.decode(errors="replace")
    damaged = text.count("\ufffd")
    if is_mostly_utf8(text):
        room.notes.append(f"Places that are not valid UTF-8, shown as \ufffd: {damaged:,}.")
        return text, "utf-8"
    room.notes.append("It is not UTF-8, so cp1252 was assumed. If wrong, set options.encoding.")
    return data.decode("cp1252", "replace"), "cp1252"


def _wide_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:400:2], data[1:400:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return encoding
    return ""


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    has_ended = False

    def lines() -> Iterator[str]:
        nonlocal has_ended
        yield from io.StringIO(text, newline="")
        has_ended = True

    reader, line = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1
    for row in reader:
        if has_ended:  # only an open quote makes the reader look past the last line
            raise Unreadable(
                f"a quote in the row at line {line} is never closed. Close it, or write a quote "
                'inside a value as "".'
            )
        line = reader.line_num + 1
        yield row
