"""The commands that need no server, and the agents that come with Treadle."""

import jsonschema
import pytest
import yaml
from cli_support import Treadle, client_of
from support import ROOT, agent_file, ask

from treadle.testing import Reply, Server, call


@pytest.fixture
def treadle(tmp_path):
    return Treadle(cwd=tmp_path)


@pytest.mark.slow
async def test_a_starter_project_is_valid_and_its_tool_works(treadle, tmp_path, model):
    made = await treadle("init", "my shop")
    checked = await treadle("validate", "--strict", "--json", "my shop")

    assert "cd 'my shop'" in made.out and "treadle chat --serve" in made.out
    assert checked.json == {"agents": ["default", "shop"], "problems": []}
    assert ".treadle/" in (tmp_path / "my shop/.gitignore").read_text()
    model.will(call("find_order", {"number": 1001}), "On its way.")
    async with Server(tmp_path / "my shop", model) as server:
        await ask(server, "Where is 1001?", agent="shop")
    assert "shipped" in model.requests[-1].texts[-1]


async def test_init_neither_overwrites_nor_hides_a_file(treadle, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    (tmp_path / "looms.yaml").write_text("")

    result = await treadle("init")

    assert (tmp_path / ".gitignore").read_text() == "mine" and "kept     .gitignore" in result.out
    assert not (tmp_path / "treadle.yaml").exists() and (tmp_path / "agents/shop.yaml").exists()
    assert "Cannot write" in (await treadle("init", ".gitignore/below", status=1)).err


@pytest.mark.slow
async def test_validate_fails_on_errors_and_if_strict_on_warnings(treadle, tmp_path):
    (tmp_path / "odd.yaml").write_text(agent_file("odd", zebra=1))
    (tmp_path / "bad.yaml").write_text(agent_file("bad", sytem_prompt="x"))

    assert "odd.yaml:7:" in (await treadle("validate", "odd.yaml")).out
    await treadle("validate", "--strict", "odd.yaml", status=1)
    failed = await treadle("validate", "bad.yaml", "gone.yaml", status=1)
    assert failed.out.startswith("bad.yaml:7: ") and "gone.yaml" in failed.out


@pytest.mark.slow
async def test_the_schemas_accept_our_own_files(treadle):
    agent, server = (await treadle("schema")).json, (await treadle("schema", "server")).json
    starter = ROOT / "src/treadle/cli/starter"

    for file in (*(ROOT / "agents").rglob("*.yaml"), *(starter / "agents").iterdir()):
        jsonschema.validate(yaml.safe_load(file.read_text()), agent)
    jsonschema.validate(yaml.safe_load((starter / "treadle.yaml").read_text()), server)


async def test_the_included_agents_have_no_warnings(treadle):
    checked = (await treadle("validate", "--strict", "--json", ROOT)).json

    files = (*ROOT.glob("agents/*.yaml"), *ROOT.glob("workflows/*.yaml"))
    assert {name.partition(":")[0] for name in checked["agents"]} == {file.stem for file in files}


@pytest.mark.slow
async def test_the_calculators_tools_give_exact_results_or_refuse(tmp_path, model):
    cases = [
        (call("calculate", {"expression": "0.1 + 0.2 * sqrt(4) - 2^3"}), "-7.5"),
        (call("calculate", {"expression": "9 ** 9 ** 9"}), "too large"),
        (call("calculate", {"expression": "1 / 0"}), "undefined"),
        (call("calculate", {"expression": "print('hi')"}), "Cannot work out"),
        (call("calculate", {"expression": "2 +"}), "no expression"),
        (call("summarize", {"numbers": [1, 2, 6]}), '"median":2'),
        (call("days_between", {"start": "2024-02-23", "end": "2024-03-04"}), '10,"weekdays":6'),
        (call("add_days", {"start": "2024-02-28", "days": 2}), "Friday, 2024-03-01"),
    ]
    model.will(Reply(calls=[each for each, _ in cases]), "Done.")

    async with Server(ROOT, model, scratch=tmp_path) as server:
        await client_of(server)("chat", "calculator", "-m", "Work these out.")

    for result, (_, expected) in zip(model.requests[-1].texts[2:], cases, strict=True):
        assert expected in result
