import pytest
from delegation_support import agent, costing, task
from trace_support import get_trace, http_collector, outline, traced_server
from workflow_support import Cast

FILES = agent("lead", delegates=["middle"]) | agent("middle", delegates=["clerk"]) | agent("clerk")
TURNS = 24


@pytest.mark.slow
async def test_children_join_the_trace_are_sampled_with_it_and_count_once(tmp_path):
    async with http_collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.5",
        }
        async with traced_server(tmp_path, FILES, env) as server:
            cast, ids = Cast(server.model), set()
            for _ in range(TURNS):
                cast.will("lead", costing(1, task("middle")), costing(1))
                cast.will("middle", costing(1, task("clerk")), costing(1))
                cast.will("clerk", costing(1, text="private-answer"))
                turn = await server.client.ask("Go.", agent="lead")
                ids.add((await get_trace(server, turn.id)).id)
            await server.stop()

    sampled = {each for each in ids if each[16] in "01234567"}
    assert {span.trace_id for span in collector.spans} == sampled != ids
    one = outline([span for span in collector.spans if span.trace_id == min(sampled)])
    assert [name for above, name in one if above is None] == ["invoke_agent lead"]
    below_steps = {name for above, name in one if above and above.startswith("step ")}
    assert below_steps == {"invoke_agent middle", "invoke_agent clerk"}
    spent = sum(point.as_double for point in collector.points("treadle.cost", {}))
    assert spent == pytest.approx(5 * TURNS) and b"private-answer" not in collector.everything
