"""Writing a file of the project, so that neither a reader nor a crash finds half of it."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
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
        yield draft
        (os.replace if may_replace else os.link)(draft, file)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
