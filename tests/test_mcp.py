"""Agents that use MCP servers over stdio."""

import asyncio
import json
import signal

import pytest
from mcp_mock import ECHO, TREE
from mcp_support import agent_using, alive, degraded, mock, offered, pids_in, results, server_file
from support import refused, weave

from treadle.testing import call, eventually


async def test_tools_their_schemas_and_their_results(serve, model):
    servers = {
        "Shop": mock("--odd", env={"TOKEN": "${SHOP_TOKEN}"}, working_dir="agents", required=True),
        "few": mock("--old", include=["e*", "about", "die"], exclude=["die"], required=True),
    }
    files = {
        "treadle.yaml": server_file(servers),
        **agent_using({"server": "SHOP", "exclude": ["freeze"]}),
        **agent_using({"server": "few", "tools": ["echo", "die", "abuot"]}, name="narrow"),
    }
    server = await serve(files, env={"SHOP_TOKEN": "token-of-the-shop", "OTHER_KEY": "hidden"})

    tools = await offered(server, model)
    dotted = next(name for name in tools if name.startswith("shop_files_read_all_"))
    plain = "about die echo empty grow reply stall tree".split()
    assert set(tools) == {dotted, *(f"shop_{name}" for name in plain)}
    assert tools["shop_empty"] == {"type": "object", "properties": {}}
    assert (tools["shop_tree"], tools["shop_echo"]) == (TREE, ECHO)
    problems = await degraded(server)
    assert '"stringy" of the MCP server "shop" is left out' in problems
    assert '"far"' in problems and "$ref to something outside" in problems
    assert list(await offered(server, model, "narrow")) == ["few_echo"]
    assert 'no tool "abuot". Did you mean "about"?' in await degraded(server, "narrow")

    echoed, wrong, deep, odd, about = await results(
        server,
        model,
        call("shop_echo", {"user_name": "private-name", "note": None}),
        call("shop_echo", {"userName": "Ada", "page_size": "ten"}),
        call("shop_tree", {"root": {"children": [{"children": [3]}]}}),
        call(dotted, {"a": 1}),
        call("shop_about"),
    )
    assert json.loads(echoed) == {"user_name": "private-name", "note": None, "page_size": 10}
    assert "page_size: 'ten' is not of type 'integer'" in wrong
    assert "'user_name' is a required property" in wrong
    assert "root.children.0.children.0: 3 is not of type 'object'" in deep
    assert odd == '{"a": 1}'
    facts = json.loads(about)
    assert facts["env"]["TOKEN"] == "token-of-the-shop" and "PATH" in facts["env"]
    assert not {"OTHER_KEY", "SHOP_TOKEN", "TREADLE_DB_KEY"} & set(facts["env"])
    assert facts["cwd"] == str((server.root / "agents").resolve())

    def says(*blocks, **more):
        content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
        return call("shop_reply", {"result": {"content": content, **more}})

    picture = {"type": "image", "mimeType": "image/png", "data": "AAAA" * 500}
    note = {"type": "resource", "resource": {"uri": "note://1", "text": "A note."}}
    *shown, failed, quoted, invalid = await results(
        server,
        model,
        says("Look:", picture, note),
        says(structuredContent={"n": 1}),
        says('{"n": 1}', structuredContent={"n": 1}),
        says("One row.", structuredContent={"n": 1}),
        says("a BAD-BYTE"),
        says(),
        says("No such order.", isError=True),
        call("shop_reply", {"error": {"code": -32602, "message": "bad token-of-the-shop"}}),
        call("shop_reply", {"result": {"content": 3}}),
    )
    assert shown == [
        "Look:\n[image: image/png, 1,500 bytes, not shown]\n[resource note://1]\nA note.",
        '{"n":1}',
        '{"n": 1}',
        'One row.\n{"n":1}',
        "a \N{REPLACEMENT CHARACTER}",
        "The tool returned nothing.",
    ]
    assert "No such order." in failed
    assert "refused the call: bad ***" in quoted
    assert "may have taken effect" in invalid

    await results(server, model, call("shop_grow"))

    async def has_grown():
        return "shop_grown" in await offered(server, model)

    await eventually(has_grown)
    for private in ("stderr of the mock", "private-name", "token-of-the-shop", "Traceback"):
        assert private not in server.log


@pytest.mark.slow
async def test_servers_that_die_stall_or_never_start(serve, model, tmp_path):
    pids, silent = tmp_path / "pids", tmp_path / "silent"
    servers = {
        "shop": mock(env={"PIDS": str(pids)}, required=True),
        "hasty": mock(timeout_seconds=1, required=True),
        "absent": {"command": "./no-such-program"},
        "mute": mock("--mute", connection_timeout_seconds=0.5, env={"PIDS": str(silent)}),
    }
    server = await serve(
        {
            "treadle.yaml": server_file(servers),
            **agent_using("shop", "hasty", "absent", "mute"),
            **agent_using({"server": "absent", "required": True}, name="strict"),
        }
    )

    assert {name.partition("_")[0] for name in await offered(server, model)} == {"shop", "hasty"}
    problems = await degraded(server)
    assert '"absent" is not connected: its command was not found' in problems
    assert '"mute" is not connected: it did not answer within 0.5 s' in problems
    with refused("UNAVAILABLE", "requires an MCP server", "its command was not found"):
        await weave(server, "Hi", agent_id="strict")

    died, after = await results(server, model, call("shop_die"), call("shop_about"))
    assert "may have taken effect" in died and "exited with status 3" in died
    assert [json.loads(after)["pid"]] == pids_in(pids)[1:]

    (stalled,) = await results(server, model, call("hasty_stall"))
    assert "1 s" in stalled and "effect" in stalled

    async def was_told_to_stop():
        (about,) = await results(server, model, call("hasty_about"))
        return about.startswith("{") and json.loads(about)["cancelled"]

    await eventually(was_told_to_stop)

    mark = tmp_path / "stalling"
    model.will(call("shop_stall", {"mark": str(mark)}))
    turn = weave(server, "Go.", agent_id="support")
    await eventually(mark.exists)
    turn.cancel()
    await eventually(lambda: not mark.exists())
    assert await server.stop() == 0
    assert not alive(*pids_in(pids), *pids_in(silent))
    assert "Traceback" not in server.log


@pytest.mark.slow
async def test_reloads_restart_only_what_changed_and_leak_nothing(serve, model, tmp_path):
    def tracked(name, *flags, **keys):
        return mock(*flags, env={"PIDS": str(tmp_path / name)}, **keys)

    def started(name):
        return pids_in(tmp_path / name)

    servers = {"same": tracked("same", "--stubborn"), "edited": tracked("edited")}
    servers["gone"] = tracked("gone", "--stubborn")
    server = await serve({"treadle.yaml": server_file(servers), **agent_using(*servers, "later")})
    assert "gone_echo" in await offered(server, model)
    assert 'there is no MCP server "later"' in await degraded(server)

    gate = tmp_path / "gate"
    calls = call("edited_grow", {"until": str(gate)}), call("edited_about"), call("gone_about")
    turn = asyncio.create_task(results(server, model, *calls))
    await eventually(gate.with_suffix(".waiting").exists)
    del servers["gone"]
    servers |= {"edited": tracked("edited", "--new"), "later": tracked("later")}
    server.write("treadle.yaml", server_file(servers))
    await eventually(lambda: len(started("edited")) == 2)
    gate.touch()

    finished, moved, orphaned = await turn
    assert json.loads(finished) == {"until": str(gate)}
    assert json.loads(moved)["argv"] == ["--new"]
    assert 'no MCP server "gone"' in orphaned or "unknown_tool" in orphaned
    tools = await offered(server, model)
    assert "later_echo" in tools and "gone_echo" not in tools
    assert '"later"' not in await degraded(server)
    await eventually(lambda: not alive(*started("gone"), started("edited")[0]))
    assert len(started("same")) == len(alive(*started("same"))) == 2

    await server.stop(signal.SIGKILL)
    await eventually(lambda: not alive(*started("same"), *started("edited"), *started("later")))
