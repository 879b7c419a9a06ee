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
_Target = tuple[Path, bool]  # a folder, and whether its subfolders count


class Watcher(events.FileSystemEventHandler):
    def __init__(self, root: Path, on_change: Callable[[], object]) -> None:
        self._root, self._on_change = root, on_change
        self._observer = Observer()
        self._watches: dict[_Target, tuple[int, ObservedWatch | None]] = {}
        self._wanted: list[_Target] = []
        self._folders_moved = False
        self._flat: set[str] = set()
        self._followed: set[str] = set()  # the files in those
        self._observer.start()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.src_path)
        is_foreign = os.path.dirname(path) in self._flat and path not in self._followed
        if is_foreign and isinstance(event, events.FileModifiedEvent):
            return  # such as the server's own log
        if event.is_directory and os.path.basename(path) != "__pycache__":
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
        followed = set[str]()
        for folder, files in by_folder.items():
            real, links = os.path.realpath(root / folder), filter(os.path.islink, files)
            homes = {real: [f"{real}/{os.path.basename(file)}" for file in files]}
            for target in map(os.path.realpath, links):
                homes.setdefault(os.path.dirname(target), []).append(target)
            for home, held in homes.items():
                if not any(Path(home).is_relative_to(tree) for tree in trees):
                    folders.add(Path(home))
                    followed.update(held)
        flat = sorted(folders, key=lambda folder: (folder != root, folder))
        self._flat, self._followed = {str(each) for each in folders - {*trees}}, followed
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


def _inode(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino if folder.is_dir() else None
    except OSError:
        return None
