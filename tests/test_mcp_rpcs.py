"""Loom's MCP RPCs, `treadle mcp`, and what they do to the server's file."""

import json
import sys

import pytest
from cli_support import Treadle
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp_support import MOCK, agent_using, alive, mock, pids_in, results, server_file
from support import refused

from treadle._proto.loom.v1 import mcp_pb2 as pb
from treadle.core.errors import TreadleError
from treadle.spec import yaml_patch
from treadle.spec.settings import load_settings
from treadle.testing import call, eventually
from treadle.tools.mcp.changes import literal_spec
from treadle.tools.mcp.server_file import save_server

FILE = f"""\
# Our settings.
MCP:
  allow_rpc_changes: true   # behind a proxy
  servers:
    # The shop.
    Shop:
      command: {sys.executable}  # pinned
      args: [-IS, {MOCK}, "--key=${{SECRET}}"]
      env:
        TOKEN: ${{SECRET}}  # from the vault
      timeout_seconds: 20

# Quiet, please.
logging: {{level: info}}
"""


async def test_looking_needs_no_permission_and_shows_no_secret(serve, tmp_path):
    pids = tmp_path / "pids"
    servers = {
        "shop": mock("--odd", "--key=sesame", "-psesame", env={"A": "sesame", "PIDS": str(pids)}),
        "off": {"url": "http://u:sesame@127.0.0.1/sesame", "enabled": False},
        "typo": {"command": "./shop --key sesame", "headers": {"X": "sesame"}},
    }
    server = await serve({"treadle.yaml": server_file(servers), **agent_using("shop", "typo")})
    loom, treadle = server.client.loom, Treadle(server.env | {"TREADLE_SERVER": server.address})

    health = await loom.HealthCheckMCPServers(pb.HealthCheckMCPServersRequest())
    assert {name: each.status for name, each in health.servers.items()} == {
        "shop": "healthy",
        "off": "disabled",
        "typo": "unhealthy",
    }
    listed = await loom.ListMCPServers(pb.ListMCPServersRequest())
    off, shop, typo = listed.servers
    assert [each.status for each in listed.servers] == ["disabled", "running", "stopped"]
    assert (off.transport, shop.tool_count, shop.env["A"]) == ("http", 10, "***")
    assert shop.args == ["***", "***", "--odd", "--key=***", "***"]
    assert '"stringy" is left out' in shop.error and 'arguments in "args"' in typo.error
    assert "sesame" not in f"{listed}{health}{await server.agents()}{server.log}"
    assert '"headers" has no effect on the MCP server "typo"' in server.log

    tools = await loom.ListMCPServerTools(pb.ListMCPServerToolsRequest(server_name="SHOP"))
    echo = next(each for each in tools.tools if each.name == "echo")
    assert echo.capabilities == ["read_only"] and "user_name" in echo.input_schema_json
    with refused("NOT_FOUND", 'Did you mean "shop"?'):
        await loom.GetMCPServer(pb.GetMCPServerRequest(server_name="shopp"))
    with refused("UNAVAILABLE", "its command was not found"):
        await loom.ListMCPServerTools(pb.ListMCPServerToolsRequest(server_name="typo"))
    with refused("FAILED_PRECONDITION", "disabled"):
        await loom.RestartMCPServer(pb.RestartMCPServerRequest(server_name="off"))

    started = mock(env={"PIDS": str(pids)})
    for rpc, request in (
        (loom.AddMCPServer, pb.AddMCPServerRequest(name="new", enabled=True, **started)),
        (loom.UpdateMCPServer, pb.UpdateMCPServerRequest(server_name="shop", **started)),
        (loom.TestMCPServerConnection, pb.TestMCPServerConnectionRequest(**started)),
        (loom.DeleteMCPServer, pb.DeleteMCPServerRequest(server_name="off")),
    ):
        with refused("FAILED_PRECONDITION", "mcp.allow_rpc_changes"):
            await rpc(request)
    assert (server.root / "treadle.yaml").read_text() == server_file(servers)

    assert "running" in (await treadle("mcp", "restart", "shop")).out
    first, second = pids_in(pids)
    await eventually(lambda: alive(first, second) == [second])
    assert "No answer from typo" in (await treadle("mcp", "test", status=1)).err


@pytest.mark.slow
async def test_changes_are_saved_literally_and_keep_the_file(serve, model, tmp_path):
    files = {"treadle.yaml": FILE, **agent_using("shop", "new")}
    server = await serve(files, env={"SECRET": "sesame"})
    file, pids = server.root / "treadle.yaml", tmp_path / "pids"
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})
    file.chmod(0o640)

    trial = pb.TestMCPServerConnectionRequest(**mock(env={"PIDS": str(pids)}))
    tried = await server.client.loom.TestMCPServerConnection(trial)
    assert (tried.success, tried.tool_count, tried.capabilities) == (True, 7, ["tools"])
    assert not alive(*pids_in(pids))
    trial = pb.TestMCPServerConnectionRequest(command="./missing")
    assert "not found" in (await server.client.loom.TestMCPServerConnection(trial)).error

    command = ("--", sys.executable, "-IS", MOCK, "${SECRET}", "no: #\n$${x}")
    added = await treadle("mcp", "add", "New", "--env", "A=${SECRET}", "--exclude", "die", *command)
    assert "connected" in added.out
    for code, phrase, fields in (
        ("ALREADY_EXISTS", "already", {"name": "shop", "command": "x"}),
        ("INVALID_ARGUMENT", "name must be", {"name": "a b", "command": "x"}),
        ("INVALID_ARGUMENT", 'needs a "command"', {"name": "a"}),
        ("INVALID_ARGUMENT", "transport should be", {"name": "a", "transport": "smoke"}),
    ):
        with refused(code, phrase):
            await server.client.loom.AddMCPServer(pb.AddMCPServerRequest(enabled=True, **fields))

    shown = await server.client.loom.GetMCPServer(pb.GetMCPServerRequest(server_name="shop"))
    update = pb.UpdateMCPServerRequest(
        server_name="shop", enabled=True, transport="stdio", command=shown.command, args=shown.args
    )
    update.env.update({**shown.env, "MODE": "fast"})
    assert (await server.client.loom.UpdateMCPServer(update)).connected
    update.args.insert(0, "***")
    with refused("INVALID_ARGUMENT", "Send the real args"):
        await server.client.loom.UpdateMCPServer(update)

    await server.client.loom.AddMCPServer(pb.AddMCPServerRequest(name="idle", command="./x"))
    await server.restart()
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})
    idle = await server.client.loom.GetMCPServer(pb.GetMCPServerRequest(server_name="idle"))
    assert idle.status == "disabled"
    await server.client.loom.DeleteMCPServer(pb.DeleteMCPServerRequest(server_name="idle"))
    told = await results(server, model, call("new_about"), call("shop_about"))
    new, shop = map(json.loads, told)
    assert (new["argv"], new["env"]["A"]) == (list(command[-2:]), "${SECRET}")
    assert (shop["argv"], shop["env"]["TOKEN"]) == (["--key=sesame"], "sesame")
    assert "new_die" not in model.requests[-1].tools

    with refused("FAILED_PRECONDITION", "in use", "support"):
        await server.client.loom.DeleteMCPServer(pb.DeleteMCPServerRequest(server_name="new"))
    await treadle("mcp", "delete", "new", "--force")
    await eventually(lambda: not alive(new["pid"]))
    assert file.read_text() == FILE.replace("vault\n", "vault\n        MODE: fast\n")
    assert file.stat().st_mode & 0o777 == 0o640


def add(root, keys):
    change = keys, literal_spec(keys)
    save_server(load_settings(root, environ={}), "new", lambda *_: change)


@pytest.mark.parametrize(
    "before",
    [
        None,
        "# only a comment",
        "mcp:\n",
        "mcp:\n  servers: {}  # none yet\n",
        "\ufeffmcp:\r\n    servers:\r\n        a:\r\n            command: |\r\n                x\r\n\r\n# end\r\n",
        "mcp:\n  servers:\n    a: &a\n      command: x\n      args:\n      - y\nlogging:\n  level: warn",
        "mcp: {servers: {a: {command: x, timeout_seconds: 3}}}\n",
    ],
)
def test_a_server_is_added_to_any_usual_layout(tmp_path, before):
    file = tmp_path / "treadle.yaml"
    if before:
        file.write_bytes(before.encode())
    add(tmp_path, {"command": "null", "args": ["1.10", "~", ""]})

    spec = load_settings(tmp_path, environ={}).spec.mcp.servers["new"]
    assert (spec.command, spec.args) == ("null", ("1.10", "~", ""))
    for comment in ("# only a comment", "# none yet", "# end\r\n"):
        assert (comment in (before or "")) == (comment in file.read_bytes().decode())
    assert before or file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "before",
    [b"{mcp: {}}\n", "mcp: {}\n".encode("utf-16"), b"other: &x\n  servers: {}\nmcp: *x\n"],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(tmp_path, before):
    (tmp_path / "treadle.yaml").write_bytes(before)
    with pytest.raises(TreadleError, match="was not changed"):
        add(tmp_path, {"command": "x"})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@settings(max_examples=25)
@given(st.dictionaries(st.text(max_size=8), st.text(max_size=12), min_size=1, max_size=3))
def test_any_text_survives_an_edit(env):
    wanted = yaml_patch.load(FILE)
    wanted["MCP"]["servers"]["Shop"]["env"] = env
    after = yaml_patch.patched(FILE, wanted)
    assert yaml_patch.load(after) == wanted and after.endswith(FILE[FILE.index("      timeout") :])
