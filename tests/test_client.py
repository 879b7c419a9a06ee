"""The Python client, through a relay that can break its connection, and embedding."""

import asyncio
import logging
import pickle
import signal
import subprocess
import sys
from contextlib import aclosing, suppress

import pytest
from cli_support import Treadle
from support import agent_file, journal, one_agent, with_tools

import treadle
from treadle import events
from treadle.testing import Failure, Reply, call, eventually

PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
SHOP = """
import treadle

@treadle.tool(requires_approval=True)
def refund(order: int) -> str:
    return f"Refunded {order}."
"""


class Relay:
    """Keeps one address across a server's restarts, as a load balancer would."""

    def __init__(self, server):
        self.server, self.swallows, self._writers = server, False, []
        self.refuses = False

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *raised):
        self._listener.close()
        self.cut()

    def cut(self):
        self.swallows = False
        while self._writers:
            self._writers.pop().transport.abort()

    async def _accept(self, reader, writer):
        if self.refuses:
            writer.transport.abort()
            return
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self.server.address.split(":"))
            self._writers += [writer, far_writer]
            await asyncio.gather(
                self._pass(reader, far_writer), self._pass(far_reader, writer, True)
            )
        writer.close()

    async def _pass(self, reader, writer, is_reply=False):
        with suppress(OSError):
            while data := await reader.read(65536):
                if not (is_reply and self.swallows):
                    writer.write(data)
        writer.close()


async def until(watched, kind):
    seen = [await anext(watched)]
    while not isinstance(seen[-1], kind):
        seen.append(await anext(watched))
    return seen


def texts(seen):
    """Of the finished replies, as a user would put them together."""
    replies, draft = [], ""
    for event in seen:
        match event:
            case events.TextDelta(text):
                draft += text
            case events.TextReset():
                draft = ""
            case events.Replied():
                replies, draft = [*replies, draft], ""
    return replies


@pytest.mark.slow
async def test_it_goes_on_through_cuts_and_restarts_without_gaps_or_repeats(serve, model):
    server = await serve(with_tools(SHOP, "refund"))
    rest = asyncio.Event()
    model.will(
        Reply("I will ask first.", [call("refund", {"order": 7})], hold=rest),
        Reply("Lost words.", hold=asyncio.Event()),
        "It is refunded.",
    )

    async with Relay(server) as relay, treadle.Client(relay.address, user="ada") as client:
        await client.connect()
        relay.swallows = True  # the server takes the message, and its answer is lost
        starting = asyncio.create_task(client.start("Refund 7"))
        await eventually(lambda: model.requests)
        relay.cut()
        turn = await starting

        async with aclosing(client.watch(turn.id)) as watched:
            seen = await until(watched, events.TextDelta)
            relay.cut()
            rest.set()
            seen += await until(watched, events.Asked)
            await server.restart()
            await client.decide(seen[-1].approval.id, "approved")
            seen += await until(watched, events.TextDelta)
            await server.restart(signal.SIGKILL)
            seen += await until(watched, events.Ended)

        assert texts(seen) == ["I will ask first.", "It is refunded."]
        steps = [
            type(each).__name__
            for each in seen
            if not isinstance(each, events.Note | events.TextDelta)
        ]
        assert (
            steps == "Replied Asked Decided ToolStarted ToolEnded TextReset Replied Ended".split()
        )
        assert sum(getattr(each, "kind", "") == "reconnecting" for each in seen) >= 3
        ended = seen[-1].turn
        assert (ended.user, ended.text, ended.tool_calls) == ("ada", "It is refunded.", 1)
        assert [each.id for each in await client.list_turns()] == [turn.id]
        assert await server.client.list_turns() == []

        await server.stop()
        client.reconnect_seconds = 0.2
        with pytest.raises(treadle.CallError, match="Lost the connection"):
            await client.get_turn(turn.id)

    async with treadle.Client(server.address) as client:
        with pytest.raises(treadle.CallError, match="No server answers"):
            await client.ask("Hi")


async def test_failures_cancelling_and_paging(serve, model):
    server = await serve(one_agent())
    client = server.client

    model.will(Failure(401, "no yarn"))
    with pytest.raises(treadle.CallError, match="no yarn") as failed:
        await client.ask("Hi", session="s")
    error = pickle.loads(pickle.dumps(failed.value))
    assert (error.code, error.cause, error.turn_id) == ("FAILED_PRECONDITION", "model_auth", "s/1")
    assert not error.retryable and "key" in error.advice
    with pytest.raises(treadle.CallError) as refused:
        await client.ask("Hi", agent="nobody")
    assert (refused.value.code, refused.value.turn_id) == ("NOT_FOUND", "")
    with pytest.raises(TypeError, match="'session_id'"):
        await client.ask("Hi", session_id="s")
    with pytest.raises(ValueError, match="on_busy"):
        await client.ask("Hi", on_busy="wait")
    for name, wrong in {"key": 0, "images": PNG, "context": {"a": 1}, "max_rounds": 1.5}.items():
        with pytest.raises(TypeError, match=f"{name} must be"):
            await client.ask("Hi", **{name: wrong})
    with pytest.raises(ValueError, match="approved, denied"):
        await client.decide("apr_1", "approve")

    rest = asyncio.Event()
    model.otherwise = Reply("Slowly does it.", hold=rest)
    asking = [
        asyncio.create_task(client.ask("Hi", session="mine")),
        asyncio.create_task(client.ask("Hi", session="keyed", key="k")),
    ]
    await eventually(lambda: len(model.requests) == 3)
    for task in asking:
        task.cancel()
    await asyncio.wait(asking)
    rest.set()
    assert (await journal(server, "mine"))[-1]["outcome"] == "cancelled"
    assert (await client.ask("Hi", session="keyed", key="k")).text == "Slowly does it."
    assert len(model.requests) == 3

    await client.ask(
        "What is this?", session=None, key=None, images=[PNG], context={"plan": "gold"}
    )
    assert "image_url" in str(model.requests[-1].messages) and "gold" in model.requests[-1].texts[0]
    assert len(await client.list_turns(limit=0)) == 4 and len(await client.list_turns(limit=3)) == 3


async def test_a_turn_that_the_client_loses_can_be_joined_or_is_cancelled(
    serve, model, monkeypatch
):
    monkeypatch.setattr("treadle.client.calls._CANCEL_SECONDS", 0.05)
    server = await serve(one_agent())
    model.otherwise = Reply("Never ends.", hold=asyncio.Event())

    async with Relay(server) as relay, treadle.Client(relay.address) as client:
        relay.refuses = True
        with pytest.raises(treadle.CallError, match="No server answers"):
            await client.connect()
        relay.refuses = False
        asking = asyncio.create_task(client.ask("Hi", session="away"))
        await eventually(lambda: model.requests)
        relay.refuses = True
        relay.cut()
        asking.cancel()
        with pytest.raises(asyncio.CancelledError) as stop:
            await asking
        assert "may go on" in stop.value.__notes__[0]
        relay.refuses = False
        assert (await server.client.wait("away/1")).state == "cancelled"

        with pytest.raises(treadle.CallError, match="of another call"):
            async with client.taking("Hi") as turn:
                raise treadle.CallError("UNAVAILABLE", "An error of another call.", "model_passing")
        assert (await server.client.wait(turn.id)).state == "cancelled"

        client.reconnect_seconds, relay.swallows = 0, True
        asking = asyncio.create_task(client.ask("Lost", session="lost"))
        await eventually(lambda: model.requests[-1].texts == ["Lost"])
        relay.cut()
        with pytest.raises(treadle.CallError, match="Lost the connection") as lost:
            await asking
        assert (
            await server.client.start("Lost", session="lost", key=lost.value.key)
        ).id == "lost/1"

    async with treadle.Client(server.address, user="ada") as client:
        asking = asyncio.create_task(client.ask("Closed"))
        await eventually(lambda: model.requests[-1].texts == ["Closed"])
    for late in (asking, client.list_turns(), client.wait("lost/1")):
        with pytest.raises(treadle.CallError, match="client is closed"):
            await late


@pytest.mark.slow
async def test_cancelling_at_any_moment_of_the_start_leaves_no_turn(serve, model):
    server = await serve(one_agent())
    model.otherwise = Reply("Never ends.", hold=asyncio.Event())

    for user in ("", "ada"):
        async with treadle.Client(server.address, user=user) as client:
            await client.connect()
            for steps in (*range(8), *range(8), 20, 50, 100, 200, 400):
                asking = asyncio.create_task(client.ask("Hi"))
                for _ in range(steps):
                    await asyncio.sleep(0)
                asking.cancel()
                await asyncio.wait([asking])

    assert not await server.client.list_turns(only_open=True, all_users=True)


@pytest.mark.slow
async def test_a_turn_that_is_cancelled_as_the_server_stops_does_not_come_back(serve, model):
    server = await serve(one_agent() | {"treadle.yaml": "server: {drain_seconds: 0}"})
    model.otherwise = Reply("Never ends.", hold=asyncio.Event())

    async with Relay(server) as relay, treadle.Client(relay.address) as client:
        turns = [await client.start("Hi") for _ in range(40)]
        restarting = asyncio.create_task(server.restart())
        states = {(await client.cancel(turn.id)).state for turn in turns}
        await restarting

    assert states == {"cancelled"}
    assert not await server.client.list_turns(only_open=True)


@pytest.mark.slow
async def test_the_chat_does_not_call_a_turn_cancelled_that_may_go_on(serve, model):
    server = await serve(one_agent())
    model.otherwise = Reply("Never ends.", hold=asyncio.Event())
    command = Treadle(server.env).on_terminal

    async with (
        Relay(server) as relay,
        command("chat", "--server", relay.address, "--session", "s", "--as", "ada") as terminal,
    ):
        await terminal.enter("Hi")
        await terminal.expect("Never")
        relay.refuses = True
        relay.cut()
        await terminal.expect("Lost the connection")
        terminal.press("\x03")
        await terminal.expect(f"`treadle turns cancel --server {relay.address} --as ada s/1`")
        await terminal.prompt()

    assert "Cancelled." not in terminal.text


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_type_checker_finds_a_users_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(
        "import treadle\n"
        "async def main(client: treadle.Client, session: str | None) -> str:\n"
        "    treadle.Clinet()\n"
        "    await client.decide('apr_1', 'expired')\n"
        "    return (await client.ask('Hi', session=session)).text\n"
    )

    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "program.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    errors = [line.split(":")[1] for line in checked.stdout.splitlines() if ": error:" in line]
    assert errors == ["3", "4"], checked.stdout


async def test_a_folder_runs_inside_a_program(tmp_path, model, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TREADLE_DB_KEY", "ab" * 32)
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path / "store"))
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "a.yaml").write_text(agent_file(llm={"provider": "openai"}))
    (tmp_path / "agents" / "b.yaml").write_text("kind: [")
    (tmp_path / "treadle.yaml").write_text("server: {drain_seconds: 0}")
    model.will("One.", Reply("Never ends.", hold=asyncio.Event()), "Two.")
    tasks, on_interrupt = asyncio.all_tasks(), signal.getsignal(signal.SIGINT)

    async with treadle.embed(tmp_path) as client:
        assert (await client.ask("one", agent="support", session="s")).text == "One."
        assert signal.getsignal(signal.SIGINT) is on_interrupt
        with pytest.raises(treadle.StartupError, match="locked"):
            await treadle.embed(tmp_path).__aenter__()
        left = await client.start("two", session="s")
        await eventually(lambda: len(model.requests) == 2)
    async with treadle.embed(tmp_path) as client:
        assert (await client.wait(left.id)).text == "Two."

    assert model.requests[-1].texts == ["one", "One.", "two"]
    assert (tmp_path / "store" / "treadle.db").exists()
    await eventually(lambda: all("aiohttp" in repr(t) for t in asyncio.all_tasks() - tasks))
    assert any(
        "b.yaml" in each.message and each.levelno >= logging.WARNING for each in caplog.records
    )
    assert capsys.readouterr().out == ""
    with pytest.raises(treadle.StartupError, match="not a folder"):
        await treadle.embed(tmp_path / "nowhere").__aenter__()


def test_the_public_names():
    assert all(getattr(treadle, name) for name in treadle.__all__)
    assert set(dir(treadle)) == {
        *"Approval CallError Client StartupError Tls ToolContext ToolError Turn TurnOptions".split(),
        *"__version__ embed events plugins tool".split(),
    }
