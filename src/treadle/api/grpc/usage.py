"""GetUsage."""

from datetime import date, timedelta

from treadle._proto.treadle.v1 import usage_pb2 as pb
from treadle.api.grpc.calls import Call, page_size
from treadle.core.errors import Code, TreadleError
from treadle.core.units import DAY
from treadle.runtime.engine import Engine
from treadle.store.usage import GROUPS, Total, UsageFilter

_EPOCH = date(1970, 1, 1)


class UsageRpcs:
    def __init__(self, engine: Engine) -> None:
        self._registry, self._store = engine.registry, engine.sessions.store.usage

    async def GetUsage(self, request: pb.GetUsageRequest, call: Call) -> pb.GetUsageResponse:
        if not set(request.by) <= GROUPS.keys():
            raise TreadleError(Code.INVALID_ARGUMENT, f"by takes any of: {', '.join(GROUPS)}.")
        wanted = UsageFilter(
            _day("since", request.since or _EPOCH.isoformat()),
            _day("until", request.until or date.max.isoformat()),
            request.user or (None if request.all_users else call.owner),
            self._registry.id_of(request.agent) if request.agent else None,
            request.model or None,
        )
        limit, offset = page_size(request.limit, request.offset), request.offset
        if request.calls:
            rows = await self._store.calls(wanted, offset, limit + 1)
        else:
            rows = await self._store.totals(wanted, request.by, offset, limit + 1)
        totals = await self._store.totals(wanted)
        return pb.GetUsageResponse(
            rows=[self._row(each, is_call=request.calls) for each in rows[:limit]],
            total=self._row(totals[0], is_call=False) if totals else pb.UsageRow(cost_usd=0),
            next_offset=offset + limit if len(rows) > limit else 0,
        )

    def _row(self, total: Total, *, is_call: bool) -> pb.UsageRow:
        usage = total.usage
        return pb.UsageRow(
            day=(_EPOCH + timedelta(total.at // DAY)).isoformat() if total.at else "",
            user=total.owner,
            agent=total.agent_id and self._registry.name_of(total.agent_id),
            purpose=total.purpose,
            model=total.model,
            at=total.at if is_call else 0,
            calls=total.calls,
            failed_calls=total.failed,
            input_tokens=usage.input,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
            cache_hit_rate=min(usage.cache_read / usage.input, 1) if usage.input else 0,
            cost_usd=None if total.unpriced and not total.cost else total.cost,
            unpriced_calls=total.unpriced,
        )


def _day(field: str, text: str) -> int:
    try:
        return (date.fromisoformat(text) - _EPOCH).days
    except ValueError:
        raise TreadleError(
            Code.INVALID_ARGUMENT, f"{field} is a day, such as 2026-01-31."
        ) from None
