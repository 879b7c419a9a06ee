"""The tools of topics and shared memory, which any agent can list."""

import json
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import ToolContext, ToolError
from treadle.knowledge.faculty import told_to_model
from treadle.knowledge.scene import scene_of
from treadle.store.messaging.shared import Space, Write
from treadle.store.messaging.topics import Published
from treadle.teams.errands import live_turn
from treadle.teams.messaging import queries
from treadle.teams.messaging.memory import OF_A_RUN
from treadle.tools.function import tool

if TYPE_CHECKING:
    from treadle.teams.messaging.keeper import MessagingKeeper

Namespace = Literal["global", "workflow", "swarm", "session", "agent"]
MEMORY_TOOLS = ("shared_memory_write", "shared_memory_read", "top_n_query", "group_by_query")


def as_labels(metadata: dict[str, Any] | None) -> dict[str, str]:
    return {key: _as_text(value) for key, value in (metadata or {}).items()}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Tools:
    def __init__(self, keeper: "MessagingKeeper") -> None:
        self._keeper = keeper

    @tool(idempotent=True, sequential=True)
    async def publish(
        self,
        caller: ToolContext,
        topic: str,
        message: Annotated[str, Field(min_length=1)],
        metadata: dict[str, Any] | None = None,
    ) -> str:
        """Publish a message on one of the user's topics, to whoever listens there."""
        key, data, labels = f"msg_{caller.idempotency_key}", message.encode(), as_labels(metadata)
        with told_to_model():
            published = Published(key, topic, caller.agent, time.time(), data, labels)
            _, turn = await live_turn(self._keeper.engine, scene_of(caller))
            outermost = [turn, *turn.ancestors()][-1].question.key
            await self._keeper.bus.publish(caller.user, published, turn_key=outermost)
        return f'Published on "{topic}".'

    @tool(idempotent=True, sequential=True)
    async def shared_memory_write(
        self,
        caller: ToolContext,
        key: str,
        value: str | list[Any] | dict[str, Any] | int | float | bool,
        namespace: Namespace = "global",
        metadata: dict[str, Any] | None = None,
        expected_version: Annotated[int, Field(ge=0)] | None = None,
    ) -> dict[str, Any]:
        """Store a value for other agents to read.

        Args:
            namespace: `global` lasts, for all agents of this user. `agent` lasts, for you alone.
                The others are for the agents of this run, and no later one.
            expected_version: Write only if the key still has this version; 0 if it must be new.
        """
        receipt = scene_of(caller).session.number, caller.idempotency_key
        data, labels = _as_text(value).encode(), as_labels(metadata)
        with told_to_model():
            write = Write(key, data, caller.agent, labels, expected_version, receipt)
            version = await self._keeper.memory.put(await self._space(caller, namespace), write)
        return {"key": key, "version": version}

    @tool(read_only=True)
    async def shared_memory_read(
        self, caller: ToolContext, key: str, namespace: Namespace = "global"
    ) -> dict[str, Any]:
        """Read a value from shared memory, with its version."""
        with told_to_model():
            found = await self._keeper.memory.get(await self._space(caller, namespace), key)
        if found is None:
            return {"found": False, "version": 0}
        about = {"found": True, "version": found.version, "updated_by": found.updated_by}
        labels = {"metadata": found.metadata} if found.metadata else {}
        return {**about, **labels, "value": found.value.decode(errors="backslashreplace")}

    @tool(read_only=True)
    async def top_n_query(
        self,
        caller: ToolContext,
        source_key: str,
        n: Annotated[int, Field(ge=1, le=queries.MOST_ROWS)],
        sort_by: str,
        direction: Literal["desc", "asc"] = "desc",
        namespace: Namespace = "workflow",
    ) -> dict[str, Any]:
        """The first rows, by one column, of a JSON list of objects in shared memory."""
        data = await self._source(caller, source_key, namespace)
        return await in_daemon_thread(lambda: queries.top(data, n, sort_by, direction == "desc"))

    @tool(read_only=True)
    async def group_by_query(
        self,
        caller: ToolContext,
        source_key: str,
        group_by: Annotated[list[str], Field(min_length=1, max_length=10)] | str,
        aggregates: Annotated[list[queries.Aggregate], Field(max_length=20)] | None = None,
        namespace: Namespace = "workflow",
    ) -> dict[str, Any]:
        """Group a JSON list of objects in shared memory, and count or sum up each group."""
        data = await self._source(caller, source_key, namespace)
        columns = [group_by] if isinstance(group_by, str) else group_by
        return await in_daemon_thread(lambda: queries.grouped(data, columns, aggregates or []))

    async def _source(self, caller: ToolContext, key: str, namespace: str) -> bytes:
        with told_to_model():
            found = await self._keeper.memory.get(await self._space(caller, namespace), key)
        if found is None:
            raise ToolError(f'not_found: the namespace "{namespace}" has no key "{key}".')
        return found.value

    async def _space(self, caller: ToolContext, namespace: str) -> Space:
        if namespace not in OF_A_RUN:
            return Space(caller.user, 0, namespace, caller.agent if namespace == "agent" else "")
        scene = scene_of(caller)
        above, own = scene.question.parent, (scene.session.number, scene.progress.turn)
        root, turn = (above.root, above.root_turn) if above else own
        run = await self._keeper.memory.run_of(caller.user, root, turn)
        return Space(caller.user, run, namespace)
