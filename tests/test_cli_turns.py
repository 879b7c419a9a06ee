"""treadle turns, treadle approvals, and approvals inside treadle chat."""

import asyncio
import json

import pytest
import pytest_asyncio
from cli_support import client_of, shared_server
from support import agent_file

from treadle import Client
from treadle.testing import Reply, call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
BANK = """
import asyncio
import treadle

@treadle.tool(requires_approval=True)
def pay(to: str, amount: int = 5) -> str:
    return f"Paid {amount}."

@treadle.tool(timeout=0.01, on_unknown="ask")
async def wire() -> str:
    await asyncio.Event().wait()
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with shared_server(tmp_path_factory.mktemp("turns")) as running:
        custom = [{"implementation": f"tools/bank.py:{name}"} for name in ("pay", "wire")]
        tools = {"custom": custom, "builtin": ["contact_human"]}
        running.write("tools/bank.py", BANK)
        await running.save("agents/bank.yaml", agent_file("bank", tools=tools))
        yield running


async def waiting(server, count=1):
    async def all_asked():
        listed = await server.client.list_approvals(all_users=True)
        return listed if len(listed) == count else None

    return await eventually(all_asked)


@pytest.mark.slow
async def test_an_operator_decides_for_any_user(server):
    treadle, calls = client_of(server), [call("pay", {"to": "a\u202eb"}), call("pay", {"to": "c"})]
    server.model.will(Reply(calls=[*calls, call("contact_human", {"question": "Why?"})]), "Done.")
    async with Client(server.address, user="ada") as ada:
        turn = await ada.start("Pay", agent="bank")
        by_text = {each.arguments_json: each.id for each in await waiting(server, 3)}
    odd, plain, question = (
        next(by_text[k] for k in by_text if part in k) for part in ("\u202e", '"c"', "Why")
    )

    assert 'Run pay? {"amount": 5, "to": "a\\u202eb"}' in (await treadle("approvals")).out
    assert f"{plain}: approved." in (await treadle("approvals", "approve", plain)).out
    late = await treadle("approvals", "deny", plain, status=1)
    assert "already decided by default-user: approved" in late.err
    await treadle("approvals", "deny", odd, "--reason", "odd name")
    assert (await treadle("approvals", "answer", question, "Rent.", "--json")).json[
        "text"
    ] == "Rent."

    assert "no turn" in (await treadle("turns", "watch", turn.id, status=1)).err
    watched = await treadle("turns", "watch", turn.id, "--as", "ada")
    assert watched.out == "Done.\n" and "← pay Paid 5." in watched.err
    denied, *others = server.model.requests[-1].texts[-3:]
    assert "odd name" in denied and others == ["Paid 5.", "Rent."]
    listed = (await treadle("approvals", "--all", "--json")).json
    assert sorted(each["verdict"] for each in listed) == ["answered", "approved", "denied"]


async def test_turns_are_listed_resolved_and_cancelled(server):
    treadle = client_of(server)
    server.model.will(call("wire"), Reply("Never ends.", hold=asyncio.Event()))
    turn = await server.client.start("Wire it", agent="bank", session="w")
    await waiting(server)

    (row,) = (await treadle("turns", "--open")).out.splitlines()[1:]
    assert row.split()[:4] == ["w/1", "default-user", "bank", "waiting"]
    await treadle("turns", "resolve", turn.id, "done", "--text", "Sent as 42.")
    await eventually(lambda: server.model.requests[-1].texts[-1] == "Sent as 42.")
    assert "no call to resolve" in (await treadle("turns", "resolve", "w/1", "done", status=1)).err
    assert (await treadle("turns", "cancel", "w/1")).out == "w/1 is cancelled.\n"

    lines = (await treadle("turns", "watch", "w/1", "--json", status=1)).out.splitlines()
    *_, before, last = map(json.loads, lines)
    assert (last["event"], last["turn"]["error"]["code"]) == ("Ended", "CANCELLED")
    rest = await treadle("turns", "watch", "w/1", "--json", "--cursor", before["cursor"], status=1)
    assert rest.json == last


async def test_the_chat_asks_on_a_terminal(server):
    model = server.model
    model.will(call("pay", {"to": "a"}), call("pay", {"to": "b"}), call("pay", {"to": "c"}))
    model.will(call("contact_human", {"question": "Which day?"}), "All done.")

    async with client_of(server).on_terminal("chat", "bank") as terminal:
        await terminal.enter("Pay\ryes")  # typed ahead, so it approves nothing
        for shown, typed in (
            ('"a"}\nyes, no? ', "maybe"),
            ("yes, no? ", "n: too much, at 10:30"),
            ('"b"}\nyes, no? ', "y"),
        ):
            await terminal.expect(shown)
            terminal.press(f"{typed}\r")
        await terminal.expect('"c"}\nyes, no? ')
        await server.client.decide((await waiting(server))[0].id, "denied")
        await terminal.expect("denied by default-user")
        await terminal.expect("Which day?\nYour answer: ")
        terminal.press("Friday\r")
        await terminal.expect("All done.")

    first, second, third, day = (
        m["content"] for m in model.requests[-1].messages if m["role"] == "tool"
    )
    assert "too much, at 10:30" in first and "a person refused" in third
    assert (second, day) == ("Paid 5.", "Friday")


@pytest.mark.slow
async def test_several_questions_at_once_with_ctrl_c_and_ctrl_d(server):
    three = Reply(calls=[call("pay", {"to": name}) for name in "abc"])
    server.model.will(three, three, "All done.")

    async with client_of(server).on_terminal("chat", "bank") as terminal:
        await terminal.enter("Pay")
        await terminal.expect("yes, no? ")
        terminal.press("y\x03")
        await terminal.expect("Cancelled.")
        assert not await server.client.list_approvals()

        await terminal.enter("Pay")
        await terminal.expect('"a"}\nyes, no? ')
        terminal.press("\x04")
        await terminal.expect("The turn waits for: `treadle approvals approve")
        await terminal.expect('"b"}\nyes, no? ')
        (first,) = (each for each in await waiting(server, 3) if '"a"' in each.arguments_json)
        await server.client.decide(first.id, "approved")
        await terminal.expect('\n← pay Paid 5.\nRun pay? {"amount": 5, "to": "b"}\nyes, no? ')
        terminal.press("n\r")
        await terminal.expect('"c"}\nyes, no? ')
        await server.client.decide((await waiting(server))[0].id, "denied")
        await terminal.expect("All done.")


async def test_without_a_terminal_the_chat_says_how_to_approve(server, tmp_path):
    server.model.will(call("pay", {"to": "a"}), "Paid.")
    (tmp_path / "bill.gif").write_bytes(b"GIF89a....")

    chat = asyncio.create_task(
        client_of(server)("chat", "bank", "-m", "Pay", "--image", tmp_path / "bill.gif")
    )
    (approval,) = await waiting(server)
    await server.client.decide(approval.id, "approved")

    assert (await chat).out == "Paid.\n"
    assert f"`treadle approvals deny {approval.id}`" in (await chat).err
    assert "data:image/gif" in str(server.model.requests[-1].messages)
