"""The process that holds the ports, and starts, restarts and stops the workers. It blocks."""

import os
import queue
import signal
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress

import msgspec

from treadle.api.ports import grpc_port_refusal, reserve, take_http_port
from treadle.cli.workers.child import Orders, store_of
from treadle.cli.workers.worker import Worker
from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.settings import Settings
from treadle.spec.worker import FOLDER_PREFIX
from treadle.store.finding import is_in_postgres
from treadle.store.opening import lock_folder

_MOST_DEATHS, _DEATHS_SECONDS = 5, 60  # of one worker
_RESTART_SECONDS, _RETRY_SECONDS = 0.2, 5
_LOOK_SECONDS = 0.1  # a signal that another thread takes wakes nobody
_EXIT_SECONDS = 30  # beyond draining


def serve_with_workers(settings: Settings, count: int) -> None:
    """Until SIGTERM or SIGINT. Raises StartupError."""
    if not is_in_postgres(settings):
        raise StartupError(
            "--workers needs PostgreSQL, as only one process can serve any other store. Add "
            "--database postgresql://..., and move the sessions there with `treadle db copy`."
        )
    if sys.platform != "linux":
        raise StartupError(
            "--workers needs Linux, which spreads a port's connections over processes. "
            "Here, start several servers, each with its own --port and --data."
        )
    from treadle.app import configure_logging

    configure_logging(settings.spec.logging)
    spec = settings.spec.server
    with ExitStack() as stack:
        stack.enter_context(lock_folder(settings.data))
        try:
            port = stack.enter_context(reserve(spec.host, spec.port)).getsockname()[1]
        except OSError:
            raise grpc_port_refusal(spec) from None
        http = (
            spec.http_port and stack.enter_context(take_http_port(spec, reserve)).getsockname()[1]
        )
        fixed = {"server.host": spec.host, "server.port": str(port), "server.http_port": str(http)}
        paths = map(os.fsencode, (settings.root, settings.data, settings.config or ""))
        root, data, config = paths
        orders = Orders(root, data, config, {**settings.flags, **fixed}, store_of(settings))
        _Parent(orders, count, spec.drain_seconds).run()


class _Parent:
    def __init__(self, orders: Orders, count: int, drain_seconds: float) -> None:
        self._orders, self._count, self._drain_seconds = orders, count, drain_seconds
        self._workers: dict[int, Worker] = {}
        self._due = dict.fromkeys(range(1, count + 1), 0.0)  # when each that is absent is started
        self._deaths: defaultdict[int, list[float]] = defaultdict(list)
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._signals, self._has_greeted = 0, False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        try:
            while not self._signals:
                self._bury()
                self._start()
                self._greet()
                self._wait()
        finally:
            self._stop()
        for worker in self._workers.values():
            if worker.greeting and worker.status:
                raise StartupError(f"Worker {worker.number} {worker.ending} as it was stopping.")

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._news.put(None)

    def _wait(self) -> None:
        with suppress(queue.Empty):
            self._news.get(timeout=_LOOK_SECONDS)

    def _start(self) -> None:
        for number in [each for each, at in self._due.items() if at <= time.monotonic()]:
            folder = os.path.join(self._orders.data, f"{FOLDER_PREFIX}{number}".encode())
            orders = msgspec.structs.replace(self._orders, data=folder)
            try:
                self._workers[number] = Worker(number, orders, lambda: self._news.put(None))
            except OSError as error:
                raise StartupError(f"Cannot start worker {number}: {error.strerror}.") from None
            del self._due[number]
            log.info("started a worker", worker=number, pid=self._workers[number].process.pid)

    def _greet(self) -> None:
        if not self._has_greeted and all(each.greeting for each in self._workers.values()):
            self._has_greeted = True
            print(self._workers[1].greeting.decode(), end="", flush=True)

    def _bury(self) -> None:
        for dead in [each for each in self._workers.values() if each.status is not None]:
            number, now = dead.number, time.monotonic()
            del self._workers[number]
            if not self._has_greeted:
                raise StartupError(dead.refusal or f"Worker {number} {dead.ending} at start-up.")
            # The others outlast a database that is away, or a broken file, and so may this one.
            if dead.refusal and any(each.greeting for each in self._workers.values()):
                log.error("a worker cannot start again yet", worker=number, why=dead.refusal)
                self._due[number] = now + _RETRY_SECONDS
                continue
            recent = [at for at in self._deaths[number] if at > now - _DEATHS_SECONDS]
            self._deaths[number] = [*recent, now]
            if len(recent) + 1 >= _MOST_DEATHS:
                raise StartupError(
                    f"Worker {number} ended {_MOST_DEATHS} times in {_DEATHS_SECONDS} s, so the "
                    f"server has stopped. {dead.refusal or f'It last {dead.ending}: see the log.'}"
                )
            log.error(f"a worker {dead.ending}, and is started again", worker=number)
            self._due[number] = now + _RESTART_SECONDS * 2 ** len(recent)

    def _stop(self) -> None:
        deadline, passed_on = time.monotonic() + self._drain_seconds + _EXIT_SECONDS, 0
        own = int(not self._signals)  # after a failure
        while living := [each.process for each in self._workers.values() if each.status is None]:
            if passed_on < own + self._signals:
                passed_on += 1
                for process in living:
                    process.terminate()
            if time.monotonic() > deadline:
                for process in living:
                    process.kill()
            self._wait()
