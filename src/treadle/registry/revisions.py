"""A revision: the unexpanded bytes of every file that an agent is made of, under one hash."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec

from treadle.core.agents import AgentStore
from treadle.core.records import digest_of


class _Manifest(msgspec.Struct, frozen=True):
    entry: str
    document: int
    from_rpc: bool
    files: dict[str, str]


@dataclass(frozen=True)
class Revision:
    entry: str  # the file that defines the agent
    document: int  # which of that file's documents does
    from_rpc: bool  # if so, it may expand only the listed variables
    files: Mapping[str, bytes]

    @cached_property
    def digest(self) -> str:
        return digest_of(self._manifest)

    def blobs(self) -> dict[str, bytes]:
        return {digest_of(blob): blob for blob in (*self.files.values(), self._manifest)}

    @cached_property
    def _manifest(self) -> bytes:
        digests = {path: digest_of(self.files[path]) for path in sorted(self.files)}
        return msgspec.json.encode(_Manifest(self.entry, self.document, self.from_rpc, digests))


async def load_revision(store: AgentStore, digest: str) -> Revision:
    manifest = msgspec.json.decode(await store.blob(digest), type=_Manifest)
    files = {path: await store.blob(blob) for path, blob in manifest.files.items()}
    return Revision(manifest.entry, manifest.document, manifest.from_rpc, files)
