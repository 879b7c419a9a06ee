"""What sets a process of `treadle serve --workers` apart from a server that is alone."""

from pathlib import Path

from treadle.spec.settings import Settings

WORKER_VARIABLE = "_TREADLE_WORKER"  # set by the parent, to a number from 1
FOLDER_PREFIX = "worker-"


def is_worker(settings: Settings) -> bool:
    return WORKER_VARIABLE in settings.environ


def whole_data(settings: Settings) -> Path:
    """What --data names. A worker's `settings.data` is its own folder in that."""
    return settings.data.parent if is_worker(settings) else settings.data
