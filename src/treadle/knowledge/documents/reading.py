"""From a file's bytes to its passages."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import msgspec

from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import ToolError
from treadle.knowledge.documents.chunking import Cutter
from treadle.knowledge.documents.markdown import front_matter, sections
from treadle.spec.decoding import decode
from treadle.spec.limits import MIB, Limits
from treadle.spec.problems import Place, SpecError, rejected
from treadle.store.documents.catalogue import Metadata
from treadle.store.documents.holder import Chunk
from treadle.tools.documents.csv_file import is_binary, is_mostly_utf8
from treadle.tools.documents.job import Job
from treadle.tools.documents.options import Options
from treadle.tools.documents.process import Parsers

MAX_BYTES = {"markdown": 8 * MIB, "text": 16 * MIB, "csv": 16 * MIB, "pdf": 100 * MIB}
_TYPES = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), "markdown"),
    **dict.fromkeys((".txt", ".text", ".rst"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".pdf": "pdf",
}
_MAX_PASSAGES = 100_000
_ALL = 2**31
_PDF_FACTS = ("title", "author", "subject", "keywords")
# The readers also speak to a model that calls parse_document, of what it can ask for.
_FOR_CALLERS = re.compile(r"options\.|Omit format|Ask for|looks like a total")


@dataclass(frozen=True)
class Content:
    chunks: list[Chunk]
    metadata: Metadata = field(default_factory=dict)
    note: str = ""


def type_of(path: str) -> str:
    """Empty if it is no document."""
    return _TYPES.get(posixpath.splitext(path)[1].lower(), "")


async def content_of(kind: str, data: bytes, cutter: Cutter, parsers: Parsers) -> Content:
    """Raises SpecError, whose place has no file."""
    if not data:
        return Content([], note="it is empty.")
    if kind in ("markdown", "text"):
        return await in_daemon_thread(lambda: _prose(kind, data, cutter))

    async def read() -> bytes:
        return data

    job = Job("", kind, [], **Options(max_rows=_ALL, max_pages=_ALL).for_job())
    try:
        parsed = await parsers.parse(job, read)
    except ToolError as error:
        raise _broken(_for_operator(str(error).removeprefix("parse_failed: "))) from None
    shape = _pdf if kind == "pdf" else _table
    return await in_daemon_thread(lambda: shape(msgspec.json.decode(parsed), cutter))


def _prose(kind: str, data: bytes, cutter: Cutter) -> Content:
    limits, note = Limits(file_bytes=3 * len(data) + 1), ""
    try:
        text = decode("", data, limits)
    except SpecError:
        if b"\0" in data or is_mostly_utf8(data.decode(errors="replace")):
            raise
        text = decode("", data.decode("cp1252", "replace").encode(), limits)
        note = "it is not UTF-8, so Windows-1252 was assumed. If that is wrong, save it as UTF-8."
    if is_binary(text := text.rstrip("\0")):
        raise _broken("it is binary, and not text. Save it as UTF-8, or exclude it.")
    if kind != "markdown":
        return Content(_bounded(cutter.text(text)), note=note)
    metadata, body, doubt = front_matter(text, limits)
    chunks = chain.from_iterable(cutter.section(*each) for each in sections(body))
    return Content(_bounded(chunks), metadata, f"{note} {doubt}".strip())


def _pdf(parsed: dict[str, Any], cutter: Cutter) -> Content:
    pages = (cutter.page(each["page"], each["text"]) for each in parsed["pages"])
    if not (chunks := _bounded(chain.from_iterable(pages))):
        raise _broken("it has no text, and may be a scan. Run it through OCR first.")
    facts = parsed.get("metadata", {})
    metadata: Metadata = {key: (facts[key][:200],) for key in _PDF_FACTS if key in facts}
    return Content(chunks, metadata, _notes(parsed))


def _table(parsed: dict[str, Any], cutter: Cutter) -> Content:
    columns, rows = parsed["columns"], parsed["rows"]
    titles = [*parsed.get("above_header", ()), *([] if rows else ["; ".join(columns)])]
    head = (Chunk(each.text, "header") for each in cutter.text("\n".join(titles)))
    return Content(_bounded(chain(head, cutter.table(columns, rows))), note=_notes(parsed))


def _bounded(chunks: Iterable[Chunk]) -> list[Chunk]:
    if len(kept := list(islice(chunks, _MAX_PASSAGES + 1))) > _MAX_PASSAGES:
        raise _broken(
            f"it has over {_MAX_PASSAGES:,} passages. Split it, or raise passage_characters."
        )
    return kept


def _notes(parsed: dict[str, Any]) -> str:
    return _for_operator(" ".join(parsed.get("notes", ()))).replace("are shown", "are indexed")


def _for_operator(said: str) -> str:
    sentences = re.split(r"(?<=\.) (?=[A-Z])", said)
    return " ".join(each for each in sentences if not _FOR_CALLERS.search(each))


def _broken(why: str) -> SpecError:
    return rejected(Place("", 0), why)
