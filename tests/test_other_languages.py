"""The clients of docs/clients.md, made from that page's own files and commands.

The page's `bash` blocks need a copy of proto/ and a token, so they run here and not in test_docs.py.
"""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import pytest_asyncio
from access_support import team_server
from support import ROOT, one_agent
from test_docs import BLOCK

from treadle.testing import Failure, Reply, call

# The first Go build compiles gRPC and the standard library.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.asyncio(loop_scope="module")]

PATH = os.pathsep.join(
    map(str, [ROOT / ".tools" / "bin", Path(sys.executable).parent, *os.get_exec_path()])
)
NPM_SETTINGS = {
    "npm_config_audit": "false",
    "npm_config_fund": "false",
    "npm_config_ignore_scripts": "true",
    "npm_config_update_notifier": "false",
    "npm_config_yes": "false",  # npx must not fetch a program that the page did not install
}


@dataclass(frozen=True)
class Example:
    folder: Path
    command: str


def section(heading):
    return (
        (ROOT / "docs" / "clients.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )


def lay_out(text, folder):
    """Fills the folder as the page says to, and returns the commands to run in it."""
    shutil.copytree(ROOT / "proto", folder / "proto")
    blocks = BLOCK.findall(text)
    for _, title, content in blocks:
        if title:
            (folder / title).write_text(content)
    [commands] = [content for kind, _, content in blocks if kind == "bash"]
    return commands


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=PATH):
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"needs {program} on PATH, or where .ci/run installs it")


def go_settings(folder):
    """Telemetry can be switched off only in a folder of settings, so Go gets one of its own."""
    (folder / "go" / "telemetry").mkdir(parents=True)
    (folder / "go" / "telemetry" / "mode").write_text("off")
    own_file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "go" / "env"
    settings = {
        "XDG_CONFIG_HOME": str(folder),
        "GOENV": os.environ.get("GOENV", str(own_file)),
        "GOTOOLCHAIN": "local",
        "CGO_ENABLED": "0",
    }
    env = os.environ | settings | {"PATH": PATH}
    proxies = subprocess.check_output(["go", "env", "GOPROXY"], env=env, text=True).strip()
    return settings | {"GOPROXY": proxies.removesuffix(",direct")}


@asynccontextmanager
async def running(example, env):
    process = await asyncio.create_subprocess_exec(
        *("bash", "-ec", example.command),
        cwd=example.folder,
        env=os.environ | {"PATH": PATH} | env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


async def run(example, env):
    async with running(example, env) as process, asyncio.timeout(800):
        output, errors = await process.communicate()
    return process.returncode, output.decode(), errors.decode()


def calling(server, token):
    return {"TREADLE_SERVER": server.address, "TREADLE_TOKEN": token}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with team_server(tmp_path_factory.mktemp("team"), one_agent()) as started:
        yield started


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["Go", "TypeScript"])
async def client(request, tmp_path_factory):
    if request.param == "Go":
        need("buf", "go")
        settings = go_settings(tmp_path_factory.mktemp("settings"))
    else:
        need("buf", "node", "npm", "npx")
        settings = NPM_SETTINGS
    text, folder = section(request.param), tmp_path_factory.mktemp("hello")
    code, output, errors = await run(Example(folder, lay_out(text, folder)), settings)
    assert code == 0, output + errors
    return Example(folder, re.search(r"and run `(.+)`", text)[1])


async def test_it_continues_a_session_and_prints_text_as_it_comes(client, server):
    go_on = asyncio.Event()
    server.model.will("Hello, Ada.", Reply("You are Ada, naïve 🧵 and all.", hold=go_on))

    async with running(client, calling(server, server.tokens["ada"])) as process:
        early = await asyncio.wait_for(process.stdout.readuntil(b"You"), 60)
        go_on.set()
        rest, errors = await asyncio.wait_for(process.communicate(), 60)

    assert (process.returncode, errors) == (0, b"")
    assert (early + rest).decode() == "Hello, Ada.\nYou are Ada, naïve 🧵 and all.\n"
    assert server.model.requests[-1].texts == ["I am Ada.", "Hello, Ada.", "Who am I?"]


async def test_it_starts_a_line_when_the_model_starts_afresh(client, server):
    server.model.will("Hello.", Reply("Let me look.", calls=[call("look")]), "You are Ada.")

    outcome = await run(client, calling(server, server.tokens["ada"]))

    assert outcome == (0, "Hello.\nLet me look.\nYou are Ada.\n", "")


async def test_it_reports_a_turn_that_fails_in_the_stream(client, server):
    server.model.will("Hello.", Failure(401, "The model's key is wrong."))

    code, output, errors = await run(client, calling(server, server.tokens["ada"]))

    assert (code, output) == (1, "Hello.\n")
    assert "FailedPrecondition: " in errors


async def test_it_reports_that_it_needs_a_token(client, server):
    asked = len(server.model.requests)

    code, output, errors = await run(client, calling(server, ""))

    assert (code, output, len(server.model.requests)) == (1, "", asked)
    assert "Unauthenticated: This server needs a token." in errors
    assert len(errors.splitlines()) == 1


async def test_the_grpcurl_commands_hold_a_conversation(server, tmp_path):
    need("grpcurl")
    example = Example(tmp_path, lay_out(section("grpcurl"), tmp_path))
    server.model.will("Hello, Ada.", "You are Ada.")

    code, output, errors = await run(example, calling(server, server.tokens["ada"]))

    assert (code, errors) == (0, "")
    assert '"text": "Hello, Ada."' in output
    assert '"partialContent": "You are Ada."' in output
    assert server.model.requests[-1].texts == ["I am Ada.", "Hello, Ada.", "Who am I?"]
