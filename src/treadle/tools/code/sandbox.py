"""Finding bubblewrap, and the command line that confines a run. It blocks."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from msgspec import Struct

from treadle.core.text import shorten
from treadle.tools.code.mounts import Mount, in_order, system_places
from treadle.tools.files.descriptors import opened_folder
from treadle.tools.files.guard import real

_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL"),
    *("--hostname", "sandbox"),
)
_PROBE_SECONDS = 20


class NoSandbox(Exception):
    """The message names the cause and the fix."""


class Sandbox(Struct, frozen=True):
    program: str
    options: tuple[str, ...]

    def command(self, mounts: Iterable[Mount], stack: ExitStack) -> tuple[list[str], list[int]]:
        """Up to the program to run, with the descriptors to pass. `stack` closes those."""
        words = [self.program, *_ISOLATION, *self.options, "--proc", "/proc", "--dev", "/dev"]
        descriptors = []
        for mount in in_order(mounts):
            bind = "--ro-bind" if mount.kind == "read" else "--bind"
            if mount.kind == "link":
                words += ("--symlink", str(mount.source), str(mount.place))
            elif mount.may_move:
                descriptors.append(stack.enter_context(opened_folder(mount.source)))
                words += (f"{bind}-fd", str(descriptors[-1]), str(mount.place))
            else:
                words += (f"{bind}-try", str(mount.source), str(mount.place))
        # These two are in memory, where nothing would bound what is written.
        words += ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--")
        return words, descriptors


def find_sandbox(environ: Mapping[str, str]) -> Sandbox:
    """One that has just run Python. Raises NoSandbox."""
    if sys.platform != "linux":
        raise NoSandbox("the sandbox needs Linux. Run the server in a Linux VM or container.")
    if not (program := shutil.which("bwrap", path=environ.get("PATH"))):
        raise NoSandbox("bwrap is not on PATH. Install bubblewrap, as in: apt install bubblewrap.")
    for options in (("--disable-userns",), ()):  # which bubblewrap has since 0.8
        sandbox = Sandbox(os.path.abspath(program), options)
        if not (failure := _probe(sandbox)):
            return sandbox
    raise NoSandbox(
        f"bubblewrap cannot start ({failure}). Allow unprivileged user namespaces; "
        "in a container, its seccomp and AppArmor profiles must allow them too."
    )


def sandbox_problem(environ: Mapping[str, str] = os.environ) -> str:
    """Why code cannot run in a sandbox here, with the fix. Empty if it can."""
    try:
        find_sandbox(environ)
    except NoSandbox as problem:
        return str(problem)
    return ""


def _probe(sandbox: Sandbox) -> str:
    with ExitStack() as stack:
        words, _ = sandbox.command((Mount(each, real(each)) for each in system_places()), stack)
    try:
        done = subprocess.run(
            (*words, sys.executable, "-I", "-S", "-c", ""),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={},
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} s"
    except OSError as error:
        return str(error.strerror)
    said = shorten(done.stderr.decode(errors="replace"), 200)
    return (said or f"exit code {done.returncode}") if done.returncode else ""
