"""Helpers for owning tasks and threads."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_GRACE_SECONDS = 1


class _Firm(asyncio.Future[Any]):
    """A task that is cancelled while it waits for this learns of that only when it wakes."""

    def cancel(self, msg: Any = None) -> bool:
        return False


def until_done(future: asyncio.Future[Any]) -> Awaitable[object]:
    """Leaves the outcome in `future`. A cancellation of the caller is raised only after that."""
    future.add_done_callback((done := _Firm(loop=future.get_loop())).set_result)
    return done


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish `work` even if the caller is cancelled meanwhile, then pass the cancellation on."""
    task = asyncio.ensure_future(work)
    try:
        await until_done(task)
    except asyncio.CancelledError:
        if not task.cancelled():
            task.exception()  # the cancellation outranks it
        raise
    return task.result()


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    pending = list(tasks)
    for task in pending:
        task.cancel()
    await uninterrupted(asyncio.gather(*pending, return_exceptions=True))


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Side by side. The first error is raised, once the others have been stopped."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_or_abandon(tasks: Collection[asyncio.Task[Any]]) -> None:
    """For users' code, which may swallow its cancellation."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_GRACE_SECONDS)


def settle(future: asyncio.Future[T], result: T, error: BaseException | None) -> None:
    """Complete `future`, unless its waiter gave up."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Run code that may never return. Cancelling abandons the thread, and exit does not wait."""
    return await begin_in_thread(work)


def begin_in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """In a new one, as users' code leaves thread-local state behind."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def run() -> None:
        result, error = None, None
        try:
            result = work()
        except StopIteration as stop:  # which a future refuses to carry
            error = RuntimeError(repr(stop))
        except Exception as raised:
            error = raised  # type: ignore[assignment]
        except BaseException as leaving:  # sys.exit() in users' code must not stop the server
            error = RuntimeError(repr(leaving))
        with suppress(RuntimeError):  # the loop is gone
            loop.call_soon_threadsafe(settle, future, result, error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future
