"""Running the calls of one model reply."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from treadle.context.stubs import OversizeStub
from treadle.core.entries import RETRIEVAL_TOOLS, Briefed, ToolResult
from treadle.core.model import ToolCall
from treadle.core.tasks import cancel_or_abandon, in_daemon_thread
from treadle.core.text import clip_bytes
from treadle.core.tool import Tool, identity_of
from treadle.runtime.session import with_stub
from treadle.runtime.tooling.tool_call import PlannedCall, Workshop
from treadle.runtime.weighing import stub_if_over

Twins = list[ToolCall]  # identical calls, of which only the first runs
_Done = tuple[ToolResult, OversizeStub | None, Briefed | None]


class ToolRunner(Struct, frozen=True):
    shop: Workshop
    max_stored_bytes: int
    max_shown_tokens: int

    async def run(self, calls: Sequence[ToolCall]) -> None:
        """A start is committed before its tool runs, and each result as it arrives."""
        shop = self.shop
        for batch in _batches(shop.tools, calls, shop.policy.server.executor.concurrent_limit):
            plans = [(PlannedCall(shop, twins[0]), twins) for twins in batch]
            await shop.session.append(shop.turn, *(e for plan, _ in plans for e in plan.opening))
            running = {asyncio.create_task(self._result(plan)): twins for plan, twins in plans}
            try:
                while running:
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    await self._commit_finished(running)
            except asyncio.CancelledError:
                for task in running:  # first, so that no waiting call starts meanwhile
                    task.cancel()
                await self._commit_finished(running)
                raise
            finally:
                await cancel_or_abandon(running)

    async def _commit_finished(self, running: dict[asyncio.Task[_Done], Twins]) -> None:
        drafts = []
        for task in [task for task in running if task.done()]:
            (_, *twins), (result, stub, briefed) = running.pop(task), task.result()
            copies = (replace(result, call_id=call.id, cost=0.0) for call in twins)
            drafts += [with_stub(each, stub) for each in (result, *copies)]
            drafts += [briefed] if briefed else []
        await self.shop.session.append(self.shop.turn, *drafts)

    async def _result(self, plan: PlannedCall) -> _Done:
        (result, briefed), agent = await plan.result(), self.shop.agent
        text, budget, limit = result.text, agent.budget, self.max_shown_tokens
        if len(text) * 4 > self.max_stored_bytes:
            text = await in_daemon_thread(lambda: _storable(result.text, self.max_stored_bytes))
            result = replace(result, text=text)
        if result.name in RETRIEVAL_TOOLS:  # bounded already; a stub would only be asked for again
            return result, None, briefed
        if result.name in agent.spec.memory.keep_whole:
            stub = await stub_if_over(text, limit, None, budget.result)
        else:
            stub = await stub_if_over(
                text, min(limit, budget.result), budget.result_bytes, budget.result
            )
        return result, stub, briefed


def _batches(
    tools: Mapping[str, Tool], calls: Sequence[ToolCall], most: int | None
) -> Iterator[list[Twins]]:
    """What may run together. A sequential call may change what its twin would find."""
    batch: dict[tuple[str, str], Twins] = {}
    for call in calls:
        is_alone = call.name in tools and tools[call.name].contract.sequential
        identity = identity_of(call)
        if batch and (is_alone or (len(batch) == most and identity not in batch)):
            yield list(batch.values())
            batch = {}
        if is_alone:
            yield [[call]]
        else:
            batch.setdefault(identity, []).append(call)
    if batch:
        yield list(batch.values())


def _storable(text: str, limit: int) -> str:
    if len(kept := clip_bytes(text, limit)) == len(text):
        return text
    return f"{kept}\n[The rest is beyond the server's limits.tool_result_bytes, and is lost.]"
