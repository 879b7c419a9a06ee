"""Cutting text into passages. Everything here blocks."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from treadle.core.text import shorten
from treadle.store.documents.holder import Chunk

_BORDERS = (("\n\n",), (". ", ".\n", "? ", "! ", "。"), ("\n",), (" ",))  # the best first
_HEADING_CHARACTERS = 200


class Cutter(Struct, frozen=True):
    size: int
    overlap: int

    def text(self, text: str) -> Iterator[Chunk]:
        line, counted = 1, 0
        for start, piece in self._pieces(text):
            line, counted = line + text.count("\n", counted, start), start
            yield Chunk(piece, _range("line", line, line + piece.count("\n")))

    def section(self, headings: Sequence[str], text: str) -> Iterator[Chunk]:
        """Each passage starts with the headings, which often say what it is about."""
        place = shorten(" > ".join(filter(None, headings)), _HEADING_CHARACTERS)
        for piece in [piece for _, piece in self._pieces(text)] or [""]:
            if whole := f"{place}\n{piece}".strip():
                yield Chunk(whole, place)

    def page(self, number: int, text: str) -> Iterator[Chunk]:
        return (Chunk(piece, f"page {number}") for _, piece in self._pieces(text))

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Chunk]:
        """Each value stands beside its column's name. Only a row that is too long is cut."""
        lines: list[str] = []
        first = size = 0
        for number, row in enumerate(rows, 1):
            cells = zip(columns, row, strict=True)
            line = "; ".join(f"{name}: {cell}" for name, cell in cells if cell is not None)
            line = " ".join(line.split())
            if lines and size + len(line) > self.size:
                yield from self._rows(first, lines)
                lines, size = [], 0
            first, size = first if lines else number, size + len(line) + 1
            lines.append(line)
        yield from self._rows(first, lines)

    def _rows(self, first: int, lines: Sequence[str]) -> Iterator[Chunk]:
        place = _range("row", first, first + len(lines) - 1)
        return (Chunk(piece, place) for _, piece in self._pieces("\n".join(lines)))

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        """Each with where it starts."""
        start, length = 0, len(text.rstrip())
        while start < length:
            end = length if start + self.size >= length else self._end(text, start)
            if piece := text[start:end].lstrip():
                yield end - len(piece), piece.rstrip()
            if end == length:
                return
            back = end - self.overlap
            spaces = [at for gap in " \n" if (at := text.find(gap, back - 1, end)) >= 0]
            start = min(spaces) + 1 if spaces else back

    def _end(self, text: str, start: int) -> int:
        earliest, latest = start + (self.size + self.overlap) // 2, start + self.size
        for borders in _BORDERS:
            found = ((text.rfind(each, earliest, latest), len(each)) for each in borders)
            if ends := [at + length for at, length in found if at >= 0]:
                return max(ends)
        return latest


def _range(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"
