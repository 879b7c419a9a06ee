"""Writing files without harming the ones that are there."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from treadle.cli.output import CommandError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal into a message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """Has mode 0600, and takes the place of an older file only once it is whole."""
    import tempfile  # which takes a twentieth of a command's time

    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=".treadle-")
        try:
            with open(descriptor, "wb") as stream:
                yield stream
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)


def save_tree(folder: Path, files: Mapping[str, bytes], *, force: bool) -> None:
    """Checks every file before it writes the first."""
    root, changed = Path(os.path.realpath(folder)), {}
    for name, content in files.items():
        target = Path(os.path.realpath(root / name))
        if not target.is_relative_to(root):
            raise CommandError(f"{name} would land outside {folder}. Nothing was written.")
        with writing(folder / name):
            if target.is_file() and target.read_bytes() == content:
                continue
            if target.exists() and not force:
                raise CommandError(
                    f"{folder / name} exists and differs. Nothing was written; --force replaces it."
                )
        changed[target] = content
    for target, content in changed.items():
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
