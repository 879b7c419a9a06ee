"""Wiring, start-up and shutdown."""

import asyncio
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from treadle.api.listeners import listening
from treadle.core.errors import ProviderError, StartupError, TreadleError
from treadle.core.logs import log, log_to
from treadle.core.tally import Tally
from treadle.core.tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from treadle.knowledge.faculty import Site
from treadle.knowledge.knowledge import Knowledge
from treadle.knowledge.search import Search
from treadle.providers.embeddings import Embedder, embedder_for
from treadle.providers.selection import Providers, UnknownProvider
from treadle.registry.compiler import Compiler
from treadle.registry.following import follow_files
from treadle.registry.live_settings import LiveSettings
from treadle.registry.registry import Registry
from treadle.runtime.afterwork import Afterwork
from treadle.runtime.building.deployment import AgentBuilder, Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.managing.inspection import Inspection
from treadle.runtime.managing.retention import Retention
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.memory import Memory
from treadle.runtime.models.budgets import Budgets
from treadle.runtime.models.model_calls import ModelCalls
from treadle.runtime.releasing.canary import Canaries
from treadle.runtime.releasing.checking import Checker
from treadle.runtime.releasing.gatekeeper import Gatekeeper
from treadle.runtime.releasing.releases import Releases
from treadle.runtime.releasing.trials import Trials
from treadle.runtime.replicas import Replicas
from treadle.runtime.runtime import Runtime
from treadle.runtime.scenes import Visits
from treadle.runtime.services import Services
from treadle.runtime.session_cache import SessionCache
from treadle.runtime.tooling.approvals import Approvals
from treadle.spec.limits import Limits
from treadle.spec.server import LoggingSpec
from treadle.spec.settings import Settings
from treadle.store.agents import SqlAgentStore
from treadle.store.artifacts import ArtifactStore
from treadle.store.audit import AuditStore
from treadle.store.choosing import open_database
from treadle.store.database import Database
from treadle.store.opening import lock_folder
from treadle.store.sessions import SessionStore
from treadle.store.tables import Tables
from treadle.teams.teams import connect_teams, team_keepers
from treadle.telemetry.export import exporting
from treadle.tools.host import Host
from treadle.tools.threads import ToolThreads
from treadle.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from treadle.store.valkey.valkey import Valkey

_EXIT_SECONDS = 3


def make_compiler(
    settings: Settings, providers: Providers, toolbox: Toolbox, knowledge: Knowledge | None = None
) -> Compiler[Deployment]:
    """Without `knowledge`, for agents that will never run."""
    idle = Site(toolbox.host, Search(settings.spec.embedding, None), None)
    builder = AgentBuilder(providers, toolbox, knowledge or Knowledge(idle, team_keepers(idle)))
    return Compiler(builder, settings.spec, settings.environ)


def make_toolbox(
    live: LiveSettings, artifacts: ArtifactStore | None, search: Search | None = None
) -> Toolbox:
    async def embed_query(text: str) -> bytes:
        assert search is not None
        return (await search.embed([text], are_queries=True))[0]

    threads = ToolThreads(live.current.spec.limits.tool_threads)
    embed = embed_query if search and search.embedder else None
    return Toolbox(Host(lambda: live.current, threads, artifacts, embed_query=embed))


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Engine]:
    """A server without its listeners, whose open turns still wait. Raises StartupError."""
    spec = settings.spec
    async with AsyncExitStack() as stack:
        providers = Providers(spec, settings.environ, settings.root)
        stack.push_async_callback(providers.aclose)
        await in_daemon_thread(lambda: _announce_default_model(providers))
        stack.enter_context(lock_folder(settings.data))
        database = await uninterrupted(in_daemon_thread(lambda: open_database(settings)))
        stack.push_async_callback(database.aclose)
        valkey = await _valkey(settings, database, stack) if spec.storage.valkey.url else None
        providers.rates = valkey.rates if valkey else None
        agent_store, session_store = SqlAgentStore(database), SessionStore(database, valkey)
        live, artifacts = LiveSettings(settings), ArtifactStore(database, spec)
        search = Search(spec.embedding, _embedder(settings))
        if search.embedder:
            stack.push_async_callback(search.embedder.aclose)
        toolbox = make_toolbox(live, artifacts, search)
        stack.push_async_callback(cancel_and_wait, [asyncio.create_task(toolbox.run())])
        site = Site(toolbox.host, search, database)
        knowledge = Knowledge(site, team_keepers(site))
        compiler = make_compiler(settings, providers, toolbox, knowledge)
        registry = Registry(settings.root, compiler, agent_store, spec.limits.file_bytes)
        cache = SessionCache(session_store, spec.limits)
        models = ModelCalls(
            agent_store, Budgets(session_store.usage, lambda: live.current.spec.budget)
        )
        memory = Memory(cache, models, spec.limits.running_turns)
        tables = Tables(spec.limits.query_seconds)
        afterwork = Afterwork(cache, spec.limits.running_turns)
        services = Services(
            session_store, models, memory, tables, spec.limits, toolbox.host, search, afterwork
        )
        visits = Visits(registry, services)
        canaries = Canaries(registry, agent_store)
        replicas = Replicas(session_store, cache)
        runtime = Runtime(registry, cache, services, canaries, replicas)
        sessions = Sessions(
            session_store,
            cache,
            memory,
            afterwork,
            replicas,
            spec.storage.retention.keep_deleted_days,
        )
        retention = Retention(
            sessions, artifacts, AuditStore(database), knowledge, spec.storage.retention
        )
        trials, tally = Trials(runtime, sessions), Tally()
        gatekeeper = Gatekeeper(registry, agent_store, Checker(trials, visits))
        await stack.enter_async_context(exporting(settings, cache, session_store, registry, tally))
        stack.push_async_callback(runtime.drain, 0)
        try:
            await database.fleet.join()
            await registry.load()
            if not database.fleet.is_shared:  # where what is unfinished may be another's
                await session_store.removal.recover()
                await retention.drop_trials()
            await session_store.index.note_backlog()
        except TreadleError as error:
            raise StartupError(error.message) from None
        chores = (
            follow_files(registry, spec.server.poll_seconds),
            session_store.index.keep_up(),
            retention.keep_applying(),
            replicas.serve(runtime),
            live.follow(toolbox.mcp.settings_changed),
            knowledge.run(visits),
            *([valkey.serve(session_store.entries)] if valkey else []),
            *(
                [search.keep_embedded(session_store.index.corpus)]
                if spec.embedding.sessions
                else []
            ),
        )
        stack.push_async_callback(cancel_and_wait, list(map(asyncio.create_task, chores)))
        inspection = Inspection(sessions, registry, services, agent_store.blob, artifacts)
        engine = Engine(
            live,
            database,
            registry,
            sessions,
            runtime,
            Approvals(session_store.turns, runtime.find),
            inspection,
            providers,
            models,
            toolbox,
            artifacts,
            retention,
            knowledge,
            visits,
            trials,
            Releases(registry, agent_store, gatekeeper, canaries, spec.limits),
            tally,
            time.time(),
            valkey,
        )
        connect_teams(engine)
        yield engine


async def serve(settings: Settings) -> None:
    """Until SIGTERM or SIGINT. A second signal cuts the draining short."""
    configure_logging(settings.spec.logging)
    log_warnings(settings)
    _allow_open_files(settings.spec.limits)
    async with running(settings) as engine:
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal() -> None:
            if stopping.is_set():
                engine.runtime.interrupt()
            stopping.set()

        # For tools that use asyncio.to_thread. The server's own work never waits behind them.
        loop.set_default_executor(ThreadPoolExecutor(settings.spec.limits.tool_threads))
        _on_stop_signals(
            lambda *_: sys.exit(1) if loop.is_closed() else loop.call_soon_threadsafe(on_signal)
        )
        async with listening(engine) as addresses:
            agents = len(engine.registry.listed())
            if not agents:
                log.warning(
                    "there are no agents yet; `treadle init` makes one", dir=str(settings.root)
                )
            log.info("serving", address=addresses.grpc, agents=agents, data=str(settings.data))
            # In one write, and in this order, for scripts that wait for the first line.
            http = f"HTTP is at {addresses.http}\n" if addresses.http else ""
            print(f"Treadle is listening on {addresses.grpc}\n{http}", end="", flush=True)
            await stopping.wait()
            log.info("draining", seconds=settings.spec.server.drain_seconds)
    _on_stop_signals(signal.SIG_IGN)  # a late one must not make a failure of a clean stop
    log.info("stopped")
    # The store is closed. A tool or a model that will not stop must not keep the process alive.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def configure_logging(spec: LoggingSpec) -> None:
    try:
        stream: TextIO = Path(spec.file).open("a") if spec.file else sys.stderr  # noqa: SIM115
    except OSError as error:
        raise StartupError(f"Cannot write the log to {spec.file}: {error.strerror}.") from None
    log_to(stream, spec.level, as_json=spec.format == "json")


def log_warnings(settings: Settings) -> None:
    for warning in settings.warnings:
        log.warning(f"{warning.place}: {warning.message}")


def _on_stop_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    """As Python exits, it puts the fatal default back for any signal that is not ignored."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)
        signal.siginterrupt(number, False)


def _allow_open_files(limits: Limits) -> None:
    """Each running turn holds a connection to its model, and many systems start at 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.running_turns + limits.http_connections  # its caller may hold another
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):  # macOS has a ceiling below its hard limit
            log.warning("too few open files for limits.running_turns; see `ulimit -n`", files=soft)


async def _valkey(settings: Settings, database: Database, stack: AsyncExitStack) -> "Valkey":
    """The server starts also while it is away."""
    if not find_spec("valkey"):
        raise StartupError("Valkey needs an extra. In Treadle's folder: pip install '.[valkey]'")
    from treadle.store.valkey.valkey import Valkey

    valkey = await in_daemon_thread(lambda: Valkey(settings, database))
    stack.push_async_callback(valkey.link.hang_up)
    await valkey.link.probe()
    return valkey


def _embedder(settings: Settings) -> Embedder | None:
    try:
        return embedder_for(settings.spec, settings.environ, settings.root)
    except ProviderError as error:
        raise StartupError(f"embedding: {error.message}") from None


def _announce_default_model(providers: Providers) -> None:
    try:
        model = providers.check()
    except UnknownProvider as error:
        raise StartupError(str(error)) from None
    log.info("default model", model=model.label)
