"""File events. Each only means "look again", and polling covers the ones that never come."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from treadle.core.logs import log
from treadle.registry.folder import DEFINITION_FOLDERS
from treadle.spec.library import PATTERNS, SKILLS

_MAX_WATCHES = 16  # each costs two threads and one of the user's inotify instances
# Not opening and closing, which our own reads cause.
_CHANGES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
]
_LOGS = (".log", "nohup.out")  # the server's own may lie in the project
_Target = tuple[Path, bool]  # a folder, and whether its subfolders count


class Watcher(events.FileSystemEventHandler):
    def __init__(self, root: Path, on_change: Callable[[], object]) -> None:
        self._root, self._on_change = root, on_change
        self._observer = Observer()
        self._watches: dict[_Target, tuple[int, ObservedWatch | None]] = {}
        self._wanted: list[_Target] = []
        self._folders_moved = False
        self._observer.start()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        name = os.path.basename(os.fsdecode(event.src_path))
        if name.endswith(_LOGS) and isinstance(event, events.FileModifiedEvent):
            return
        if event.is_directory and name != "__pycache__":
            self._folders_moved = True
        self._on_change()

    def aim_at(self, paths: Iterable[str]) -> None:
        """Blocks. Finds the folders that hold these files of the project, through any links."""
        root = self._root.resolve()
        trees = [(root / name).resolve() for name in (*DEFINITION_FOLDERS, SKILLS, PATTERNS)]
        folders = {root} | ({self._root.parent.resolve()} if self._root.is_symlink() else set())
        by_folder: dict[str, list[str]] = {}
        for path in paths:
            by_folder.setdefault(os.path.dirname(path), []).append(f"{root}/{path}")
        for folder, files in by_folder.items():
            links = filter(os.path.islink, files)
            for real in (os.path.realpath(root / folder), *map(_real_folder, links)):
                if not any(Path(real).is_relative_to(tree) for tree in trees):
                    folders.add(Path(real))
        flat = sorted(folders, key=lambda folder: (folder != root, folder))
        targets = [*((tree, True) for tree in trees), *((folder, False) for folder in flat)]
        self._wanted = targets[:_MAX_WATCHES]

    def refresh(self) -> bool:
        """Blocks. A replaced folder goes silent, so watch anew. Returns whether one is new."""
        moved, self._folders_moved = self._folders_moved, False
        inodes = {target: inode for target in self._wanted if (inode := _inode(target[0]))}
        for target, (inode, watch) in list(self._watches.items()):
            # A folder made again may get the inode of the deleted one.
            if inodes.get(target) != inode or (moved and target != (self._root.resolve(), False)):
                del self._watches[target]
                if watch:
                    with suppress(KeyError, OSError):
                        self._observer.unschedule(watch)
        new = inodes.keys() - self._watches.keys()
        for target in new:
            self._watches[target] = inodes[target], self._watch(*target)
        return bool(new)

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()

    def _watch(self, folder: Path, recursive: bool) -> ObservedWatch | None:
        try:
            return self._observer.schedule(
                self, str(folder), recursive=recursive, event_filter=_CHANGES
            )
        except OSError as error:
            if folder.exists():
                log.warning("cannot watch; polling only", folder=str(folder), why=error.strerror)
            return None


def _real_folder(link: str) -> str:
    return os.path.dirname(os.path.realpath(link))


def _inode(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino if folder.is_dir() else None
    except OSError:
        return None
