"""Following the server's file, some of whose blocks apply without a restart."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from treadle.core.logs import log
from treadle.core.tasks import in_daemon_thread
from treadle.registry.folder import Content, read_bounded
from treadle.spec.problems import SpecError
from treadle.spec.settings import Settings, load_settings

_LIVE_BLOCKS = ("mcp", "tools", "budget")
_LOOK_SECONDS = 0.25


class LiveSettings:
    def __init__(self, settings: Settings) -> None:
        self.current = settings
        self.error = ""  # why the file as it is now does not apply

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Runs until cancelled. Bytes count once two looks agree, as a cut-off file may parse."""
        applied: Content | None = None
        seen: Content | None = None
        while True:
            before, seen = seen, await in_daemon_thread(self._content)
            # A file that is gone or empty for a moment must not lift every rule.
            if seen and isinstance(seen, bytes) and seen == before != applied:
                fresh = await in_daemon_thread(self._load)
                if await in_daemon_thread(self._content) == seen:
                    applied = seen
                    if self._apply(fresh):
                        on_change()
            await asyncio.sleep(_LOOK_SECONDS)

    def _content(self) -> Content | None:
        file = self.current.file
        return read_bounded(str(file), self.current.spec.limits.file_bytes) if file else None

    def _load(self) -> Settings | SpecError:
        old = self.current
        try:
            return load_settings(old.root, old.data, old.config, old.flags, old.environ)
        except SpecError as error:
            return error

    def _apply(self, fresh: Settings | SpecError) -> bool:
        if isinstance(fresh, SpecError):
            self.error = "\n".join(str(each) for each in fresh.problems if not each.is_warning)
            log.error("the server's file is rejected; the last good one applies", why=self.error)
            return False
        self.error, old = "", self.current
        changed = [name for name, block in fresh.spec if block != getattr(old.spec, name)]
        if waiting := [name for name in changed if name not in _LIVE_BLOCKS]:
            log.warning("these settings apply after a restart", blocks=", ".join(waiting))
        for warning in sorted({*fresh.warnings} - {*old.warnings}):
            log.warning(f"{warning.place}: {warning.message}")
        live = {name: getattr(fresh.spec, name) for name in changed if name in _LIVE_BLOCKS}
        self.current = replace(fresh, spec=old.spec.model_copy(update=live))
        if live:
            log.info("settings reloaded", blocks=", ".join(live))
        return bool(live)
