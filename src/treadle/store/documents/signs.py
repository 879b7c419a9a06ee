"""The signs of a corpus's vectors, in memory: decrypting them all for each search is too slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_COMPARED = 4_000


class Signs:
    """Never changed, so threads can share one. Everything here blocks."""

    def __init__(self, ids: Any, words: Any) -> None:
        self._ids, self._words = ids, words  # a column of 64-bit words for each id

    @classmethod
    def of(cls, rows: Sequence[tuple[int, bytes]]) -> "Signs":
        """Of at least one row."""
        ids, signs = zip(*rows, strict=True)
        return cls(np.array(ids, np.int64), _words(b"".join(signs), len(ids)))

    def __len__(self) -> int:
        return len(self._ids)

    def joined(self, rows: Sequence[tuple[int, bytes]]) -> "Signs":
        more = Signs.of(rows)
        return Signs(np.append(self._ids, more._ids), np.hstack([self._words, more._words]))

    def without(self, spans: Sequence[tuple[int, int]]) -> "Signs":
        """They must not overlap."""
        borders = sorted(end for first, last in spans for end in (first, last + 1))
        kept = np.searchsorted(borders, self._ids, side="right") % 2 == 0
        return Signs(self._ids[kept], np.ascontiguousarray(self._words[:, kept]))

    def nearest(self, vector: bytes, span: tuple[int, int]) -> tuple[list[int], bool]:
        """The likeliest first, and whether they are all that the span has."""
        numbers = np.frombuffer(vector, "<f4")
        asked = _words(np.packbits(numbers > 0, bitorder="little").tobytes(), 1)
        near = np.flatnonzero((self._ids >= span[0]) & (self._ids <= span[1]))
        if not (are_all := len(near) <= _COMPARED):
            distances = np.zeros(len(self), np.uint16)
            for words, word in zip(self._words, asked, strict=True):
                distances += np.bitwise_count(words ^ word)
            near = near[np.argpartition(distances[near], _COMPARED)[:_COMPARED]]
        # The query's own numbers tell these apart better than its signs do.
        packed = np.ascontiguousarray(self._words[:, near].T).view(np.uint8)
        bits = np.unpackbits(packed, axis=1, count=len(numbers), bitorder="little")
        order = np.argsort(-np.einsum("ij,j->i", bits, numbers))
        return self._ids[near[order]].tolist(), are_all


def _words(signs: bytes, count: int) -> Any:
    rows = np.frombuffer(signs, np.uint8).reshape(count, -1)
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 8))).view(np.uint64).T.copy()
