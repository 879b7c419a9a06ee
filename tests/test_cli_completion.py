"""Completion, as the shells themselves run it."""

import asyncio
import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest
from cli_support import PROJECT, Terminal
from sharing_support import module_fixture, serving, shares_server

pytestmark = [shares_server, pytest.mark.slow]
WORKFLOWS = {
    "workflows/sum.yaml": """
apiVersion: loom/v1
kind: Workflow
metadata: {name: sum-up}
spec: {type: pipeline, initial_prompt: Hi, stages: [{agent_id: shop}]}
""",
    "workflows/desk.yaml": """
apiVersion: loom/v1
kind: Workflow
metadata: {name: desk}
spec: {entrypoint: lead, agents: [{name: lead, agent: default}, {name: clerk, agent: shop}]}
""",
}
SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(_TREADLE_COMPLETE=bash_source treadle)"'),
    "zsh": (
        ["-f", "-i"],
        'bindkey -e; autoload -U compinit; compinit -uD; eval "$(_TREADLE_COMPLETE=zsh_source treadle)"',
    ),
    "fish": (["--no-config", "-c"], "_TREADLE_COMPLETE=fish_source treadle | source"),
}
TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


@module_fixture
async def server(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("completion"), PROJECT | WORKFLOWS) as (server, _):
        yield server


def environment(server, **more):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    home = {"HOME": str(server.root.parent), "INPUTRC": os.devnull, "TERM": "xterm"}
    return server.env | home | {"PATH": path} | more


async def output(*command, env):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, env=env, stdout=pipe, stderr=pipe)
    out, err = await process.communicate()
    assert (process.returncode, err) == (0, b"")
    return out.decode()


def require(shell):
    if not shutil.which(shell):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {shell}")


@pytest.mark.parametrize("shell", ["bash", "zsh"])
async def test_tab_completes_commands_flags_and_the_servers_names(server, shell):
    require(shell)
    flags, setup = SHELLS[shell]
    ours, its = os.openpty()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", TAKE_TERMINAL, shell, *flags, stdin=its, env=environment(server)
    )
    terminal, loop, at = Terminal(ours, process), asyncio.get_running_loop(), server.address
    loop.add_reader(ours, terminal.receive)
    try:
        terminal.press(f"{setup}; echo ready$((1 + 1))\r")
        await terminal.expect("ready2")
        for typed, whole in {
            "ag\trol\t--js\t": "agents rollback --json",
            f"chat --server {at} sh\t": f"chat --server {at} shop",
            f"--server={at} agents show desk:c\t": f"--server={at} agents show desk:clerk",
            f"workflows run --server {at} s\t": f"workflows run --server {at} sum-up",
        }.items():
            # In place of running the line, print it. Ctrl-A goes to its start.
            terminal.press(f"treadle {typed}\x01printf '<%s>' \r")
            await terminal.expect("".join(f"<{word}>" for word in ["treadle", *whole.split()]))
    finally:
        loop.remove_reader(ours)
        process.kill()
        await process.wait()
        os.close(ours)
        os.close(its)


async def test_fish_offers_the_servers_names(server):
    require("fish")
    flags, setup = SHELLS["fish"]
    asked = f"{setup}; complete -C {shlex.quote('treadle usage --agent s')}"

    out = await output(
        "fish", *flags, asked, env=environment(server, TREADLE_SERVER=server.address)
    )

    assert out.split() == ["shop", "sum-up"]


@pytest.mark.parametrize("is_silent", [False, True])
async def test_no_server_means_no_names_and_no_message(server, is_silent):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        if is_silent:
            nobody.listen()
        env = environment(
            server,
            TREADLE_SERVER=f"127.0.0.1:{nobody.getsockname()[1]}",
            _TREADLE_COMPLETE="bash_complete",
            COMP_WORDS="treadle chat ",
            COMP_CWORD="2",
        )

        assert (await output("treadle", env=env)).strip() == ""
