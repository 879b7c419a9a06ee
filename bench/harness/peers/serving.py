"""The server that all peers share: two FastAPI routes on uvicorn, uvloop and httptools.

It has no access log, middleware or authentication. Like Treadle, it merges a stream's deltas that
come close together, and ends a reply only once the turn is stored.
"""

import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import uvicorn
import uvloop
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, StreamingResponse
from openai import AsyncOpenAI, DefaultAioHttpClient
from pydantic import BaseModel

from bench.harness.processes import loopback_socket

SESSIONS_KEPT = 512  # by a peer that has an object for each: more than are ever in use at once

_MERGE_SECONDS = 0.05


class Question(BaseModel):
    agent: str  # a key of script.AGENTS
    session: str
    text: str


class Peer(Protocol):
    async def answer(self, question: Question) -> str: ...

    def deltas(self, question: Question) -> AsyncIterator[str]: ...


def openai_client() -> AsyncOpenAI:
    """On aiohttp, which OpenAI recommends for many calls at once."""
    return AsyncOpenAI(http_client=DefaultAioHttpClient())


def serve(make_peer: Callable[[str], Peer]) -> None:
    """`make_peer` gets the path of its database, which is the process's argument."""

    async def main() -> None:
        app = _app(make_peer(sys.argv[1]))
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=900)
        await uvicorn.Server(config).serve([loopback_socket()])

    uvloop.run(main())


def _app(peer: Peer) -> FastAPI:
    app = FastAPI()

    @app.post("/unary")
    async def unary(question: Question) -> PlainTextResponse:
        return PlainTextResponse(await peer.answer(question))

    @app.post("/streamed")
    async def streamed(question: Question) -> StreamingResponse:
        return StreamingResponse(_merged(peer.deltas(question)), media_type="text/plain")

    return app


async def _merged(deltas: AsyncIterator[str]) -> AsyncIterator[str]:
    waiting, due = "", 0.0
    async for delta in deltas:
        waiting += delta
        if waiting and time.monotonic() >= due:
            yield waiting
            waiting, due = "", time.monotonic() + _MERGE_SECONDS
    yield waiting
