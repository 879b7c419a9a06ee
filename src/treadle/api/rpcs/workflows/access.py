"""Which workflow a request means, if its caller may run it."""

from treadle._proto.loom.v1.workflow_pattern_pb2 import WorkflowPattern
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.workflows.pattern import to_inline
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.teams.runs import Runs


async def inline_for(engine: Engine, call: Call, pattern: WorkflowPattern) -> str:
    """Raises TreadleError unless it is valid, and the caller may use each of its agents."""
    inline = await in_daemon_thread(lambda: to_inline(pattern))
    workflow, warnings = await Runs(engine).read(inline)
    for member in workflow.members:
        await agent_for(engine, call, member)
    for warning in warnings[:5]:
        call.warn(shorten(warning, 200).encode("ascii", "replace").decode())
    return inline


async def saved_for(engine: Engine, call: Call, reference: str) -> str:
    """The id of a workflow that the caller may run. Its members need no leave of their own."""
    if not reference:
        raise TreadleError(Code.INVALID_ARGUMENT, "Name a workflow, or give its pattern.")
    try:
        slot = Runs(engine).named(reference)
    except TreadleError:
        await agent_for(engine, call, reference)  # so that a limited key learns no names
        raise
    await agent_for(engine, call, slot.name)
    return slot.id
