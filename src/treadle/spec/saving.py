"""Writing a file of the project, so that neither a reader nor a crash finds half of it."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def saving(file: Path, data: bytes, *, mode: int, may_replace: bool = True) -> Iterator[Path]:
    """Blocks. Yields the draft, to be checked. `mode` is for a new file. Raises OSError."""
    status = file.stat() if may_replace and file.exists() else None
    if status:
        file.open("ab").close()  # a rename would get past a file that was made read-only
    descriptor, name = tempfile.mkstemp(dir=file.parent, prefix=".treadle-")
    draft = Path(name)
    try:
        with open(descriptor, "wb") as stream:
            if status:
                os.fchown(descriptor, status.st_uid, status.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode) if status else mode)
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        with _locked(file.parent) as folder:
            yield draft
            (os.replace if may_replace else os.link)(draft, file)
            os.fsync(folder)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    """So that no other worker saves between the check of a draft and its renaming."""
    folder = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # as on NFS, which locks no folder
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(folder)
