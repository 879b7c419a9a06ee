"""Which files of this machine a backend may open. Everything here blocks."""

import os
from pathlib import Path

from msgspec import Struct

from treadle.tools.files.guard import Guard, links_on_the_way, real


class Unusable(Exception):
    """The message goes on from "the file", and never quotes the path."""


class Missing(Unusable):
    def __init__(self) -> None:
        super().__init__("does not exist. Paths are relative to the project folder (--dir)")


class LocalFiles(Struct, frozen=True):
    guard: Guard
    only_project: bool

    @property
    def root(self) -> Path:
        return self.guard.root

    def find(self, written: str) -> Path:
        """Ask before each use: a link can be pointed elsewhere. Raises Unusable."""
        if "\0" in written:
            raise Unusable("has a name that is not valid")
        given = self.root / os.path.expanduser(written)
        path, secrets = real(given), self.guard.secrets()
        exists = os.path.isfile(path)
        if secrets.hold(path) or (exists and secrets.are_linked_to(path.stat())):
            raise Unusable("is private to the server, and no backend may open it")
        if self.only_project and not path.is_relative_to(real(self.root)):
            raise Unusable("is outside the project folder, where an agent sent by RPC may not read")
        if any(map(self.guard.code_can_replace, links_on_the_way(given))):
            raise Unusable("lies behind a link that an agent's code can change. Give its real path")
        if not exists:
            raise Missing
        return path
