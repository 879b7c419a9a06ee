"""Cores, CPU time and disk."""

import asyncio
import os
import platform
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
QUIET_SECONDS, QUIET_SHARE = 1.5, 0.02  # longer than Treadle waits before it indexes

_LOOK_SECONDS = 0.1
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
CAN_PIN = len(_CORES) >= 2


def pin_server(pid: int) -> None:
    if CAN_PIN:
        _pin(pid, _CORES[0])


def pin_load(pid: int) -> None:
    if CAN_PIN:
        _pin(pid, _CORES[1])


def unpin(pid: int) -> None:
    if CAN_PIN:
        _pin(pid, *_CORES)


def cpu_seconds(pid: int) -> float:
    if sys.platform == "linux":  # where psutil counts in steps of 10 ms
        with suppress(OSError):  # it has ended, which psutil says better
            return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


async def until_quiet(pid: int) -> None:
    """Until it has used under QUIET_SHARE of a core for QUIET_SECONDS."""
    used = deque([cpu_seconds(pid)], maxlen=1 + round(QUIET_SECONDS / _LOOK_SECONDS))
    while len(used) < used.maxlen or used[-1] - used[0] >= QUIET_SHARE * QUIET_SECONDS:
        await asyncio.sleep(_LOOK_SECONDS)
        used.append(cpu_seconds(pid))


def memory_bytes(pid: int) -> int:
    """Resident."""
    return psutil.Process(pid).memory_info().rss


def children(pid: int) -> list[psutil.Process]:
    """With theirs, and with those that have ended and were not waited for."""
    return psutil.Process(pid).children(recursive=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the checkout, as the system's temporary folder is often in memory, where fsync is free."""
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=CHECKOUT / "build") as folder:
        yield Path(folder)


def describe() -> str:
    packages = ("treadle", "grpcio", "sqlcipher3", "uvloop")
    return "\n".join(
        [
            f"Machine: {_processor()}, {os.cpu_count()} cores, "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.platform()}",
            f"Data on {_file_system()}; load average at the start {os.getloadavg()[0]:.2f}",
            f"Server on core {_CORES[0]}, load generator and model on core {_CORES[1]}"
            if CAN_PIN
            else "NOT PINNED: this system cannot pin, or has one core. Trust CPU time, not rates.",
            f"Python {platform.python_version()}, "
            + ", ".join(f"{name} {version(name)}" for name in packages),
        ]
    )


def _pin(pid: int, *cores: int) -> None:
    # Affinity is per thread. The main one comes first, so threads made meanwhile inherit it.
    os.sched_setaffinity(pid, cores)
    for thread in psutil.Process(pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _file_system() -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if CHECKOUT.is_relative_to(m.mountpoint)]
    if not mounts:
        return "an unknown file system"
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
