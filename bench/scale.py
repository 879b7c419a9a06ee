"""List, history and search in a store of 100,000 sessions, against one of 10,000."""

import asyncio
import os
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from itertools import islice
from statistics import median

from msgspec.structs import replace

from bench.harness import contenders, dialogue, machine, script
from bench.harness.calls import weave
from bench.harness.table import Table, verdict
from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1.sessions_pb2 import SearchSessionsRequest
from treadle.core.entries import Entry, Reply, Started
from treadle.core.records import DEFAULT_OWNER, SessionKey, SessionRecord
from treadle.spec.settings import load_settings
from treadle.store.choosing import open_database
from treadle.store.sessions import SessionStore
from treadle.testing import ScriptedModel, Server

SIZES, QUICK_SIZES = (10_000, 100_000), (500, 5_000)
SECONDS, QUICK_SECONDS = 30, 3
TARGET_RATIO = 2

_PAGE, _QUESTION_WORDS, _ANSWER_WORDS = 50, 12, 24
_OTHER_USER, _FEW = "ada", 200
_TOPICS, _APPENDS_AT_ONCE = 100, 1_000


async def _list(server: Server, number: int, agent: str = "") -> bool:
    request = session_pb2.ListSessionsRequest(limit=_PAGE, agent_id=agent)
    return len((await server.client.loom.ListSessions(request)).sessions) == _PAGE


async def _list_turns(server: Server, number: int) -> bool:
    return len(await server.client.list_turns(limit=_PAGE)) == _PAGE


async def _list_agents(server: Server, number: int) -> bool:
    return "assistant" in await server.agents()


async def _history(server: Server, number: int) -> bool:
    request = session_pb2.GetConversationHistoryRequest(session_id=_session(number))
    history = await server.client.loom.GetConversationHistory(request)
    return _order(number) in history.messages[0].content


async def _finds(
    server: Server, query: str, wanted: str, session: str = "", user: str = ""
) -> bool:
    request = SearchSessionsRequest(query=query, session_id=session)
    metadata = [("x-user-id", user)] if user else []
    hits = (await server.client.sessions.SearchSessions(request, metadata=metadata)).hits
    return bool(hits) and wanted in hits[0].passage.lower()


# Each asks about the session of that number, and says whether the reply was right.
_CALLS: dict[str, Callable[[Server, int], Awaitable[bool]]] = {
    f"List {_PAGE} sessions": _list,
    f"List {_PAGE} sessions of an agent": lambda server, n: _list(server, n, "assistant"),
    f"List {_PAGE} turns": _list_turns,
    "List the agents": _list_agents,
    "History of a session": _history,
    "Search all, for a word of one session": lambda server, n: _finds(server, _order(n), _order(n)),
    f"Search all, for a word of one in {_TOPICS}": lambda server, n: _finds(
        server, _topic(n), _topic(n)
    ),
    f"The same, by a user with {_FEW} of the sessions": lambda server, n: _finds(
        server, _topic(n), _topic(n), user=_OTHER_USER
    ),
    "Search all, for both words": lambda server, n: _finds(
        server, f"{_topic(n)} {_order(n)}", _order(n)
    ),
    "Search one session, for both": lambda server, n: _finds(
        server, f"{_topic(n)} {_order(n)}", _order(n), _session(n)
    ),
}


async def run(quick: bool = False) -> Table:
    machine.unpin(os.getpid())
    sizes, began = QUICK_SIZES if quick else SIZES, time.perf_counter()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(machine.scratch_folder())
        model = await stack.enter_async_context(ScriptedModel())
        model.otherwise = "Noted."
        small = Server(folder, model)
        large = Server(folder, model, env=small.env)
        small.write(
            "agents/assistant.yaml", contenders.agent_file("assistant", script.SYSTEM_PROMPT)
        )
        async with small:
            await weave(small.client, "The pattern for all.", session="first")
            await small.stop()
        await _fill(small, range(_FEW), _OTHER_USER)
        await _fill(small, range(sizes[0]))
        shutil.copytree(small.data, large.data)
        await _fill(large, range(*sizes))
        servers = [await stack.enter_async_context(server) for server in (small, large)]
        for server in servers:
            await machine.until_quiet(server.process.pid)  # it has indexed what it found
            machine.pin_server(server.process.pid)
        machine.pin_load(os.getpid())
        ready = time.perf_counter() - began
        times = await _time(
            dict(zip(sizes, servers, strict=True)), QUICK_SECONDS if quick else SECONDS
        )
        megabytes = (large.data / "treadle.db").stat().st_size / 1e6
    rows = []
    for name in _CALLS:
        few, many = (1000 * median(times[name, size]) for size in sizes)
        ratio = many / few
        rows.append(
            (name, f"{few:.2f}", f"{many:.2f}", f"{ratio:.2f}", verdict(ratio <= TARGET_RATIO))
        )
    return Table(
        "A large store",
        ("Call", *(f"ms at {size:,}" for size in sizes), "Ratio", f"Within {TARGET_RATIO}"),
        rows,
        [
            f"Medians of {len(times[name, sizes[0]])} calls over gRPC, to two servers in turn. "
            "Each round follows a turn, whose write empties the page cache.",
            f"One user owns all but {_FEW} sessions. Each has one turn of {_QUESTION_WORDS} and "
            f"{_ANSWER_WORDS} words. The larger file has {megabytes:.0f} MB; filling and "
            f"indexing both took {ready:.0f} s.",
        ],
    )


async def _time(servers: dict[int, Server], seconds: float) -> dict[tuple[str, int], list[float]]:
    times, chance, end = defaultdict(list), random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for size, server in servers.items():
            await weave(server.client, "One more.", session=f"late-{chance.getrandbits(64)}")
            await _finds(server, "nowhere0", "")  # so that no timed search indexes that turn
            for name, call in _CALLS.items():
                number, began = chance.randrange(size), time.perf_counter()
                if not await call(server, number):
                    raise RuntimeError(f"{name}: a wrong reply about {_session(number)}")
                times[name, size].append(time.perf_counter() - began)
    return times


async def _fill(server: Server, numbers: range, owner: str = DEFAULT_OWNER) -> None:
    """With copies of the turn that the server took, in other words."""
    database = open_database(load_settings(server.root, server.data, environ=server.env))
    try:
        store, chance = SessionStore(database), random.Random(numbers.start)
        first = await store.get(SessionKey(DEFAULT_OWNER, "first"))
        pattern = [entry async for entry in store.entries(first)]

        async def add(number: int) -> None:
            now = time.time()
            blank = SessionRecord(0, owner, _session(number), first.agent_id, now, now)
            entries = [replace(each, at=now) for each in _reworded(pattern, number, chance)]
            await store.append(blank, entries, first.restore_from, is_live=True)

        waiting = iter(numbers)
        while batch := list(islice(waiting, _APPENDS_AT_ONCE)):
            await asyncio.gather(*map(add, batch))
    finally:
        await database.aclose()


def _reworded(pattern: list[Entry], number: int, chance: random.Random) -> Iterator[Entry]:
    for entry in pattern:
        body = entry.body
        if isinstance(body, Started):
            text = (
                f"{_order(number)} {_topic(number)} {dialogue.prose(chance, _QUESTION_WORDS - 2)}"
            )
            body = replace(body, question=replace(body.question, text=text))
        elif isinstance(body, Reply):
            body = replace(body, text=dialogue.prose(chance, _ANSWER_WORDS))
        yield replace(entry, body=body)


def _session(number: int) -> str:
    """In no order, as real ids are."""
    return f"{number * 2_654_435_761 % 2**32:08x}-{number}"


def _order(number: int) -> str:
    return f"order{number:06}"


def _topic(number: int) -> str:
    return f"topic{number % _TOPICS:03}"
