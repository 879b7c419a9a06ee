"""Priorities and categories from free text, as models and skill files write them."""

from treadle.store.tasks.records import CATEGORIES, PRIORITIES

_PRIORITIES = {
    **{name: name for name in PRIORITIES},
    **{f"{p}{rank}": name for rank, name in enumerate(PRIORITIES) for p in ("p", "")},
    "urgent": "critical",
    "highest": "critical",
    "normal": "medium",
    "lowest": "backlog",
}


def priority_of(text: str) -> str:
    """P0 is critical and P4 is backlog. Anything unknown is medium."""
    return _PRIORITIES.get(text.strip().lower().removeprefix("task_priority_"), "medium")


def category_of(text: str) -> str:
    """Anything unknown is "other"."""
    name = text.strip().lower().removeprefix("task_category_")
    return name if name in ("", *CATEGORIES) else "other"
