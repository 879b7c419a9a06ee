import json

import pytest
from library_support import everything, pattern_file, patterns_in, starts_with
from routing_support import agents, fresh
from sharing_support import module_fixture, serving, shares_server
from support import refused, stream, weave

from treadle._proto.loom.v1 import pattern_pb2 as pb
from treadle._proto.loom.v1 import session_pb2, weave_pb2
from treadle.testing import Failure, call, eventually

LIBRARY = """
apiVersion: loom/v1
kind: PatternLibrary
metadata: {name: quality, domain: postgres, labels: {category: checks}}
spec:
  entries:
    - {name: nulls, description: Count empty cells, trigger_conditions: [missing values], priority: 9}
    - {name: gaps, description: Look for holes, trigger_conditions: [missing values], priority: 90}
    - {name: funnel, rule: {condition: always, action: count}}
"""
FILES = {
    "patterns/funnel.yaml": pattern_file(
        "Steps that users take.",
        category="analytics",
        backend_type="sql",
        use_cases=["conversion rate"],
        parameters=[{"name": "table", "required": True, "default": "events"}],
        templates={"steps": {"sql": "SELECT step\nFROM {{table}} -- ${HOME}"}, "huge": "x " * 9000},
        examples=[{"name": "Shop", "parameters": {"table": "t"}, "expected_result": "3 rows"}],
        our_own_key="Ask Ada.",
    ),
    "patterns/libraries/quality.yaml": LIBRARY,
    "patterns/counted.yaml": pattern_file("For the tally."),
    "private/own.yaml": pattern_file("Only ours."),
    **agents(
        default={"config": {"patterns": {}}},
        two={"config": {"patterns": {"max_patterns_per_turn": 2, "enable_tracking": False}}},
        eager={"config": {"patterns": {"min_confidence": 0.5}}},
        asking={"config": {"patterns": {"use_llm_classifier": True}}},
        own={"patterns_dir": "private"},
        bare={},
    ),
}
pytestmark = shares_server


@module_fixture
async def shared(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("patterns"), FILES) as both:
        yield both


@pytest.fixture
def server(shared):
    server, server.model = shared
    assert not server.model.unused
    server.model.requests.clear()
    server.model.otherwise = "OK."
    return server


async def shown(server, text, *steps, **fields):
    server.model.will(*steps)
    await weave(server, text, **fields)
    return patterns_in(everything(server.model.requests[-1]))


@pytest.mark.parametrize(
    ("agent", "message", "expected"),
    [
        ("default", "What were our conversion rates in May?", ["funnel"]),
        ("default", "What is the exchange rate?", []),
        ("eager", "What is the exchange rate?", ["funnel"]),
        ("default", "Are values missing?", ["gaps"]),
        ("two", "Are values missing?", ["gaps", "nulls"]),
        ("own", "The conversion rate is only ours", ["own"]),
        ("bare", "The conversion rate", []),
    ],
)
async def test_the_patterns_that_fit_are_shown(server, agent, message, expected):
    assert await shown(server, message, agent_id=agent) == expected


async def test_a_pattern_is_shown_once_within_its_budget_and_the_rest_can_be_loaded(server):
    session = fresh()
    reply = await weave(server, "conversion rate", session_id=session)
    loads = [
        {"reference": "funnel", "section": "huge"},
        {"reference": "quality"},
        {"reference": "empty cells"},
    ]
    assert await shown(
        server,
        "conversion rate",
        *(call("load_pattern", each) for each in loads),
        session_id=session,
    ) == ["funnel"]

    first, last = server.model.requests[0], server.model.requests[-1]
    assert (
        "SELECT step\nFROM {{table}} -- ${HOME}" in first.texts[1] and "Ask Ada." in first.texts[1]
    )
    assert first.texts[1].endswith('more sections of "funnel": template huge]')
    assert "x x x" in last.texts[-5] and starts_with(last, first)
    assert [line.split(":")[0] for line in last.texts[-3].splitlines()[1:]] == [
        "- nulls",
        "- gaps",
        "- quality/funnel",
    ]
    assert last.texts[-1].splitlines()[1] == "- nulls: Count empty cells"
    assert reply.metadata.pattern_name == reply.context_state.active_pattern == "funnel"


async def test_a_caller_can_force_a_pattern(server):
    events = [each async for each in stream(server, "conversion rate", force_pattern="nulls")]

    assert patterns_in(everything(server.model.requests[-1])) == ["nulls"]
    assert weave_pb2.EXECUTION_STAGE_PATTERN_SELECTION in [each.stage for each in events]
    with refused("NOT_FOUND", 'Did you mean "funnel"?'):
        await weave(server, "Hi", force_pattern="funel", session_id="never")
    with refused("FAILED_PRECONDITION", "config.patterns"):
        await weave(server, "Hi", force_pattern="funnel", session_id="never", agent_id="bare")
    with refused("NOT_FOUND"):
        await server.client.loom.GetSession(session_pb2.GetSessionRequest(session_id="never"))


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"choices": [{"name": "nulls", "confidence": 0.8}]}, ["nulls"]),
        ({"choices": [{"name": "nulls", "confidence": 0.6}]}, []),
        ({"choices": [{"name": "made_up", "confidence": 1}]}, []),
        ("Nonsense", ["funnel"]),
        (Failure(400), ["funnel"]),
    ],
)
async def test_a_classifier_decides_unless_it_fails(server, said, expected):
    step = json.dumps(said) if isinstance(said, dict) else said
    assert await shown(server, "conversion rate", step, agent_id="asking") == expected


async def test_uses_and_successes_are_counted(server):
    await shown(server, "Hi", force_pattern="counted", agent_id="two")  # which does not track
    await shown(server, "Hi", force_pattern="counted")
    await shown(server, "Hi", call("load_pattern", {"reference": "counted"}))
    await shown(server, "Hi", call("no_such_tool"), force_pattern="counted")
    with refused("FAILED_PRECONDITION"):
        await shown(server, "Hi", Failure(400), force_pattern="counted")

    async def counts():
        hints = (
            await server.client.loom.GetPattern(pb.GetPatternRequest(name="counted"))
        ).backend_hints
        return hints["uses"] == "4" and hints["successes"]

    assert await eventually(counts) == "2"


async def test_patterns_are_listed_and_described(server):
    async def names(**fields):
        listed = await server.client.loom.ListPatterns(pb.ListPatternsRequest(**fields))
        return [each.name for each in listed.patterns]

    funnel = await server.client.loom.GetPattern(pb.GetPatternRequest(name="funnel"))

    assert await names(domain="Postgres") == ["gaps", "nulls", "quality/funnel"]
    assert (
        await names(category="analytics") == await names(search="rates of conversion") == ["funnel"]
    )
    assert await names(search="missing", domain="sql") == [] and "own" in await names()
    assert (funnel.domain, list(funnel.tags)) == ("sql", ["conversion rate"])
    assert (funnel.parameters[0].required, funnel.parameters[0].default_value) == (True, "events")
    assert (funnel.examples[0].input, funnel.examples[0].output) == ('{"table": "t"}', "3 rows")
    with refused("NOT_FOUND", '"funnel"'):
        await server.client.loom.GetPattern(pb.GetPatternRequest(name="funel"))


async def test_a_created_pattern_is_live_and_each_change_is_streamed(server):
    def create(name, text, **fields):
        return server.client.loom.CreatePattern(
            pb.CreatePatternRequest(name=name, yaml_content=text, **fields)
        )

    async def next_event():
        event = await updates.read()
        assert (event.pattern_name, event.file_path) == ("made", "patterns/made.yaml")
        return pb.PatternUpdateType.Name(event.type), event.error.partition(": ")[0]

    updates = server.client.loom.StreamPatternUpdates(pb.StreamPatternUpdatesRequest())
    await updates.initial_metadata()
    good = pattern_file("Brand new.")
    for name, text in (
        ("../out", good),
        ("bad", "use_cases: {a: b}"),
        ("funnel", good),
        ("nulls", good),
        ("agent", FILES["agents/bare.yaml"]),
    ):
        assert not (reply := await create(name, text)).success and reply.error
    assert (await create("also", good, agent_id="own")).file_path == "private/also.yaml"
    assert (await create("made", good)).success
    assert await shown(server, "Hi", force_pattern="made") == ["made"]
    assert await next_event() == ("PATTERN_CREATED", "")
    server.write("patterns/made.yaml", pattern_file("Edited."))
    assert await next_event() == ("PATTERN_MODIFIED", "")
    server.write("patterns/made.yaml", "title: x\ndescription: [")
    assert await next_event() == ("PATTERN_VALIDATION_FAILED", "patterns/made.yaml:2")
    await shown(server, "Hi", force_pattern="made")
    assert "Edited." in server.model.requests[-1].texts[-1]
    (server.root / "patterns/made.yaml").unlink()
    assert await next_event() == ("PATTERN_DELETED", "")
    updates.cancel()
    assert (server.root / "patterns/funnel.yaml").read_text() == FILES["patterns/funnel.yaml"]


async def test_a_folder_of_patterns_is_copied_in(server, tmp_path):
    def load(**fields):
        return server.client.loom.LoadPatterns(
            pb.LoadPatternsRequest(source=str(tmp_path), domains=["r"], **fields)
        )

    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/copied.yaml").write_text(pattern_file("First.", backend_type="r"))
    (tmp_path / "foreign.yaml").write_text(pattern_file("No.", backend_type="other"))
    (tmp_path / "treadle.yaml").write_text("llm: {api_key: secret}")
    first = await load()
    (tmp_path / "deep/copied.yaml").write_text(pattern_file("Second.", backend_type="r"))
    kept, forced = await load(), await load(force_reload=True)

    assert list(first.pattern_names) == list(forced.pattern_names) == ["copied"]
    assert [error.split(": ")[0] for error in first.errors] == [f"{tmp_path}/treadle.yaml:1"]
    assert kept.patterns_loaded == 0 and "differs" in "".join(kept.errors)
    await shown(server, "Hi", force_pattern="copied")
    assert "Second." in server.model.requests[-1].texts[-1]
    held = sorted(server.root.glob("patterns/**/*"))
    own = await server.client.loom.LoadPatterns(pb.LoadPatternsRequest(source=".", domains=["r"]))
    assert list(own.pattern_names) == ["copied"]
    assert sorted(server.root.glob("patterns/**/*")) == held
    with refused("INVALID_ARGUMENT", "folder"):
        await server.client.loom.LoadPatterns(pb.LoadPatternsRequest(source="nowhere"))
