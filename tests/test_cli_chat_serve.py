"""`treadle chat --serve`, which `make run` calls."""

import fcntl
import re
import signal
import socket
from asyncio.subprocess import DEVNULL

import pytest
from cli_support import Treadle
from support import agent_file, journal, one_agent

from treadle.cli.chat.command import SAMPLE_QUESTION
from treadle.testing import Server, eventually

RUN = ("chat", "--serve", "--session", "first-chat")


@pytest.fixture
def project(tmp_path, model):
    """Is never started: it lends the chat its folder and environment."""
    env = {"TREADLE_PORT": "0", "TREADLE_DB_KEY": "", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    server = Server(tmp_path / "project", model, env=env)
    server.write("agents/default.yaml", agent_file("default"))
    model.otherwise = "Hello."
    return server


@pytest.fixture
def treadle(project):
    return Treadle(project.env, cwd=project.root)


def is_stopped(project):
    with (project.root / ".treadle/treadle.lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.slow
async def test_a_first_run_explains_itself_and_a_second_goes_on(treadle, project, model, tmp_path):
    async with treadle.started(*RUN, stdin=DEVNULL) as process:
        out, err = await process.communicate()
    assert (process.returncode, out) == (0, b"Hello.\n") and is_stopped(project)
    for phrase in (
        str(tmp_path / "config/treadle/db.key"),
        "Default model: openai",
        "edit agents/",
    ):
        assert phrase in err.decode()

    second = await treadle(*RUN, stdin=b"one\n\ntwo\n")

    assert second.out == "Hello.\nHello.\n"
    assert "Resuming session first-chat" in second.err and "db.key" not in second.err
    assert model.requests[-1].texts == [SAMPLE_QUESTION, "Hello.", "one", "Hello.", "two"]


@pytest.mark.slow
async def test_a_silent_pipe_gets_the_sample_question_with_time_to_download(treadle, project):
    project.write("treadle.yaml", "logging: {format: json}")

    async with treadle.started(*RUN) as process:
        assert await process.stdout.read() == b"Hello.\n"
        assert await process.wait() == 0
        assert b"Default model: openai" in await process.stderr.read()

    project.args = ["--data", str(project.root / ".treadle")]
    async with project:
        assert (await journal(project, "first-chat"))[0]["question"]["timeout_seconds"] >= 1800


async def test_an_edit_changes_the_next_answer_and_ctrl_c_spares_the_server(
    treadle, project, model
):
    model.otherwise = lambda request: f"My prompt: {request.system.splitlines()[-1]}"

    async with treadle.on_terminal(*RUN) as terminal:
        await terminal.prompt()
        address = re.search(r"--server (\S+)\.", terminal.text)[1]

        async def lists(phrase):
            return phrase in (await treadle("agents", "--server", address)).out

        project.write("agents/default.yaml", agent_file("default", "Be kind."))
        project.write("agents/other.yaml", "spec: [")
        await eventually(lambda: lists("rejected"))
        terminal.press("\x03")
        await terminal.enter("Hi")
        await terminal.expect("agents/other.yaml:")
        await terminal.expect("My prompt: Be kind.")
        await terminal.enter("/exit")
        assert await terminal.process.wait() == 0

    assert is_stopped(project) and "[info" not in terminal.text


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
async def test_the_server_ends_with_the_chat(treadle, project, ending):
    async with treadle.on_terminal(*RUN) as terminal:
        await terminal.prompt()
        assert not is_stopped(project)
        terminal.process.send_signal(ending)
        await terminal.process.wait()

    assert is_stopped(project) or ending == signal.SIGKILL
    await eventually(lambda: is_stopped(project))


@pytest.mark.slow
async def test_a_taken_port_gives_way_to_a_free_one(treadle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        treadle.env["TREADLE_PORT"] = str(taken.getsockname()[1])
        result = await treadle(*RUN, "-m", "Hi")

    assert result.out == "Hello.\n" and "port is taken" in result.err and "--server" in result.err
    assert result.err.count("Default model") == 1


@pytest.mark.slow
async def test_a_server_that_already_runs_is_pointed_out(treadle, serve):
    server = await serve(one_agent())
    treadle.env["TREADLE_DATA"] = str(server.data)

    assert "already running" in (await treadle(*RUN, status=1)).err


async def test_a_server_that_cannot_start_says_why(treadle, project):
    project.write("treadle.yaml", "server: {prot: 1}")

    assert "treadle.yaml:1:" in (await treadle(*RUN, status=1)).err


@pytest.mark.slow
async def test_the_chat_goes_on_when_its_agent_was_renamed(treadle, project):
    await treadle(*RUN, "-m", "one")
    project.write("agents/default.yaml", agent_file("ada"))

    assert "first-chat with ada" in (await treadle(*RUN, "-m", "two")).err
