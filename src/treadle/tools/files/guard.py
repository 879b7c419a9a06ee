"""The places that no grant opens, so that an agent cannot promote itself. Everything here blocks.

Links can be pointed elsewhere at any time, so the places are resolved anew for each use.
"""

import os
import site
import stat
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
from msgspec import Struct

import treadle.core
from treadle.spec.mcp import McpServerSpec
from treadle.spec.server import FILE_NAMES
from treadle.spec.settings import Settings
from treadle.spec.worker import whole_data

_PROJECT_FOLDERS = (
    *("agents", "templates", "prompts", "roms", "backends"),
    *("tools", "workflows", "patterns", "skills"),
)
_CODE_SUFFIXES = (".py", ".pyc", ".pth", ".so")
_KERNEL = ("/proc", "/sys", "/dev")  # /proc shows the server's environment and memory
_MAX_LINKS = 40
PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
SCRATCH_PREFIX = "treadle-run-"


class Places:
    """Files and folders, with the links on the way to them. Ignores case, as some disks do."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.paths = {
            place for path in {*paths} for place in (real(path), *links_on_the_way(Path(path)))
        }
        self._keys = {_key(place) for place in self.paths}

    def hold(self, path: Path) -> bool:
        """Whether the resolved `path` is one of them, or inside one."""
        key = _key(path)
        return any(key[:length] in self._keys for length in range(1, len(key) + 1))

    def lie_in(self, folder: Path) -> bool:
        key = _key(folder)
        return any(each[: len(key)] == key for each in self._keys)


class Secrets(Struct, frozen=True):
    """What tools can neither read nor write."""

    places: Places
    temporary: Path  # where all servers keep their working folders

    def hold(self, path: Path) -> bool:
        depth = len(self.temporary.parts)
        is_scratch = path.is_relative_to(self.temporary) and any(
            part.casefold().startswith(SCRATCH_PREFIX) for part in path.parts[depth : depth + 1]
        )
        return is_scratch or self.places.hold(path)

    def lie_in(self, folder: Path) -> bool:
        return self.temporary.is_relative_to(folder) or self.places.lie_in(folder)

    def are_linked_to(self, status: os.stat_result) -> bool:
        """Whether a file is a secret one under another name."""
        if status.st_nlink > 1:
            for place in self.places.paths - {*map(Path, _KERNEL)}:
                with suppress(OSError):
                    files = place.iterdir() if stat.S_ISDIR(place.lstat().st_mode) else [place]
                    if any(os.path.samestat(status, file.lstat()) for file in files):
                        return True
        return False


class Frozen(Struct, frozen=True):
    """What tools cannot write, as the server would load or run it."""

    places: Places
    import_roots: Places
    project: Path

    def hold(self, path: Path) -> bool:
        is_code = path.name.casefold().endswith(_CODE_SUFFIXES) and self.import_roots.hold(path)
        key, project = _key(path), _key(self.project)
        # Such as .git and .venv
        is_hidden = key[: len(project)] == project and "".join(key[len(project) :]).startswith(".")
        return is_code or is_hidden or self.places.hold(path)

    def lie_in(self, folder: Path) -> bool:
        return self.places.lie_in(folder) or self.import_roots.lie_in(folder)


class Guard:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self.sources: set[str] = set()  # the project's files that any agent was built from
        self.open_to_code: set[Path] = set()  # writable grants, where code can plant links
        self._backend_programs: set[Path] = set()

    @property
    def root(self) -> Path:
        return self._settings().root

    def secrets(self) -> Secrets:
        settings = self._settings()
        config = settings.environ.get("XDG_CONFIG_HOME") or platformdirs.user_config_path()
        paths = (
            *_KERNEL,
            whole_data(settings),
            Path(config) / "treadle",
            settings.environ.get("TREADLE_DB_KEY_FILE"),
            settings.environ.get("PGPASSFILE") or os.path.expanduser("~/.pgpass"),
            *_in_project(settings, settings.spec.server.tls.manual.key_file),
            settings.config,
            *(settings.root / name for name in (*FILE_NAMES, ".env")),
        )
        return Secrets(Places(filter(None, paths)), real(tempfile.gettempdir()))

    def is_secret(self, path: str) -> bool:
        """Of a path in the project, wherever its links lead."""
        return self.secrets().hold(real(self.root / path))

    def frozen(self) -> Frozen:
        settings, root = self._settings(), self.root
        folders = [root / name for name in _PROJECT_FOLDERS]
        paths: tuple[str | Path, ...] = (
            *folders,
            *_links_under(folders),
            *(root / path for path in self.sources.copy()),
            *_imported_from(root),
            *filter(os.path.isfile, self._programs(settings)),
            *(
                Path(prefix, part)
                for prefix in (sys.prefix, sys.base_prefix)
                for part in PYTHON_PARTS
            ),
            Path(treadle.core.__file__).parents[1],
            *filter(os.path.isabs, settings.environ.get("PATH", "").split(os.pathsep)),
            settings.spec.logging.file,
            *_trust_files(settings),
        )
        import_roots = Places([root, site.getusersitepackages(), *sys.path])
        return Frozen(Places(filter(None, paths)), import_roots, real(root))

    def protect_program(self, server: McpServerSpec) -> None:
        """For an MCP server that the server's file does not list."""
        self._backend_programs.update(_words_as_paths(self.root, server))

    def holds_project(self, folder: Path) -> bool:
        """Such a grant writes nothing in the project, where any file may become a prompt."""
        return Places([folder]).hold(real(self.root))

    def code_can_replace(self, path: Path) -> bool:
        """Whether some agent's code could put a link at `path`, whose parent is resolved."""
        folders = [real(each) for each in self.open_to_code.copy()]
        holders = [each for each in folders if path.parent.is_relative_to(each)]
        return any(map(self.lets_code_write, holders))

    def lets_code_write(self, folder: Path) -> bool:
        """A mount cannot forbid single names, so one protected place makes all of it read-only."""
        secrets, frozen = self.secrets(), self.frozen()
        return not any(each.hold(folder) or each.lie_in(folder) for each in (secrets, frozen))

    def _programs(self, settings: Settings) -> set[Path]:
        listed = settings.spec.mcp.servers.values()
        return self._backend_programs.union(*(_words_as_paths(self.root, each) for each in listed))


def project_stays_closed(grant: str) -> str:
    return (
        f'the grant of "{grant}" writes nothing in the project folder. '
        "Grant a folder of its own, such as out."
    )


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def links_on_the_way(path: Path) -> Iterator[Path]:
    """Where the links lie that resolving `path` follows."""
    reached, ahead, followed = Path("/"), list(path.absolute().parts), 0
    while ahead and followed < _MAX_LINKS:
        step = Path(os.path.normpath(reached / ahead.pop(0)))
        try:
            ahead[:0] = step.readlink().parts
        except OSError:
            reached = step
        else:
            followed += 1
            yield step


def _in_project(settings: Settings, *names: str) -> list[Path]:
    return [settings.root / os.path.expanduser(name) for name in names if name]


def _trust_files(settings: Settings) -> list[Path]:
    """They are public, but whoever writes one decides who gets in."""
    manual, jwt = settings.spec.server.tls.manual, settings.spec.server.auth.jwt
    keys = (jwt.jwks_file, jwt.public_key_file) if jwt else ()
    return _in_project(settings, manual.cert_file, manual.ca_file, *keys)


def _links_under(folders: Iterable[Path]) -> Iterator[str]:
    waiting, seen = list(map(str, folders)), set[Path]()
    while waiting:
        if (folder := real(waiting.pop())) in seen:
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    waiting.append(entry.path)


def _imported_from(root: Path) -> set[str]:
    """The project's folders that hold a loaded module: tool files, and what they import."""
    names = (
        getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()
    )
    files = (name for name in names if isinstance(name, str) and name.startswith(f"{root}/"))
    return {file if (folder := os.path.dirname(file)) == str(root) else folder for file in files}


def _words_as_paths(root: Path, server: McpServerSpec) -> set[Path]:
    folder = root / os.path.expanduser(server.working_dir)
    return {folder / word for word in (os.path.expanduser(server.command), *server.args)}


def _key(path: Path) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", part.casefold()) for part in path.parts)
