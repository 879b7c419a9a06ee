"""What a backend of any type gives its agent."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from treadle.tools.backends.health import Probe
from treadle.tools.backends.sql.pool import Pool


class Offer(Struct, frozen=True):
    methods: list[Callable[..., Any]]  # the main one first
    seconds: float | None = None  # the longest that one takes
    probe: Probe | None = None
    pool: Pool | None = None
