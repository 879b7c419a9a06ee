"""docs/tutorial.md as one script. Each `text` block is lines that the block before it prints."""

import asyncio
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import ROOT
from test_docs import BLOCK

from treadle.testing import Server

NEXT = "-- next block --"


def steps():
    found = []
    for kind, _, text in BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text()):
        if kind == "bash":
            found.append((text, []))
        else:
            found[-1][1].extend(text.splitlines())
    return found


def answer(request):
    return "At 9." if "opens at 9" in request.system else "Hello."


async def follow(chosen, folder, env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ports = {"TREADLE_PORT": port, "TREADLE_HTTP_PORT": "0", "TREADLE_SERVER": f"127.0.0.1:{port}"}
    process = await asyncio.create_subprocess_exec(
        *("bash", "-ec", f"echo '{NEXT}'\n".join(script for script, _ in chosen)),
        cwd=folder,
        env=env | ports,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output = (await process.stdout.read()).decode()
        assert await process.wait() == 0, output
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the server
    for (_, lines), printed in zip(chosen, output.split(NEXT), strict=True):
        for line in lines:
            assert re.search(".*".join(map(re.escape, line.split("…"))), printed), (line, printed)


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_the_tutorial_works_word_for_word(tmp_path, model):
    _install, *rest = steps()  # test_packaging.py installs
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    model.otherwise = answer

    await follow(rest, tmp_path, Server(tmp_path, model).env | {"PATH": path})
