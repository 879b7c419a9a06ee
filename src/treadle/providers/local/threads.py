"""Threads for native code.

A daemon thread will not do. Python ends any thread that asks for the GIL while the interpreter
shuts down, and ending one inside C++ aborts the process. Exit waits for an executor's threads
before it gets that far, so their work must stop soon once nobody wants it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


async def run_in(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    def run() -> T:
        try:
            return work()
        except Exception:
            raise
        except BaseException as panic:  # as a Rust library reports its bugs
            raise RuntimeError(repr(panic)) from panic

    return await asyncio.get_running_loop().run_in_executor(threads, run)
