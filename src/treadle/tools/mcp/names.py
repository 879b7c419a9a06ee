"""Tool names that every provider accepts."""

import hashlib
import re
from collections.abc import Collection

from msgspec import Struct

_SAFE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class Namer(Struct, frozen=True):
    """Knows only what the agent's file says, so no name depends on which servers are up."""

    server: str
    neighbours: Collection[str] = ()  # the agent's other servers
    taken: Collection[str] = ()  # by the agent's other tools

    def name(self, tool: str) -> str:
        plain = f"{self.server}_{tool}"
        # git:hub_search and git_hub:search would meet. The server with the longer name keeps it.
        is_claimed = plain in self.taken or any(
            len(other) > len(self.server) and plain.startswith(f"{other}_")
            for other in self.neighbours
        )
        if _SAFE.fullmatch(plain) and not is_claimed:
            return plain
        stem = _UNSAFE.sub("_", f"{self.server[:24]}_{tool}")
        stem = stem if _SAFE.match(stem) else f"_{stem}"
        digest = hashlib.sha256(f"{self.server}\0{tool}".encode()).hexdigest()
        return f"{stem[:55]}_{digest[:8]}"
