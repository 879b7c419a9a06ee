"""A look at both ends of a CSV file, for what DuckDB's own detection misreads in silence."""

import codecs
import errno
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import zip_longest
from pathlib import Path

from msgspec import Struct

from treadle.spec.backend import DataFileSpec
from treadle.tools.documents.sniffing import (
    first_rows,
    header_index,
    is_blank,
    likeliest_delimiter,
    looks_like_total,
)

SAVE_AS_UTF8 = "its encoding is not UTF-8, UTF-16 LE or Latin-1. Save it as CSV UTF-8"
_SAMPLE_BYTES = 64 * 1024
_DATE = re.compile(r"\d\d?([./-])\d\d?\1\d{4}\b.*|\d\d?[ -][A-Za-z]{3}[ -]\d{4}")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")


class Layout(Struct, frozen=True):
    encoding: str
    delimiter: str
    skip: int
    has_short_rows: bool
    has_blank_rows: bool
    has_mixed_line_ends: bool
    blank_lines: tuple[str, ...]  # runs of spaces, which would make the first column text
    doubts: tuple[str, ...]  # which the model must know of, since guessing would be wrong


def layout_of(path: Path, spec: DataFileSpec) -> Layout:
    """Blocks. Raises OSError."""
    head, tail, is_whole = _ends(path)
    encoding = _encoding(head, tail)
    text = head.decode(encoding, "replace").lstrip("\ufeff")
    delimiter = spec.delimiter or likeliest_delimiter(text)
    rows = first_rows(text, delimiter)[: None if is_whole else -1]
    width = max(Counter(len(row) for row in rows if any(row)).most_common(1), default=(0,))[0]
    skip = header_index(rows) if spec.skip_rows is None else spec.skip_rows
    last_lines = tail.decode(encoding, "replace").splitlines()[-5:]
    start = rows[skip + spec.header :]
    body = [*start, *first_rows("\n".join(last_lines), delimiter)]
    cells = {cell.strip() for row in body for cell in row}
    doubts = {
        "has a row that looks like a total: leave it out of sums": any(map(looks_like_total, body)),
        "has dates that are text: use strptime to compare them, or set date_format": (
            "date_format" not in spec.model_fields_set and any(map(_DATE.fullmatch, cells))
        ),
        "has numbers with commas, which are text: convert them, or set decimal_separator": (
            spec.decimal_separator == "." and any(map(_DECIMAL_COMMA.fullmatch, cells))
        ),
        "has numbers mixed with words, so they are text: use TRY_CAST, or set null_values": any(
            _is_mixed(column, spec.null_values) for column in zip_longest(*start, fillvalue="")
        ),
    }
    if not spec.delimiter and _is_spaced(text, delimiter):
        delimiter += " "
    ends = set(
        re.findall(r"\r\n|\r|\n", text.removesuffix("\r") + tail.decode(encoding, "replace")[2:])
    )
    return Layout(
        encoding,
        delimiter,
        skip,
        has_short_rows=any(0 < len(row) < width for row in body),
        has_blank_rows=any(row and not "".join(row).strip() for row in body),
        has_mixed_line_ends=len(ends) > 1,
        blank_lines=tuple({*re.findall(r"(?m)^ +(?=\r?$)", text)} - {delimiter[1:]}),
        doubts=tuple(doubt for doubt, holds in doubts.items() if holds),
    )


def _ends(path: Path) -> tuple[bytes, bytes, bool]:
    if path.suffix.lower() == ".gz":
        try:
            with gzip.open(path) as packed:
                head = packed.read(_SAMPLE_BYTES)
        except (EOFError, zlib.error):
            raise OSError("it is not valid gzip") from None
        return head, b"", len(head) < _SAMPLE_BYTES
    with path.open("rb") as file:
        head, size = file.read(_SAMPLE_BYTES), file.seek(0, io.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return head, file.read(_SAMPLE_BYTES), size <= _SAMPLE_BYTES


def _encoding(head: bytes, tail: bytes) -> str:
    """One of the three that DuckDB reads without an extension."""
    if head.startswith(codecs.BOM_UTF16_LE):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF16_BE):
        raise OSError(errno.EILSEQ, SAVE_AS_UTF8)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, len(head) < _SAMPLE_BYTES)
        tail.partition(b"\n")[2].decode()
    except UnicodeDecodeError:
        return "latin-1"
    return "utf-8"


def _is_spaced(text: str, delimiter: str) -> bool:
    """Whether a space follows every delimiter. DuckDB would keep it in the cell."""
    unquoted = re.sub(r'"[^"]*"', "x", text)
    return delimiter in unquoted and not re.search(rf"{re.escape(delimiter)}[^ ]", unquoted)


def _is_mixed(cells: Iterable[str], nulls: Collection[str]) -> bool:
    """Whether a column is mostly numbers. DuckDB makes it text, in which 9 sorts after 10."""
    filled = [cell.strip() for cell in cells if not is_blank(cell) and cell not in nulls]
    return len(filled) / 2 < sum(map(bool, map(_NUMBER.fullmatch, filled))) < len(filled)
