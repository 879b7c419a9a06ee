"""The differences between the files of two revisions."""

import difflib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Literal, NamedTuple

from treadle.registry.revisions import Revision
from treadle.spec.decoding import decode
from treadle.spec.limits import Limits
from treadle.spec.problems import SpecError

_MOST_LINES = 10_000  # of a file, as comparing takes quadratic time at worst


class FileDiff(NamedTuple):
    path: str
    change: Literal["added", "removed", "changed"]
    diff: str


def diff_files(before: Revision | None, after: Revision, limits: Limits) -> Iterator[FileDiff]:
    """Blocks. The files that define the agent are compared, whatever each is called."""
    old: Mapping[str, bytes] = {}
    if before:
        is_moved = before.entry not in after.files and after.entry not in before.files
        moved = {before.entry: after.entry} if is_moved else {}
        old = {moved.get(path, path): data for path, data in before.files.items()}
    for path in sorted({*old, *after.files}, key=lambda path: (path != after.entry, path)):
        if old.get(path) != after.files.get(path):
            lines = (_lines(path, files.get(path, b""), limits) for files in (old, after.files))
            yield FileDiff(
                path,
                "added" if path not in old else "changed" if path in after.files else "removed",
                _unified(*lines),
            )


def _lines(path: str, data: bytes, limits: Limits) -> list[str]:
    try:
        return decode(path, data, limits).splitlines()
    except SpecError:
        return data.decode(errors="replace").splitlines()


def _unified(old: list[str], new: list[str]) -> str:
    if max(len(old), len(new)) > _MOST_LINES:
        return f"(It has more than {_MOST_LINES:,} lines, and is not compared.)"
    lines = islice(difflib.unified_diff(old, new, lineterm=""), 2, None)
    return "\n".join(lines) or "(No line differs: only the encoding or the line ends do.)"
