"""A folder with the settings that decide its passages. Agents with equal ones share an index."""

import hashlib
import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from treadle.knowledge.documents.chunking import Cutter
from treadle.spec.documents import DocumentFolderSpec, KnowledgeSpec

_FORMAT = 1  # raise it when files are to be cut anew


@dataclass(frozen=True)
class Source:
    path: str
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    cutter: Cutter
    holder: str

    @classmethod
    def of(cls, folder: DocumentFolderSpec, spec: KnowledgeSpec) -> Self:
        include, exclude = (tuple(sorted({*each})) for each in (folder.include, folder.exclude))
        cutter = Cutter(spec.passage_characters, spec.overlap)
        return cls(posixpath.normpath(folder.path), include, exclude, cutter, spec.index)

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{_FORMAT} {self!a}".encode()).hexdigest()[:32]

    @cached_property
    def label(self) -> str:
        """Users see it, and need not know where the server keeps its files."""
        is_elsewhere = self.path.startswith(("/", "~", "../"))
        return posixpath.basename(self.path) if is_elsewhere else self.path

    def shown(self, path: str) -> str:
        return (path or ".") if self.label == "." else f"{self.label}/{path}".rstrip("/")
