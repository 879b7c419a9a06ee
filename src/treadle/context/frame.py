"""The stable start of every request: ROM, kernel and settings, stored once under their hashes."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

import msgspec

from treadle.context.render import RENDERER, without_stamp
from treadle.context.tokens import Weight
from treadle.core.model import Message, ModelRequest, ModelSettings, ToolSchema
from treadle.core.records import digest_of

_TOOL_TOKENS, _REQUEST_TOKENS = 10, 8  # what providers put around each


class _Manifest(msgspec.Struct, frozen=True):
    rom: str
    tools: str
    settings: str
    renderer: int
    stamps: bool
    window: int


class Frame:
    def __init__(
        self,
        rom: str,
        tools: Iterable[ToolSchema],
        settings: ModelSettings,
        window: int,
        *,
        stamps: bool,
    ) -> None:
        self.rom, self.settings, self.window, self.stamps = rom, settings, window, stamps
        self.tools = tuple(sorted(tools, key=lambda schema: schema.name))
        parts = rom.encode(), msgspec.json.encode(self.tools), msgspec.json.encode(settings)
        rom_hash, tools_hash, settings_hash = map(digest_of, parts)
        manifest = msgspec.json.encode(
            _Manifest(rom_hash, tools_hash, settings_hash, RENDERER, stamps, window)
        )
        self.digest = digest_of(manifest)
        self.blobs = {digest_of(blob): blob for blob in (*parts, manifest)}
        kernel = parts[1].decode() if self.tools else ""
        self.weight = Weight(rom, kernel, overhead=_REQUEST_TOKENS + _TOOL_TOKENS * len(self.tools))

    def with_tools(self, tools: Iterable[ToolSchema], must_call: str = "") -> "Frame":
        settings = msgspec.structs.replace(self.settings, must_call=must_call)
        return Frame(self.rom, tools, settings, self.window, stamps=self.stamps)

    def request(
        self, l2: str, messages: Sequence[Message], *, watched: bool, intact_from: int = 0
    ) -> ModelRequest:
        # One system text, as many chat templates take no second one.
        system = f"{self.rom}\n\n{l2}".lstrip() if l2 else self.rom
        shown = messages if self.stamps else list(map(without_stamp, messages))
        return ModelRequest(
            self.settings,
            system,
            shown,
            self.tools,
            watched,
            self.window,
            self.digest[:32],
            intact_from,
        )


async def load_frame(digest: str, blob: Callable[[str], Awaitable[bytes]]) -> Frame:
    manifest = msgspec.json.decode(await blob(digest), type=_Manifest)
    return Frame(
        (await blob(manifest.rom)).decode(),
        msgspec.json.decode(await blob(manifest.tools), type=list[ToolSchema]),
        msgspec.json.decode(await blob(manifest.settings), type=ModelSettings),
        manifest.window,
        stamps=manifest.stamps,
    )
