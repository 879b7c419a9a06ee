"""Which schedules a caller can reach. Any other looks exactly like a missing one."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from google.protobuf.message import Message

from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_size
from treadle.core.errors import Code, TreadleError
from treadle.core.schedules import Schedule
from treadle.runtime.engine import Engine
from treadle.teams.schedules.keeper import ScheduleKeeper

M = TypeVar("M", bound=Message)


class ScheduleAccess:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.keeper = engine, engine.knowledge.keeper(ScheduleKeeper)

    async def ready(self) -> None:
        if not self._engine.spec.scheduler.enabled:
            message = "The scheduler is off. Remove `scheduler.enabled: false` from the settings."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        await self.keeper.in_files.synced()

    async def find(self, call: Call, reference: str) -> Schedule:
        """By its id, or by the name of its workflow."""
        await self.ready()
        if not reference:
            raise TreadleError(Code.INVALID_ARGUMENT, "Give a schedule's id.")
        store = self.keeper.store
        if (exact := await store.get(reference)) and _reaches(call, exact):
            found = [exact]
        else:
            listed = store.each(call.owner, every_file=call.caller.has("operator"))
            found = [s async for s in listed if s.workflow == reference and _reaches(call, s)]
        if len(found) > 1:
            message = f"That workflow has several schedules: {', '.join(s.id for s in found)}."
            raise TreadleError(Code.INVALID_ARGUMENT, f"{message} Give one id.")
        if not found:
            raise missing(reference)
        call.target = f"schedule={found[0].id[-8:]}"  # the rest is a name that a user chose
        return found[0]

    async def page(
        self,
        call: Call,
        describe: Callable[[Schedule], Awaitable[M]],
        size: int,
        token: str,
        *,
        all_users: bool = False,
        active_only: bool = False,
    ) -> tuple[list[M], str]:
        """And the token of the next page."""
        await self.ready()
        limit, owner = page_size(size, 0), call.everyone_if(all_users, "operator")
        page, room = list[M](), REPLY_BYTES
        listed = self.keeper.store.each(owner, every_file=call.caller.has("operator"), after=token)
        async for schedule in listed:
            if _may_use(call, schedule) and (schedule.is_active or not active_only):
                room -= (message := await describe(schedule)).ByteSize() + 8
                if page and (len(page) == limit or room < 0):
                    return page, token
                page.append(message)
                token = schedule.id
        return page, ""


def missing(reference: str) -> TreadleError:
    message = f'There is no schedule "{reference[:200]}". `treadle schedules` lists them.'
    return TreadleError(Code.NOT_FOUND, message)


def _reaches(call: Call, schedule: Schedule) -> bool:
    is_shown = schedule.owner == call.owner or (schedule.source and call.caller.has("operator"))
    return bool(is_shown) and _may_use(call, schedule)


def _may_use(call: Call, schedule: Schedule) -> bool:
    return all(map(call.caller.may_use, schedule.agents))
