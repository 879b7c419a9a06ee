"""One call of a tool that hands work on."""

from dataclasses import replace

from msgspec import Struct

from treadle.core.entries import Spawned, Stepped
from treadle.core.records import SessionKey
from treadle.core.tool import ToolContext, ToolError
from treadle.runtime.engine import Engine
from treadle.runtime.models.budgets import REFUSALS
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn
from treadle.spec.delegation import DelegateSpec, EphemeralAgentSpec
from treadle.teams.delegation.menu import Target, name_of
from treadle.teams.delegation.roster import Roster
from treadle.teams.errands import Errand, run_errand, seat_of


class Handing(Struct, frozen=True):
    engine: Engine
    session: Session
    turn: Turn
    caller: ToolContext
    roster: Roster

    async def read_roster(self) -> Roster:
        await self.roster.catch_up(self.engine.sessions.store, self.session)
        return self.roster

    async def spawn(self, target: Target, *, any_will_do: bool = False) -> Spawned:
        if isinstance(target, DelegateSpec):
            await self.engine.registry.ready(target.agent, self.turn.session, hints=False)
        elif self.turn.question.role:
            raise ToolError("spawn_limit: an agent that plays a role spawns no other.")
        most = None if isinstance(target, DelegateSpec) else target.max_spawns
        store, key = self.engine.sessions.store, self.caller.idempotency_key
        return await self.roster.spawn(
            store, self.turn, name_of(target), key, most, any_will_do=any_will_do
        )

    async def ask(self, target: Target, prompt: str, spawned: Spawned | None = None) -> str:
        """Raises ToolError unless the other agent finished its work."""
        errand, steps = self._errand(target, prompt, spawned), self.turn.progress.steps
        who = spawned.id if spawned else name_of(target)
        is_new = errand.step not in steps.open and errand.step not in steps.ended
        if spawned and is_new and who in self.roster.despawned:
            raise ToolError(f'despawned: "{who}" takes no more tasks. Spawn another.')
        if isinstance(target, DelegateSpec) or (limit := target.cost_limit_usd) is None:
            return _answer_in(await run_errand(self.engine, self.session, self.turn, errand), who)
        done = await self._within(limit, target, errand)
        if done.error and done.error.cause in REFUSALS:
            raise ToolError(
                f'cost_limit: "{who}" was stopped. Its role may spend ${limit:g} in this '
                f"conversation (cost_limit_usd), and other budgets hold too. {done.error.error}"
            )
        return _answer_in(done, who)

    async def cost_of(self, target: Target, spawned: Spawned) -> float:
        """From its own session, which has also what a crash kept from reaching this one."""
        seat = seat_of(self.session, self.turn, self._errand(target, "", spawned))
        record = await self.engine.sessions.store.get(SessionKey(self.session.key.owner, seat))
        return record.cost if record else 0.0

    async def _within(self, limit: float, policy: EphemeralAgentSpec, errand: Errand) -> Stepped:
        """One task of the role at a time, each with what the others have left."""
        async with self.roster.purses[policy.role]:
            for child in list(self.turn.children.values()):  # which a restart has brought back
                if child.question.role == policy.role:
                    await child.wait()
            spent = [await self.cost_of(policy, each) for each in self.roster.of(policy.role)]
            errand = replace(errand, max_cost=max(limit - sum(spent), 0))
            return await run_errand(self.engine, self.session, self.turn, errand)

    def _errand(self, target: Target, prompt: str, spawned: Spawned | None) -> Errand:
        ledger, call_id = self.turn.progress.tools, self.caller.call_id
        # A model may use one id for calls in several replies.
        step = f"task-{ledger.reply_seq}.{list(ledger.calls).index(call_id) + 1}"
        seat = spawned.id if spawned else ""
        errand = Errand(step, "", prompt, seat, is_seat_kept=bool(seat), call_id=call_id)
        if isinstance(target, DelegateSpec):
            return replace(
                errand,
                agent=target.agent,
                only_tools=target.tools,
                max_rounds=target.max_turns,
                timeout_seconds=target.timeout_seconds,
            )
        started = self.turn.progress.started
        assert started is not None
        return replace(
            errand,
            agent=started.agent_id,
            revision=started.revision,
            role=target.role,
            only_tools=target.template.tools.names,
        )


def _answer_in(done: Stepped, who: str) -> str:
    if done.error:
        raise ToolError(f'task_failed: "{who}" gave no answer. {done.error.error}')
    if done.is_capped:
        raise ToolError(
            f'task_unfinished: "{who}" reached its limit of calls before it was done. Do not take '
            f"this for a result. Its last words were:\n{done.text}"
        )
    if not done.text.strip():
        raise ToolError(f'task_failed: the answer of "{who}" was empty.')
    return done.text
