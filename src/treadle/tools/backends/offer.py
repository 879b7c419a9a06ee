"""What a backend of any type gives its agent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.tools.backends.health import Probe
from treadle.tools.backends.sql.pool import Pool


@dataclass(frozen=True)
class Offer:
    methods: list[Callable[..., Any]]  # the main one first
    seconds: float | None = None  # the longest that one takes
    probe: Probe | None = None
    pool: Pool | None = None
