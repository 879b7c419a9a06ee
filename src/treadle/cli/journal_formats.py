"""A session's journal as JSON Lines, JSON or Markdown, one entry at a time."""

import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from treadle._proto.treadle.v1.sessions_pb2 import ExportSessionRequest
from treadle.connection import Connection

SUFFIXES = {".jsonl": "jsonl", ".json": "json", ".md": "markdown", ".ipynb": "ipynb"}
FORMATS = tuple(SUFFIXES.values())


async def exported(client: Connection, session_id: str, form: str) -> AsyncIterator[bytes]:
    """Yields nothing before the server has found the session."""
    opening, separator, closing = {
        "jsonl": (b"", b"", b""),
        "json": (b"[", b",", b"\n]\n"),
        "markdown": (f"# Session {session_id}\n".encode(), b"", b""),
    }[form]
    is_first = True
    async for line in journal_lines(client, session_id):
        yield (opening if is_first else separator) + _entry(line, form)
        is_first = False
    yield (opening if is_first else b"") + closing


async def journal_lines(client: Connection, session_id: str) -> AsyncIterator[bytes]:
    unfinished = bytearray()
    async for piece in client.sessions.ExportSession(ExportSessionRequest(session_id=session_id)):
        *ends, rest = piece.data.split(b"\n")
        for end in ends:
            yield bytes(unfinished) + end
            unfinished.clear()
        unfinished += rest


def _entry(line: bytes, form: str) -> bytes:
    if form == "markdown":
        return "".join(f"\n{block}\n" for block in _blocks(json.loads(line)) if block).encode()
    return line + b"\n" if form == "jsonl" else b"\n  " + line


def _blocks(entry: dict[str, Any]) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(entry["at"]))
    match entry["kind"]:
        case "started":
            return [f"## User, {when}", entry["question"]["text"]]
        case "reply":
            calls = (
                f"Calls `{call['name']}`:\n\n{fenced(call['arguments'], 'json')}"
                for call in entry.get("calls", ())
            )
            return [f"## Assistant, {when}", entry.get("text", ""), *calls]
        case "tool_result":
            return [f"### Result of `{entry['name']}`: {entry['outcome']}", fenced(entry["text"])]
        case "notice":
            return [f"## Server, {when}", entry["text"]]
        case "stepped":
            error = entry.get("error")
            outcome = "capped" if entry.get("is_capped") else "completed"
            title = f"### Step `{entry['step']}` by `{entry['agent']}`"
            text = error.get("error") if error else entry.get("text")
            return [
                f"{title}: {error['outcome'] if error else outcome}",
                fenced(text) if text else "",
            ]
        case "concluded":
            return [f"## Assistant, {when}", entry["text"]]
        case "briefed" | "checked":
            return [remark_on(entry)]
        case "reset":
            return ["*From here on, the model does not see the messages above.*"]
        case "ended" if entry["outcome"] != "completed":
            return [f"*Turn {entry['outcome']}.* {entry.get('error', '')}".rstrip()]
    return []


def remark_on(entry: dict[str, Any]) -> str:
    """For an entry of the kind briefed or checked. It may be empty."""
    import msgspec  # which other commands do without

    from treadle.core.entries import Briefed, Checked

    body: Briefed | Checked = msgspec.convert(entry, Briefed | Checked)
    if isinstance(body, Briefed):
        return body.note and f"*{body.note}.*"
    return str(body.checks) and f"### Checks\n\n{fenced(str(body.checks))}"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
