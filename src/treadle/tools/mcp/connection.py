"""Staying connected to one server, with one set of settings."""

import asyncio
import importlib
import random
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from treadle.core.logs import log, log_bug
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.core.tool import OutcomeUnknown, ToolError, ToolFault
from treadle.spec.mcp import McpServerSpec
from treadle.spec.settings import Settings
from treadle.tools.mcp.failures import LinkFailed, NotDelivered
from treadle.tools.mcp.listing import Listing

if TYPE_CHECKING:
    from treadle.tools.mcp.link import Link

_FIRST_PAUSE, _SHORT_PAUSE, _LONGEST_PAUSE = 0.1, 1.0, 30.0
_STEADY_SECONDS = 10  # connected for this long, its earlier failures are forgotten
_LOOK_SECONDS, _LOOK_GAP_SECONDS = 30, 0.2
_PATIENCE_SECONDS = 10  # of turns that can do without it
_DRAIN_SECONDS = 120
_NOTHING = Listing()


class Connection:
    def __init__(self, name: str, spec: McpServerSpec, settings: Settings) -> None:
        self.name, self.spec, self._settings = name, spec, settings
        self.listing = _NOTHING  # empty unless connected
        self.error = "it is still starting"  # empty while connected
        self.capabilities: list[str] = []
        self._link: Link | None = None
        self._since = time.monotonic()  # when it last came up or went down
        self._pause = _FIRST_PAUSE
        self._is_returning = False  # the last attempt had connected
        self._settled = asyncio.Event()  # clear while an attempt is worth waiting for
        self._retired = asyncio.Event()

    @property
    def uptime(self) -> float:
        return 0 if self.error else time.monotonic() - self._since

    async def run(self) -> None:
        """Until it is cancelled, or is retired and its calls have ended."""
        task = asyncio.create_task(self._stay_connected())
        try:
            await self._retired.wait()
            if link := self._link:
                await _within(self.spec.timeout_seconds or _DRAIN_SECONDS, link.idle)
        finally:
            await cancel_and_wait([task])
            self._link, self.listing, self.error = None, _NOTHING, "it was stopped"
            self._settled.set()

    def retire(self) -> None:
        self._retired.set()

    async def settle(self, *, briefly: bool = False) -> None:
        """Waits for a first attempt or a quick reconnection, not for a server that stays down."""
        if self._link and self._link.lost:
            self._went_down(self._link.lost)
        if not self._settled.is_set():
            patience = self._since + _PATIENCE_SECONDS - time.monotonic()
            await _within(patience if briefly else None, self._settled)

    async def check(self, seconds: float) -> str:
        """Why the server does not answer now, if it does not."""
        if not (link := self._link):
            return self.error
        try:
            async with asyncio.timeout(seconds):
                await link.list_tools()
        except TimeoutError:
            return f"it did not answer within {seconds:g} s"
        except LinkFailed as failure:
            return str(failure)
        finally:
            link.needs_look.set()
        return ""

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """Raises ToolError."""
        seconds, why = self.spec.timeout_seconds, ""
        for _ in range(2):
            await self.settle()
            if not (link := self._link):
                break
            if tool not in self.listing.tools:
                raise ToolError(f'The MCP server "{self.name}" no longer has the tool "{tool}".')
            try:
                async with asyncio.timeout(seconds):
                    return await link.call(tool, arguments)
            except NotDelivered as failure:
                why = str(failure)
            except TimeoutError:
                raise OutcomeUnknown(
                    f'The call may have taken effect, but the MCP server "{self.name}" '
                    f"did not answer within {seconds:g} s."
                ) from None
        raise ToolFault(f'The MCP server "{self.name}" is not connected: {self.error or why}.')

    async def _stay_connected(self) -> None:
        await in_daemon_thread(lambda: importlib.import_module("treadle.tools.mcp.link"))
        logged = ""
        while True:
            try:
                await self._connect_and_watch()
            except LinkFailed as failure:
                why = str(failure)
            except TimeoutError:
                why = f"it did not answer within {self.spec.connection_timeout_seconds:g} s"
            except Exception as error:
                log_bug("an MCP connection failed", error)
                why = "a bug in Treadle ended the connection"
            if self._link:
                self._went_down(why)
            elif not self._is_returning:
                self.error = why
                self._settled.set()
            if why != logged or self._is_returning:
                log.warning("an MCP server is not connected", server=self.name, why=why)
            logged = why
            await asyncio.sleep(self._pause * random.uniform(0.8, 1))
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    async def _connect_and_watch(self) -> None:
        """Ends only by raising."""
        from treadle.tools.mcp.link import open_link

        self._is_returning = False
        async with (
            asyncio.timeout(self.spec.connection_timeout_seconds) as deadline,
            open_link(self.spec, self._settings) as link,
        ):
            self.listing = await link.list_tools()
            deadline.reschedule(None)
            self._link, self.error, self._since = link, "", time.monotonic()
            self.capabilities = link.capabilities
            self._settled.set()
            log.info("an MCP server is connected", server=self.name, tools=len(self.listing.tools))
            await self._watch(link)
            self._went_down(link.lost)
            await _within(_SHORT_PAUSE, link.idle)  # other calls may be about to learn their fate
        raise LinkFailed(link.lost)

    async def _watch(self, link: "Link") -> None:
        """Listing the tools doubles as a ping, which newer protocols do not have."""
        seconds = self.spec.connection_timeout_seconds
        while not link.lost:
            await _within(_LOOK_SECONDS, link.needs_look)
            link.needs_look.clear()
            try:
                async with asyncio.timeout(seconds):
                    listing = _NOTHING if link.lost else await link.list_tools()
            except LinkFailed as failure:
                # A server that is only busy, or limits its rate, keeps its running calls.
                await _within(_SHORT_PAUSE, link.idle)
                if link.idle.is_set() or link.is_suspect:
                    link.lose(str(failure))
            except TimeoutError:
                if link.idle.is_set() or link.is_suspect:
                    link.lose(f"it stopped answering for {seconds:g} s")
            else:
                if not link.lost:
                    self.listing = listing
                    await asyncio.sleep(_LOOK_GAP_SECONDS)

    def _went_down(self, why: str) -> None:
        if not self._link:
            return
        if self.uptime > _STEADY_SECONDS:
            self._pause = _FIRST_PAUSE
        self._link, self.listing, self.error = None, _NOTHING, why
        self._since, self._is_returning = time.monotonic(), True
        if self._pause <= _SHORT_PAUSE:
            self._settled.clear()


async def _within(seconds: float | None, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
