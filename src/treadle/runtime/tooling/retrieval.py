"""`recall` and `query_tool_result`: the model's way back to what is out of view."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from treadle.context import paging
from treadle.context.render import stamp
from treadle.context.retrieval_tools import RETRIEVAL_SCHEMAS
from treadle.core.entries import Entry, Started
from treadle.core.model import ToolSchema
from treadle.core.records import SessionRecord
from treadle.core.speech import speaker, time_of, whole_text
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Action, Contract, Tool, ToolError
from treadle.store.corpus import Find
from treadle.store.sessions import SessionStore
from treadle.store.tables import Tables

A = TypeVar("A")
_RANGE = re.compile(r"\s*(?:msg:? ?)?(\d{1,10})(?:\s*(?:-|–|\.\.|to)\s*(?:msg:? ?)?(\d{1,10}))?\s*")
_HITS = 8


class _Recall(msgspec.Struct, forbid_unknown_fields=True):
    query: str = ""
    range: str | int = ""


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    message_id: int | str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    limit: Annotated[int, msgspec.Meta(ge=0)] = 0
    search: str = ""
    sql: str = ""


class _BoundTool(Struct, frozen=True):
    schema: ToolSchema
    method: Callable[[dict[str, Any]], Awaitable[str]]
    contract = Contract(read_only=True)
    aliases = ()

    def prepare(self, arguments: dict[str, Any]) -> Action:
        return Action(arguments, lambda _: self.method(arguments))


class Retrieval(Struct, frozen=True):
    """Every answer fits in `size`, and so is never a stub itself."""

    store: SessionStore
    tables: Tables
    session: SessionRecord
    question: int  # the live one, which would match its own words best
    size: paging.PageSize
    find: Find

    def tools(self) -> dict[str, Tool]:
        return {
            schema.name: _BoundTool(schema, getattr(self, schema.name))
            for schema in RETRIEVAL_SCHEMAS
        }

    async def recall(self, arguments: dict[str, Any]) -> str:
        asked = _checked(arguments, _Recall)
        if asked.query.strip():
            return await self._find(asked.query, *(_range(asked.range) if asked.range else ()))
        if asked.range:
            return await self._read_range(*_range(asked.range))
        raise ToolError("invalid_arguments: give a query or a range.")

    async def query_tool_result(self, arguments: dict[str, Any]) -> str:
        asked, size = _checked(arguments, _Query), self.size
        seq, limit = _range(asked.message_id)[0], asked.limit or 100
        if (found := await self._message(seq)) is None:
            raise ToolError(f"not_found: there is no msg:{seq}. Search with recall.")
        text = whole_text(found)
        if asked.sql.strip():
            lines, more = await self.tables.query(text, asked.sql, size.bytes)
            return await in_daemon_thread(lambda: paging.table(lines, more, size))
        if wanted := asked.search.strip()[:500]:
            return await in_daemon_thread(
                lambda: paging.search(seq, text, wanted, asked.offset, limit, size)
            )
        return await in_daemon_thread(lambda: paging.page(seq, text, asked.offset, limit, size))

    async def _message(self, seq: int) -> Entry | None:
        found = [entry async for entry in self.store.entries(self.session, seq, seq, messages=True)]
        return found[0] if found else None

    async def _find(self, query: str, first: int = 1, last: int | None = None) -> str:
        live = await self._message(self.question)
        is_stub = live is not None and isinstance(live.body, Started) and bool(live.body.stub)

        def is_wanted(seq: int) -> bool:
            return first <= seq <= (last or seq) and (is_stub or seq != self.question)

        session = self.session
        hits = await self.store.index.search(
            session.owner, session.number, query, _HITS, self.find, is_wanted
        )
        if not hits:
            return "[Nothing matches. Try other words, or a range.]"
        lines = [f"msg:{hit.seq} {hit.speaker}: {hit.passage}" for hit in hits]
        return await in_daemon_thread(lambda: paging.ranked(lines, self.size))

    async def _read_range(self, first: int, last: int) -> str:
        messages: dict[int, str] = {}
        size = 0
        async for entry in self.store.entries(self.session, first, last, messages=True):
            messages[entry.seq] = _labelled(entry, self.size.bytes)
            if size > self.size.bytes:
                break
            size += len(messages[entry.seq])
        if not messages:
            raise ToolError(
                f"not_found: no message there. The last is near msg:{self.session.last_seq}."
            )
        return await in_daemon_thread(lambda: paging.transcript(messages, last, self.size))


def _checked(arguments: dict[str, Any], kind: type[A]) -> A:
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ToolError(f"invalid_arguments: {str(error)[:200]}.") from None


def _range(written: str | int) -> tuple[int, int]:
    if not (found := _RANGE.fullmatch(str(written))):
        raise ToolError("invalid_arguments: name messages by number, as in msg:4 or msg:4-9.")
    first, last = sorted((int(found[1]), int(found[2] or found[1])))
    return first, last


def _labelled(entry: Entry, limit: int) -> str:
    who = speaker(entry)
    when = f" {stamp(time_of(entry))}" if who == "user" else ""
    return f"msg:{entry.seq} {who}{when}: {whole_text(entry)[:limit]}\n"
