"""Keeping a caller to the agents that its key allows."""

from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.runtime.engine import Engine


async def agent_for(engine: Engine, call: Call, reference: str, session_id: str = "") -> str:
    """What to pass on as the agent. Raises TreadleError if the caller may not use it.

    For a limited caller it is never empty, so that no later default can lead elsewhere.
    """
    allowed, registry = call.caller.agents, engine.registry
    if not allowed:
        return reference
    if not reference and session_id:
        record = await engine.sessions.store.get(call.session(session_id))
        reference = record.agent_id if record else ""
    name = registry.name_of(reference) or (allowed[0] if len(allowed) == 1 else "default")
    if name not in allowed:
        message = f"This token may use only these agents: {', '.join(allowed)}. Name one."
        raise TreadleError(Code.PERMISSION_DENIED, message)
    if not any(slot.name == name for slot in registry.listed()):  # with no hint at the others
        raise TreadleError(Code.NOT_FOUND, f'There is no agent "{name}".')
    return name
