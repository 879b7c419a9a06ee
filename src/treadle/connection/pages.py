"""Whole lists, which the server hands out in pages cut by count or by bytes."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

Page = TypeVar("Page")
PAGE_SIZE = 500  # the most that the server gives


async def paged(
    rpc: Callable[[Any], Awaitable[Page]], request: Any, field: str, limit: int = 0
) -> tuple[list[Any], Page]:
    """The items in the replies' `field`, up to a `limit` other than 0, and the last reply."""
    found: dict[object, Any] = {}
    while True:
        if hasattr(request, "limit"):
            request.limit = min(limit - len(found), PAGE_SIZE) if limit else PAGE_SIZE
        page = await rpc(request)
        items = getattr(page, field)
        for item in items:  # by id, as a new item shifts the later pages
            has_id = getattr(item, "id", None)
            found[(getattr(item, "user", ""), item.id) if has_id else len(found)] = item
        if 0 < limit <= len(found) or not _turn(request, page, len(items)):
            return list(found.values()), page


def _turn(request: Any, page: Any, count: int) -> bool:
    """Aims the request at the next page, and returns whether there is one."""
    for cursor in ("offset", "page_token", "before"):
        if (following := getattr(page, f"next_{cursor}", None)) is not None:
            setattr(request, cursor, following)
            return bool(following)
    request.offset += count
    return bool(count) and request.offset < getattr(page, "total_count", request.offset + 1)
