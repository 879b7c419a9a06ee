import asyncio
import base64
import subprocess
import sys

import click
import pytest
import pytest_asyncio
from cli_support import PROJECT, SHOP, client_of, shared_server
from support import agent_file, ask, refused

from treadle.cli import main
from treadle.testing import Reply, eventually

HEAVY = {
    *"aiohttp httpx jsonschema pydantic rich sqlcipher3 tiktoken yaml".split(),
    *(f"treadle.{name}" for name in ("api", "app", "runtime", "spec", "store")),
}

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with shared_server(tmp_path_factory.mktemp("cli")) as running:
        yield running


@pytest.fixture
def treadle(server):
    return client_of(server)


async def test_the_bare_command_lists_agents(treadle, server):
    revision = (await server.agents())["shop"].metadata["revision"]

    heading, *rows = map(str.split, (await treadle("agents")).out.splitlines())

    assert heading == ["NAME", "STATUS", "MODEL", "REVISION", "SESSIONS", "MESSAGES"]
    shop = next(row for row in rows if row[:1] == ["shop"])
    assert shop[1] == "running" and shop[2].startswith("openai") and shop[3] == revision[:12]


async def test_a_flags_value_is_not_taken_for_a_command(treadle):
    assert (await treadle("sessions", "--as", "export", "--json")).json == []


async def test_json_has_every_field_and_numbers_as_numbers(treadle, server):
    await server.save("agents/warm.yaml", agent_file("warm", llm={"temperature": 0.7}))

    listed = {agent["name"]: agent for agent in (await treadle("agents", "--json")).json}
    shown = (await treadle("agents", "show", "warm", "--json")).json

    assert (listed["warm"]["total_messages"], listed["warm"]["error"]) == (0, "")
    assert isinstance(listed["warm"]["created_at"], int)
    assert shown["config"]["llm"]["temperature"] == 0.7


@pytest.mark.parametrize("position", range(3))
async def test_the_server_flag_beats_the_variable_wherever_it_stands(treadle, server, position):
    treadle.env["TREADLE_SERVER"] = "unix:/dev/null"
    words = ["agents", "list"]
    words[position:position] = ["--server", server.address]

    assert (await treadle(*words, "--json")).json


async def test_show_gives_the_prompt_tools_and_source(treadle):
    shown = (await treadle("agents", "show", "shop")).out

    assert all(each in shown for each in ("Be brief.", "tools/shop.py:lookup", "agents/shop.yaml"))


async def test_an_unknown_agent_is_one_line_with_a_suggestion(treadle):
    result = await treadle("agents", "show", b"shop\xff", status=1)

    assert result.out == "" and result.err.count("\n") == 1 and '"shop"' in result.err


async def test_rejections_and_warnings_are_printed_in_full(treadle, server):
    await server.save("agents/odd.yaml", agent_file("odd", zebra=1))
    await server.save("agents/odd.yaml", agent_file("odd", sytem_prompt="[red]x"))
    odd = (await server.agents())["odd"]

    listed = await treadle("agents", "list")
    named = await treadle("agents", "reload", "odd", status=1)
    every = await treadle("agents", "reload", status=1)
    await server.save("agents/odd.yaml", agent_file("odd"))

    assert "agents/odd.yaml:" in odd.error
    assert odd.error in listed.out and odd.metadata["warnings"] in listed.out
    assert odd.error in named.err and odd.error in every.out
    assert "shop" in (await treadle("agents", "reload")).out
    assert "odd: running" in (await treadle("agents", "reload", "odd")).out


async def test_export_prints_the_file_byte_for_byte(treadle, server):
    content = agent_file("wide", "Café ${HOME}").replace("\n", "\r\n").encode("utf-16")
    await server.save("agents/wide.yaml", content)

    assert (await treadle("agents", "export", "wide")).raw == content
    [file] = (await treadle("agents", "export", "wide", "--json")).json
    assert base64.b64decode(file["content"]) == content


async def test_export_to_a_folder_replaces_a_different_file_only_by_force(treadle, tmp_path):
    export = ("agents", "export", "shop", "--to", tmp_path / "out")
    agent, tool = tmp_path / "out/agents/shop.yaml", tmp_path / "out/tools/shop.py"
    await treadle(*export)
    await treadle(*export)
    assert (agent.read_text(), tool.read_text()) == (PROJECT["agents/shop.yaml"], SHOP)

    agent.unlink()
    tool.write_text("mine")
    assert "--force" in (await treadle(*export, status=1)).err
    assert tool.read_text() == "mine" and not agent.exists()

    await treadle(*export, "--force")
    assert tool.read_text() == SHOP


async def test_export_follows_no_link_out_of_the_folder(treadle, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/tools").symlink_to(tmp_path / "elsewhere")

    await treadle("agents", "export", "shop", "--to", tmp_path / "out", "--force", status=1)

    assert not list((tmp_path / "elsewhere").iterdir())


async def test_stop_with_a_timeout_cancels_a_turn_and_start_undoes_it(treadle, server):
    server.model.will(Reply("Never ends.", hold=asyncio.Event()))
    turn = asyncio.ensure_future(ask(server, "Hi", agent="default"))
    await eventually(lambda: not server.model.unused)

    assert "stopped" in (await treadle("agents", "stop", "default", "--timeout", "1")).out
    with refused("ABORTED"):
        await turn
    assert (await treadle("agents", "start", "default", "--json")).json["status"] == "running"


@pytest.mark.parametrize("words", [["agents", "list"], ["chat", "-m", "Hi"]])
async def test_client_commands_import_no_server_code(treadle, server, words):
    server.model.otherwise = "Hello."
    treadle.env["PYTHONVERBOSE"] = "1"

    lines = (await treadle(*words)).err.splitlines()

    imported = {line.split("'")[1] for line in lines if line.startswith("import '")}
    assert "grpc" in imported and not imported & HEAVY
    assert ("treadle.client" in imported) == (words[0] == "chat")


async def test_no_client_command_imports_a_heavy_library():
    def client_commands(group, *path):
        for name in group.list_commands(None):
            command = group.get_command(None, name)
            if isinstance(command, click.Group):
                yield from client_commands(command, *path, name)
            elif any("--server" in each.opts for each in command.params):
                yield " ".join([*path, name])

    read_agent_files = {"apply", "replay", "checks add"}
    commands = set(client_commands(main)) - read_agent_files
    program = """
import sys
from treadle.cli import main
for words in sys.argv[1:]:
    main([*words.split(), "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run(
        [sys.executable, "-c", program, *commands], capture_output=True, text=True
    )

    assert done.returncode == 0 and {"db prune", "keys list", "trace"} < commands
    assert not HEAVY & set(done.stderr.split())
