"""Talking to the HTTP port, politely and not."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import httpx

from treadle.testing import ScriptedModel, Server


@asynccontextmanager
async def http_server(folder, files):
    """`server.http` is a client of its HTTP port."""
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder, http=True)
        server.model, model.otherwise = model, "Done."
        for path, content in files.items():
            server.write(path, content)
        async with server, client_of(server) as server.http:
            yield server
            assert_quiet(server)


def client_of(server):
    # No connection is kept, as these servers drop an idle one at once.
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(
        base_url=server.url, trust_env=False, verify=False, timeout=30, limits=limits
    )


def assert_quiet(server):
    assert "Traceback" not in server.log and "[error]" not in server.log, server.log


@asynccontextmanager
async def connection(server, sent=b""):
    url = urlsplit(server.url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(sent)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def until_closed(reader):
    heard = b""
    with suppress(ConnectionError):
        while piece := await reader.read(2**16):
            heard += piece
    return heard


async def raw(server, sent):
    """All that the server says before it hangs up."""
    async with connection(server, sent) as (reader, _):
        return await until_closed(reader)


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "host: localhost", *headers, "", ""]).encode()


def events_in(text):
    blocks = [block for block in text.split("\n\n") if block and not block.startswith(":")]
    events = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [event | {"data": json.loads(event["data"])} for event in events]
