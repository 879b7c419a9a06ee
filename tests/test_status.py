"""`treadle status`, against servers in trouble."""

import asyncio
import re
import resource
import shlex
import signal
import time

import pytest
from cli_support import Treadle, client_of
from mcp_support import agent_using, server_file
from store_support import on_postgres, sql
from support import agent_file, one_agent, refused, weave, with_tools

from treadle._proto.treadle.v1 import approvals_pb2, turns_pb2
from treadle._proto.treadle.v1 import status_pb2 as pb
from treadle.testing import Failure, Reply, call, eventually

SHOP = '''
import treadle

@treadle.tool(requires_approval=True)
def refund(card: str) -> str:
    """Pay back."""
    return "refunded"
'''


def status(server, **fields):
    return server.client.status.GetStatus(pb.GetStatusRequest(**fields))


async def problem(server, kind, **fields):
    async def found():
        return [each for each in (await status(server, **fields)).problems if each.kind == kind]

    return (await eventually(found))[0]


async def start(server, session, user="default-user"):
    request = turns_pb2.StartTurnRequest(text="Private words", session_id=session, agent="support")
    return (await server.client.turns.StartTurn(request, metadata=[("x-user-id", user)])).turn


@pytest.mark.slow
async def test_each_problem_comes_with_what_helps_and_goes_when_it_is_mended(serve, model):
    files = with_tools(SHOP, "refund")
    server = await serve(files)
    treadle = client_of(server)
    model.will("Hello.", call("refund", {"card": "4111"}), Reply("Let me", hold=asyncio.Event()))
    await weave(server, "Hi")
    await start(server, "asks")

    waiting = await problem(server, "waiting_turn")
    (approval,) = (
        await server.client.approvals.ListApprovals(approvals_pb2.ListApprovalsRequest())
    ).approvals
    assert f"`treadle approvals approve {approval.id}`" in waiting.fix
    shown = (await treadle("status")).out  # a warning alone is no failure
    assert "1 waiting" in shown and "healthy, encrypted" in shown and "answered in" in shown
    assert "warning: asks/1: " in shown and "approval of refund" in shown
    await treadle("status", "--strict", status=1)

    await start(server, "it hangs", "ann")
    await start(server, "it hangs", "ann")
    await eventually(lambda: not model.unused)
    assert (await status(server)).turns == pb.TurnCounts(running=1, queued=1, waiting=1)
    stuck = await problem(server, "stuck_turn", stuck_after_seconds=0.001)
    assert "`treadle turns cancel 'it hangs/1' --as ann`" in stuck.fix
    with refused("INVALID_ARGUMENT"):
        await status(server, stuck_after_seconds=-1)

    model.will(Failure(401, "Private words"))
    with refused("FAILED_PRECONDITION"):
        await weave(server, "Hi")
    await server.save("agents/support.yaml", agent_file(sytem_prompt="Oops."))
    server.write("treadle.yaml", server_file({"crm": {"command": "no-such-program"}}))
    await server.save(*agent_using("crm", name="sales").popitem())

    async def names_the_restart():
        return "`treadle mcp restart crm`" in (await problem(server, "tools")).fix

    await eventually(names_the_restart)
    result = await treadle("status", "--json", "--stuck-after", "0.001", status=1)
    found = {each["kind"]: each for each in result.json["problems"]}
    assert set(found) - {"disk"} == {
        "rejected_file",
        "tools",
        "model",
        "stuck_turn",
        "waiting_turn",
    }
    assert (found["rejected_file"]["file"], found["rejected_file"]["line"]) == (
        "agents/support.yaml",
        7,
    )
    assert "last good revision serves" in found["rejected_file"]["fix"]
    assert "not found" in found["tools"]["message"]
    assert "refused the API key" in found["model"]["message"]
    assert "Private" not in result.out and "4111" not in result.out
    assert result.json["store"]["size_bytes"] > 0
    assert result.json["store"]["replicas" if on_postgres(server) else "free_bytes"] > 0

    await server.save("agents/support.yaml", files["agents/support.yaml"])
    server.write("treadle.yaml", "limits:\n  waiting_turns: many\n")
    rejected = await problem(server, "rejected_file")
    assert rejected.file.endswith("treadle.yaml") and rejected.line == 2


@pytest.mark.slow
async def test_every_suggested_command_works_as_printed(serve, model, tmp_path):
    files = (
        with_tools(SHOP, "refund") | agent_using("crm", name="sales") | agent_using("no", name="x")
    )
    files["treadle.yaml"] = server_file({"crm": {"command": "no-such-program"}})
    server = await serve(files | {"agents/bad.yaml": agent_file("bad", sytem_prompt="Oops.")})
    model.will(call("refund", {"card": "1"}), Reply("Let me", hold=asyncio.Event()), Failure(401))
    model.otherwise = "Done."
    await start(server, "asks", "ann")
    await problem(server, "waiting_turn")
    await start(server, "-it's é/1")
    await eventually(lambda: len(model.requests) == 2)
    with refused("FAILED_PRECONDITION"):
        await weave(server, "Hi", agent_id="support")

    async def has_given_up():
        return any("mcp restart" in each.fix for each in (await status(server)).problems)

    await eventually(has_given_up)
    (tmp_path / "elsewhere").mkdir()
    astray = {"TREADLE_SERVER": f"unix:{tmp_path}/nothing", "TREADLE_USER": "bob"}
    treadle = Treadle(server.env | astray, cwd=tmp_path / "elsewhere")

    shown = await treadle("status", "--server", server.address, "--stuck-after", "0.001", status=1)

    expected = {
        "validate": "agents/bad.yaml:7",
        "mcp restart": "not found",
        "doctor": "Live replicas: 1" if on_postgres(server) else "A server holds the lock",
        "turns cancel": "is cancelled",
        "turns watch": "cancelled",
        "approvals --server": "Run refund?",
        "approvals approve": "approved",
        "approvals deny": "already decided",
    }
    commands = sorted(set(re.findall(r"`treadle (.+?)`", shown.out)))  # cancel comes before watch
    said = {}
    for command in commands:
        async with treadle.started(*shlex.split(command)) as process:
            said[command] = b"".join(await process.communicate()).decode()
        assert process.returncode != 2 and "No server" not in said[command], command
    for start_of, phrase in expected.items():
        assert phrase in "".join(text for name, text in said.items() if name.startswith(start_of))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.sqlite_only
async def test_it_answers_when_the_store_takes_no_writes(serve):
    server = await serve(one_agent())
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with refused("UNAVAILABLE"):
        await weave(server, "Hi")

    assert "Make room" in (await problem(server, "store")).fix
    assert not (await status(server)).store.healthy


@pytest.mark.slow
@pytest.mark.timeout(180)
async def test_a_turn_that_was_set_aside_is_listed(serve, model):
    model.otherwise = Reply("Let me", hold=asyncio.Event())
    server = await serve(one_agent())
    await start(server, "doomed")
    for tries in range(1, 5):
        await eventually(lambda tries=tries: len(model.requests) == tries)
        await server.restart(signal.SIGKILL)

    assert (
        "`treadle turns watch doomed/1 --as default-user`"
        in (await problem(server, "set_aside_turn")).fix
    )
    assert (await status(server)).turns == pb.TurnCounts(set_aside=1)
    sql(server, "UPDATE entries SET at = at - 8 * 86400")
    assert (await status(server)).turns == pb.TurnCounts()


@pytest.mark.slow
async def test_it_stays_quick_and_short_with_thousands_of_turns(serve, model):
    model.otherwise = Reply("Let me", hold=asyncio.Event())
    server = await serve(one_agent())
    for _ in range(30):
        await asyncio.gather(*(start(server, f"s{number}") for number in range(100)))

    began = time.monotonic()
    report = await status(server, stuck_after_seconds=0.000001)
    seconds = time.monotonic() - began

    print(f"status took {seconds * 1000:.0f} ms")
    assert seconds < 1
    assert report.turns == pb.TurnCounts(stuck=100, queued=2900)
    assert dict(report.unlisted_problems) == {"stuck_turn": 80}
