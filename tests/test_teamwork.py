"""Where workflows, shared memory, topics and schedules meet."""

import pytest
from support import caller
from workflow_support import Cast, execute, line, members, workflow_file, workflows

from treadle._proto.loom.v1 import messaging_pb2
from treadle.testing import call, eventually

pytestmark = pytest.mark.slow
READ = "shared_memory_read"


def read(key):
    return call(READ, {"key": key, "namespace": "workflow"})


async def test_stages_share_their_outputs_and_a_restart_can_empty_the_memory(serve, model):
    policy = {"enabled": True, "reset_shared_memory": True}
    loop = {"type": "iterative", "pipeline": line("a", "b"), "restart_policy": policy}
    del loop["pipeline"]["type"]
    files = members("a", "b", tools=[READ, "shared_memory_write"]) | workflows(loop=loop)
    server, cast = await serve(files), Cast(model)
    note = call("shared_memory_write", {"key": "note", "value": "kept", "namespace": "workflow"})
    back = call("publish_restart_request", {"target_stage_id": "a", "reason": "Again"})
    cast.will("a", note, "First.", "Second.")
    cast.will("b", read("note"), read("stage-1-output"), back, "Back.")
    cast.will("b", read("note"), read("stage-1-output"), "Done.")

    assert (await execute(server, "loop")).merged_output == "Done."
    _, note_before, first, _, _, note_after, second = cast.prompts("b")
    assert "kept" in note_before and "kept" not in note_after
    assert "First." in first and "Second." in second


async def test_a_published_event_wakes_its_owners_schedule_once(serve, model):
    spec = line("a", initial_prompt="{{event_topic}}: {{event_text}}")
    schedule = {"cron": "0 0 1 1 *", "enabled": True, "wake_on": ["orders.*"]}
    file = workflow_file("watch", spec, schedule=schedule)
    server, cast = await serve(members("a") | {"workflows/watch.yaml": file}), Cast(model)

    for user, text in (("ada", "Hers"), ("", "One"), ("", "One")):
        message = messaging_pb2.BusMessage(
            id=text, from_agent="a", payload={"value": text.encode()}
        )
        request = messaging_pb2.PublishRequest(topic="orders.new", message=message)
        await server.client.loom.Publish(request, metadata=caller(user))

    assert await eventually(lambda: cast.prompts("a")) == ["orders.new: One"]
