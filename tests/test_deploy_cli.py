"""treadle apply, check, checks add, replay, and the commands on revisions."""

from xml.etree import ElementTree

import pytest
import yaml
from cli_support import Treadle
from deploy_support import (
    PRICED,
    SHOP,
    TOOLS,
    answer,
    case,
    deploying,
    new_name,
    ran,
    reaching,
    saying,
    sent,
    settled,
    state,
)
from hypothesis import given
from hypothesis import strategies as st
from sharing_support import module_fixture, shares_server
from support import journal

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.spec import yaml_patch


@module_fixture
async def server(tmp_path_factory):
    async with deploying(tmp_path_factory.mktemp("cli"), env={"WORD": "hush"}) as server:
        yield server


def project(folder, server, **files):
    """Another machine's copy."""
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return Treadle(server.env | {"TREADLE_SERVER": server.address}, folder)


async def replayed(server, name, text, last=20):
    request = pb.ReplayTurnsRequest(files=sent(name, text), last=last)
    estimate, *turns = [each async for each in server.client.deployments.ReplayTurns(request)]
    return estimate.estimate, [each.turn for each in turns]


@shares_server
async def test_a_replay_has_the_recorded_past_and_results_and_changes_nothing(server):
    name = new_name()
    live = await settled(server, name, "old", tools=TOOLS, llm=PRICED)
    for text in ("first", "call refund 1", "last"):
        await answer(server, name, text, session=name)
    before, effects = await journal(server, name), ran(server)
    server.model.requests.clear()

    estimate, turns = await replayed(server, name, saying(name, "new", tools=TOOLS, llm=PRICED), 2)

    assert [(t.question, t.before.answer, t.after.answer) for t in turns] == [
        ("last", "old", "new"),
        ("call refund 1", "old: really refunded", "new: really refunded"),
    ]
    assert estimate.turns == 2 and estimate.cost_usd == pytest.approx(
        sum(t.after.cost_usd for t in turns), 0.05
    )
    (last,) = [each.texts for each in server.model.requests if each.texts[-1] == "last"]
    assert last == [
        "first",
        "old",
        "call refund 1",
        "",
        "really refunded",
        "old: really refunded",
        "last",
    ]
    assert (await journal(server, name), ran(server)) == (before, effects)
    assert await state(server, name) == live


@shares_server
async def test_a_replay_reports_a_failure_and_goes_on(server):
    name = new_name()
    await settled(server, name, "old")
    for _ in range(2):
        await answer(server, name)
    server.parrot.failing["refused"] = 400

    _, turns = await replayed(server, name, saying(name, "refused"))
    assert [bool(each.after.error) for each in turns] == [True, True]


@pytest.mark.slow
@shares_server
async def test_replay_shows_its_cost_first_and_writes_one_safe_page(server, tmp_path):
    name, markup = new_name(), "<script>alert(1)</script>"
    await settled(server, name, "old", tools=TOOLS, llm=PRICED)
    await answer(server, name, "call lookup 1")
    await answer(server, name, markup)
    edited = saying(name, f"no tools {markup}", llm=PRICED)
    treadle, asked = project(tmp_path, server, **{"edit.yaml": edited}), len(server.model.requests)

    estimate = await treadle("replay", "edit.yaml", "--last", "50", "--dry-run")
    assert "Replaying 2 turns" in estimate.err and "for about $" in estimate.err
    assert len(server.model.requests) == asked
    shown = (await treadle("replay", "edit.yaml")).out
    assert '- calls: lookup({"order": 1})\n  + calls: none' in shown
    assert "2 got another answer, 1 made other tool calls, and 0 failed" in shown
    await treadle("replay", "edit.yaml", "--html", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "<ins>" in page
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@shares_server
async def test_apply_brings_the_files_that_the_agent_uses_and_waits(server, tmp_path):
    name = new_name()
    template = {"kind": "AgentTemplate", "metadata": {"name": "base"}, "spec": {"tools": TOOLS}}
    agent = yaml.safe_load(saying(name, "", case(), system_prompt_file="prompts/voice.md"))
    files = {
        "agents/a.yaml": yaml.safe_dump(agent | {"extends": "base"}),
        "templates/base.yaml": yaml.safe_dump({"apiVersion": "loom/v1"} | template),
        "prompts/voice.md": "good voice",
        "tools/shop.py": SHOP,
    }
    treadle = project(tmp_path, server, **files)

    done = await treadle("apply", "agents/a.yaml", "--wait")
    assert done.out.endswith("is live.\n") and "refund" in done.err
    assert await answer(server, name) == "good voice"

    (tmp_path / "prompts/voice.md").write_text("bad voice")
    assert "-good voice\n+bad voice" in (await treadle("apply", "agents/a.yaml", "--dry-run")).out
    failed = await treadle("apply", "agents/a.yaml", "--wait", status=1)
    assert 'did not go live. The check "greets" failed' in failed.err

    held = server.parrot.hold("good slow")
    (tmp_path / "prompts/voice.md").write_text("good slow")
    late = await treadle("apply", "agents/a.yaml", "--timeout", "0.1", status=1)
    assert "is being checked still" in late.err
    held.set()

    (tmp_path / "tools/shop.py").write_text(f"{SHOP}# edited")
    assert "takes no code by RPC" in (await treadle("apply", "agents/a.yaml", status=1)).err


@pytest.mark.slow
@shares_server
async def test_history_diff_rollback_and_status(server, tmp_path):
    name, treadle = f"0{new_name()}", project(tmp_path, server)
    first = await settled(server, name, "one")
    await settled(server, name, "two", tools=TOOLS)

    shown = (await treadle("agents", "diff", name)).out
    assert "+  system_prompt: two" in shown and "refund" in shown.partition("wider permissions")[2]
    assert "which is not live" in (await treadle("agents", "rollback", name)).out
    log = (await treadle("agents", "history", name, "--json")).json["events"]
    assert [(e["event"], e["by"]) for e in log] == [
        ("restored", "default-user"),
        *[("live", "")] * 2,
    ]
    async with treadle.started("status") as process:
        assert b"Disk and live differ" in (await process.communicate())[0]
    async with treadle.started("agents", "reload") as process:  # of all, which undoes no rollback
        await process.communicate()
    assert (await state(server, name)).live == first.live


@pytest.mark.slow
@shares_server
async def test_check_runs_with_no_server_and_writes_junit(server, tmp_path):
    server.parrot.failing["down"] = 503
    treadle = project(
        tmp_path,
        server,
        **{
            "agents/a.yaml": saying("sound", "good", case(), case("second")),
            "agents/b.yaml": saying("wrong", "bad \x1b <b>", case()),
            "agents/c.yaml": saying("away", "down", case()),
            "agents/d.yaml": "spec: [",
            "agents/e.yaml": saying("bare", "good"),
        },
    )

    shown = await treadle("check", "--junit", "out/r.xml", "--patience", "0", status=1)
    assert "agents/b.yaml:" in shown.out and "2 of 5 checks passed" in shown.out
    report = ElementTree.parse(tmp_path / "out/r.xml").getroot()
    assert [report.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "2"]
    assert "<b>" in report.find(".//failure").text
    (only,) = (await treadle("check", "agents/a.yaml", "--only", "second", "--json")).json
    assert "cost_usd" in only["result"]
    assert "There is no such check" in (await treadle("check", "bare", status=1)).err
    assert 'Did you mean "sound"' in (await treadle("check", "soun", status=1)).err
    assert not (tmp_path / ".treadle").exists()


@pytest.mark.slow
@shares_server
async def test_a_conversation_becomes_a_case_that_passes_and_reads_no_variable(server):
    name = new_name()
    await settled(server, name, "shop", tools=TOOLS)
    for text in ("I say: ${WORD}\n# and more", "call refund 4"):
        await answer(server, name, text, session=name)
    treadle, effects = project(server.root, server), ran(server)
    server.model.requests.clear()

    await treadle("checks", "add", "--from", name, "--contains", "really refunded")
    done = await reaching(server, name, lambda found: found.checks and not found.stage)

    assert done.checks[0].passed and ran(server) == effects
    assert server.model.requests[0].texts == ["I say: ${WORD}\n# and more"]
    assert "already" in (await treadle("checks", "add", "--from", name, status=1)).err
    (drafted,) = yaml.safe_load((await treadle("checks", "add", "--from", name, "--dry-run")).out)
    assert drafted["expect"]["judge"].endswith("shop: really refunded")


@pytest.mark.parametrize(
    "text",
    [
        "spec:\n  system_prompt: |\n    Two\n\n    lines\n# last words\n",
        "spec:\r\n    checks:\r\n    - name: a  # kept\r\n      input: b\r\n    rom: none\r\nkind: Agent",
        "\ufeffspec:\n  checks:\n    -   name: a-b\n        input: [x,\n          y]\n",
    ],
)
@given(words=st.text(st.characters(codec="utf-8")))
def test_adding_a_case_keeps_every_line_and_any_text(text, words):
    after = yaml_patch.appended(text, "spec", "checks", {"name": "new", "input": [words]})

    assert yaml_patch.load(after)["spec"]["checks"][-1]["input"] == [words]
    assert [line for line in after.splitlines() if line in text.splitlines()] == text.splitlines()
