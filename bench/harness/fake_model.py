"""A Chat Completions server that follows the script, but only given a session's whole history.

It is a process of its own, so that its CPU time can be told from the load generator's.
By hand: python -m bench.harness.fake_model PORT
"""

import argparse
import asyncio
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from bench.harness import history, machine, script
from bench.harness.processes import BACKLOG, listening_child, loopback_socket

DELTAS_PER_REPLY = 20

_DELTA_LENGTH = script.MESSAGE_LENGTH // DELTAS_PER_REPLY
_EVENTS = {"content-type": "text/event-stream"}


@dataclass(frozen=True)
class FakeModel:
    pid: int
    url: str

    @classmethod
    async def at(cls, port: int) -> "FakeModel":
        url = f"http://127.0.0.1:{port}/v1"
        async with aiohttp.request("GET", f"{url}/pid", raise_for_status=True) as response:
            return cls(await response.json(), url)

    async def counts(self) -> Counter[str]:
        """So far: "answers", of which some were "streamed", and "refusals"."""
        async with aiohttp.request("GET", f"{self.url}/counts") as response:
            return Counter(await response.json())

    async def release(self) -> None:
        """Streams that are dripping say the rest at once."""
        async with aiohttp.request("POST", f"{self.url}/release", raise_for_status=True):
            pass


@asynccontextmanager
async def fake_model() -> AsyncIterator[FakeModel]:
    async with listening_child(sys.executable, "-m", __name__, "0", pin=machine.pin_load) as child:
        yield FakeModel(child.pid, f"{child.url}/v1")


def _completion(kind: str, choices: list[dict[str, Any]], **more: Any) -> bytes:
    head = {"id": "chatcmpl-1", "object": kind, "created": 1_800_000_000, "model": script.MODEL}
    return msgspec.json.encode({**head, "choices": choices, **more})


def _event(delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return b"data: %s\n\n" % _completion("chat.completion.chunk", [choice])


_OPENING = _event({"role": "assistant", "content": ""})
_TEXT_EVENT = _event({"content": "%s"})  # the script's text needs no escaping


@dataclass(frozen=True)
class _Reply:
    text: str
    calls: list[dict[str, Any]]
    request_bytes: int

    def whole(self) -> bytes:
        content = {"content": None, "tool_calls": self.calls} if self.calls else {}
        message = {"role": "assistant", "content": self.text, **content}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return _completion("chat.completion", [choice], usage=self._usage())

    def events(self) -> list[bytes]:
        text, usage = self.text.encode(), self._usage()
        return [
            _OPENING,
            *(
                _TEXT_EVENT % text[n : n + _DELTA_LENGTH]
                for n in range(0, len(text), _DELTA_LENGTH)
            ),
            *(_event({"tool_calls": [{"index": n, **each}]}) for n, each in enumerate(self.calls)),
            _event({}, self._finish_reason()),
            b"data: %s\n\n" % _completion("chat.completion.chunk", [], usage=usage),
            b"data: [DONE]\n\n",
        ]

    def _finish_reason(self) -> str:
        return "tool_calls" if self.calls else "stop"

    def _usage(self) -> dict[str, int]:
        read, written = self.request_bytes // 4, script.MESSAGE_LENGTH // 4
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class _Model:
    def __init__(self) -> None:
        self._counts, self._released = Counter[str](), asyncio.Event()
        self._decode = msgspec.json.Decoder(history.Request).decode

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        match http.path:
            case "/v1/chat/completions":
                return await self._complete(http)
            case "/v1/pid":
                return web.json_response(os.getpid())
            case "/v1/counts":
                return web.json_response(self._counts)
            case "/v1/release":
                self._released.set()
                self._released = asyncio.Event()
                return web.Response()
        return web.Response(status=404)

    async def _complete(self, http: web.BaseRequest) -> web.StreamResponse:
        body = await http.read()
        request = self._decode(body)
        session, turn = request.place() or ("", 0)
        if not session:  # a server's own question, such as whether the model is there
            reply = _Reply("OK", [], len(body))
        elif not request.is_whole(session, turn):
            self._counts["refusals"] += 1
            problem = f"Turn {turn} of session {session} lacks history, its prompt or its tools."
            return web.json_response({"error": {"message": problem}}, status=400)
        elif request.wants_calls(session):
            calls = msgspec.to_builtins(history.calls(session, turn))
            reply = _Reply("", [{"type": "function", **each} for each in calls], len(body))
        else:
            self._counts["answers"] += 1
            self._counts["streamed"] += request.stream
            reply = _Reply(script.answer(session, turn), [], len(body))
        if script.plot_of(session) == "slow":
            await asyncio.sleep(script.SLOW_SECONDS)
        if not request.stream:
            return web.Response(body=reply.whole(), content_type="application/json")
        if script.plot_of(session) == "drip":
            return await self._drip(http, reply.events())
        return web.Response(body=b"".join(reply.events()), headers=_EVENTS)

    async def _drip(self, http: web.BaseRequest, events: list[bytes]) -> web.StreamResponse:
        response, released = web.StreamResponse(headers=_EVENTS), self._released
        with suppress(ConnectionResetError):  # the server gave up, which its caller will report
            await response.prepare(http)
            await response.write(events.pop(0))
            while events and not released.is_set():
                await response.write(events.pop(0))
                with suppress(TimeoutError):
                    async with asyncio.timeout(script.DRIP_SECONDS):
                        await released.wait()
            await response.write_eof(b"".join(events))
        return response


async def _serve(port: int) -> None:
    runner = web.ServerRunner(web.Server(_Model().handle, access_log=None))
    await runner.setup()
    await web.SockSite(runner, loopback_socket(port), backlog=BACKLOG).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.harness.fake_model", description=__doc__)
    parser.add_argument("port", type=int, help="on 127.0.0.1; 0 takes a free one and prints it")
    with suppress(KeyboardInterrupt):
        uvloop.run(_serve(parser.parse_args().port))
