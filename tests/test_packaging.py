"""Treadle as a user installs it: no extras, a fresh virtualenv, and nothing of the checkout."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import ROOT

from treadle.testing import call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Runs first in the server's process, as sitecustomize. It records each address that Python code
# names, and stops the attempt unless that is loopback. uvloop connects and resolves in C, where
# no audit event is raised, so the server is put on asyncio's own loop.
NETWORK_GUARD = """
import asyncio, json, os, sys
import uvloop

uvloop.run = asyncio.run

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        place = arguments[1]
    elif event.startswith(("socket.getaddrinfo", "socket.gethostby", "socket.getnameinfo")):
        place = arguments[:2] if event == "socket.getaddrinfo" else arguments[0]
    else:
        return
    if place is None:  # sending on a socket whose connect was seen
        return
    host, port = place[:2] if isinstance(place, tuple) else (place, None)
    with open(os.environ["NETWORK_RECORD"], "a") as record:
        print(json.dumps([str(host), port]), file=record)
    if host != "127.0.0.1":
        raise PermissionError(f"{event} beyond loopback: {host}")

sys.addaudithook(guard)
"""


def run(*command, cwd, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(venv, *arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(venv / "bin" / "python", "-m", "pip", "--quiet", *arguments, cwd=venv, env=env)


def built_wheel(venv):
    pip(venv, "wheel", "--no-deps", "--wheel-dir", venv / "dist", ROOT)
    [wheel] = (venv / "dist").glob("treadle-*.whl")
    return wheel


def git_url(venv):
    """Installs the last commit, so it also finds a file that was never added."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs git, and a clone of the project")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module", params=[built_wheel, git_url])
def treadle(request, tmp_path_factory):
    """The installed command."""
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", venv, cwd=venv)
    pip(venv, "install", request.param(venv))
    yield venv / "bin" / "treadle"
    shutil.rmtree(venv)


@pytest.fixture
def bare_env(tmp_path):
    """A new user's environment, with no key and no caches, under the network guard."""
    for folder in ("home", "guard", "project"):
        (tmp_path / folder).mkdir()
    (tmp_path / "guard" / "sitecustomize.py").write_text(NETWORK_GUARD)
    (tmp_path / "network.jsonl").touch()
    return {
        "PATH": os.defpath,
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "home"),  # where tiktoken would find a download of earlier days
        "PYTHONPATH": str(tmp_path / "guard"),
        "NETWORK_RECORD": str(tmp_path / "network.jsonl"),
    }


def addresses_tried(env):
    lines = Path(env["NETWORK_RECORD"]).read_text().splitlines()
    return {tuple(json.loads(line)) for line in lines}


@pytest.fixture
async def start(treadle, tmp_path):
    """Runs `treadle serve` in tmp_path/project, and returns the process and its address."""
    processes, log = [], tmp_path / "server.log"

    async def start(env):
        with log.open("w") as errors:
            process = await asyncio.create_subprocess_exec(
                *(treadle, "serve", "--port", "0"),
                cwd=tmp_path / "project",
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        processes.append(process)
        line = (await asyncio.wait_for(process.stdout.readline(), 60)).decode()
        assert line.startswith("Treadle is listening on "), log.read_text()
        return process, line.split()[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_a_new_project_uses_a_tool_outlives_a_kill_and_talks_only_to_the_model(
    treadle, start, bare_env, model, tmp_path
):
    project, env = tmp_path / "project", bare_env | {"OPENAI_BASE_URL": model.url}
    model.will(call("find_order", {"number": 1001}), "It arrives on Friday.", "A table loom.")

    def chat(address, text):
        words = "chat", "shop", "--server", address, "--session", "ada", "-m", text
        return asyncio.to_thread(run, treadle, *words, cwd=project, env=env)

    run(treadle, "init", cwd=project, env=env)
    process, address = await start(env)
    tried_to_start = addresses_tried(env)
    first = await chat(address, "Where is order 1001?")
    process.kill()
    await process.wait()
    process, address = await start(env)
    second = await chat(address, "What is in it?")
    process.terminate()

    assert (first, second) == ("It arrives on Friday.\n", "A table loom.\n")
    question, _, result, *rest = model.requests[-1].texts
    assert [question, *rest] == ["Where is order 1001?", first.strip(), "What is in it?"]
    assert json.loads(result)["status"] == "shipped"
    assert await process.wait() == 0
    assert tried_to_start == set()
    # That the model's address is here also shows that the guard sees the server's connections.
    assert addresses_tried(env) == {("127.0.0.1", urlsplit(model.url).port)}


async def test_a_starter_project_starts_with_no_model_and_no_network(
    treadle, start, bare_env, tmp_path
):
    run(treadle, "init", cwd=tmp_path / "project", env=bare_env)
    assert list((tmp_path / "project" / "agents").glob("*.yaml"))

    process, _ = await start(bare_env)
    process.terminate()

    assert await process.wait() == 0
    assert addresses_tried(bare_env) == set()
