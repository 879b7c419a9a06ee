"""treadle serve --workers."""

import asyncio
import os
import re
import secrets
import signal
import socket
import ssl
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import httpx
import pytest
from cli_support import client_of
from postgres_support import PASSWORD
from replica_support import database
from support import agent_file, history, refused, weave, with_tools

from treadle._proto.loom.v1 import loom_pb2_grpc
from treadle._proto.loom.v1.weave_pb2 import WeaveRequest
from treadle.api.ports import listen, reserve
from treadle.testing import Reply, Server, ServerExited, call, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
FILES = with_tools(
    "import os, treadle\n@treadle.tool\ndef pid():\n    print('from a tool', flush=True)\n"
    "    return os.getpid()\n",
    "pid",
)


@pytest.fixture(scope="module")
def url():
    with database() as found:
        yield found


def with_workers(folder, model, url, *args, files=FILES, **env):
    env["TREADLE_STORAGE_POSTGRES_SCHEMA"] = f"test_{secrets.token_hex(8)}"
    args = "--workers", "2", "--database", url, *args
    server = Server(folder / "project", model, scratch=folder, args=args, env=env, http=True)
    server.env = {name: value for name, value in server.env.items() if value != url}
    for path, content in files.items():
        server.write(path, content)
    return server


def started(server):
    return [int(pid) for pid in re.findall(r"started a worker +pid=(\d+)", server.log)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@asynccontextmanager
async def connection(server):
    """Of its own, as gRPC would share one among clients of the same address."""
    options = [("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(server.address, options) as channel:
        yield loom_pb2_grpc.LoomServiceStub(channel)


async def reach_all(server, model, pids):
    """Returns how many turns that took, all in one session."""
    model.otherwise = lambda sent: call("pid") if sent.texts[-1] == "Who?" else sent.texts[-1]
    answers = []

    async def have_all():
        async with connection(server) as loom:
            request = WeaveRequest(query="Who?", session_id="s", agent_id="support")
            answers.append(int((await loom.Weave(request)).text))
        return set(answers) >= set(pids)

    await eventually(have_all, 60)
    return len(answers)


async def test_workers_share_the_ports_the_store_and_the_metrics(tmp_path, model, url):
    reader = {"builtin": ["file_read", "http_request"], "folders": [{"path": "."}]}
    nosy = agent_file("nosy", tools=reader, config={"allowed_domains": ["127.0.0.1"]})
    server = with_workers(tmp_path, model, url, files=FILES | {"agents/nosy.yaml": nosy})
    server.data = server.root / "data"
    async with server, httpx.AsyncClient(trust_env=False) as http:
        turns = await reach_all(server, model, pids := started(server))
        assert len(pids) == 2 and len(await history(server, "s")) == 4 * turns
        assert "Replicas: 2 live" in (await client_of(server)("status")).out

        async def counted():
            text = (await http.get(f"{server.url}/metrics")).text
            found = re.findall(
                r'^treadle_turns_total\{.*treadle_worker="(\d)".* (\S+)$', text, re.M
            )
            assert text.count("# TYPE treadle_open_turns") == 1
            return len(found) == 2 and sum(float(count) for _, count in found) == turns

        await eventually(counted)
        for pid in pids:
            for part in ("cmdline", "environ"):
                assert PASSWORD.encode() not in Path(f"/proc/{pid}/{part}").read_bytes()
        files = ("worker-1/treadle.lock", "worker-2/treadle.lock", "store-is-elsewhere")
        calls = [call("file_read", {"path": f"data/{name}"}) for name in files]
        calls.append(call("http_request", {"url": f"{server.url}/health"}))
        model.will(Reply(calls=calls), "Done.")
        await weave(server, "Look", agent_id="nosy")
        *reads, fetched = model.requests[-1].texts[-4:]
        assert all("private to the server" in each for each in reads)
        assert "is this server" in fetched
        assert await server.stop() == 0

    assert server.log.count("Treadle is listening on") == server.log.count("HTTP is at") == 1
    assert "from a tool" in server.log and PASSWORD not in server.log
    assert not any(map(is_running, pids)) and not list(server.data.rglob("*.db"))


async def test_a_dead_worker_is_replaced_until_it_dies_too_often(tmp_path, model, url):
    async with with_workers(tmp_path, model, url) as server:
        first, second = started(server)
        os.kill(second, signal.SIGKILL)
        await eventually(lambda: len(started(server)) == 3)
        await reach_all(server, model, [first, started(server)[2]])

        server.write("treadle.yaml", "server: {prot: 1}")
        os.kill(started(server)[2], signal.SIGKILL)
        await eventually(lambda: "cannot start again yet" in server.log, 60)
        await reach_all(server, model, [first])
        killed = set(started(server))
        server.write("treadle.yaml", "server: {}")

        def kill_newcomers():
            for pid in set(started(server)) - killed:
                killed.add(pid)
                os.kill(pid, signal.SIGKILL)
            return server.process.returncode is not None

        await eventually(kill_newcomers, 120)

    assert server.process.returncode == 1 and "Worker 2 ended 5 times" in server.log
    assert not is_running(first) and "Traceback" not in server.log


async def test_one_signal_drains_and_a_second_cuts_that_short(tmp_path, model, url):
    async with with_workers(tmp_path, model, url, TREADLE_SERVER_DRAIN_SECONDS="600") as server:
        finish = asyncio.Event()
        model.will(Reply("In time.", hold=finish), Reply("Never.", hold=asyncio.Event()))
        short = asyncio.ensure_future(weave(server, "Hi"))
        await eventually(lambda: model.requests)
        endless = asyncio.ensure_future(weave(server, "Hi"))
        await eventually(lambda: len(model.requests) == 2)

        server.process.terminate()
        await eventually(lambda: server.log.count("draining") == 2)
        finish.set()
        assert (await short).text == "In time." and not endless.done()
        server.process.send_signal(signal.SIGINT)

        with refused("UNAVAILABLE"):
            await endless
        assert await server.process.wait() == 0 and len(started(server)) == 2


async def test_one_key_and_certificate_and_no_worker_outlives_its_parent(tmp_path, model, url):
    env = {"TREADLE_DB_KEY": "", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    env |= {"TREADLE_SERVER_TLS_MODE": "self-signed"}
    env |= {"TREADLE_TLS_CA_FILE": str(certificate := tmp_path / "data/tls/cert.pem")}
    async with with_workers(tmp_path, model, url, **env) as server:
        trusting, port = (
            ssl.create_default_context(cafile=certificate),
            server.address.split(":")[1],
        )
        for _ in range(12):
            async with httpx.AsyncClient(verify=trusting, trust_env=False) as http:
                assert (await http.get(f"{server.url}/ready")).status_code == 200
        assert server.log.count("made a self-signed certificate") == 1
        assert await server.agents() and len(list(tmp_path.rglob("db.key"))) == 1

        await server.stop(signal.SIGKILL)
        await eventually(lambda: not any(map(is_running, started(server))))
        server.args += ["--port", port]
        await server.start()
        assert server.address.endswith(port)


async def test_what_cannot_start_says_why_once(tmp_path, model, url):
    async def refusal(server):
        with pytest.raises(ServerExited) as caught:
            await server.start()
        said = str(caught.value)
        assert server.process.returncode == 1 and said.count("Error: ") == 1
        assert "Traceback" not in said and not any(map(is_running, started(server)))
        return said

    def another(*args, url=url):
        return with_workers(tmp_path / secrets.token_hex(4), model, url, *args)

    (on_sqlite := another()).args = ["--workers", "2"]
    assert "needs PostgreSQL" in await refusal(on_sqlite) and not on_sqlite.data.exists()
    said = await refusal(another(url=url.replace(PASSWORD, "not-the-password")))
    assert said.count("password authentication failed") == 1 and "not-the-password" not in said
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as stranger:
        assert "in use" in await refusal(another("--port", str(stranger.getsockname()[1])))
    async with another() as first:
        port, http_port = first.address.split(":")[1], first.url.split(":")[2]
        assert "in use" in await refusal(another("--port", port))
        assert "in use" in await refusal(another("--http-port", http_port))
        assert "in use" in await refusal(another("--port", port, "--workers", "1"))
        assert "is locked" in await refusal(another("--data", str(first.data)))


def test_a_port_is_refused_to_others_also_while_no_worker_listens():
    with reserve("127.0.0.1", 0) as holder:
        port = holder.getsockname()[1]
        for take in (reserve, listen):
            with pytest.raises(OSError, match="in use"):
                take("127.0.0.1", port)
        listen("127.0.0.1", port, is_shared=True).close()
