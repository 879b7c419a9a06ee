"""Watching the journal, counting each entry, and exporting each turn when it ends."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from treadle.core.entries import Ended, Entry, ModelCall
from treadle.core.errors import StartupError, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.progress import Progress
from treadle.core.records import SessionRecord
from treadle.core.tally import Tally
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.core.trace_ids import span_id_of, trace_id_of
from treadle.registry.registry import Registry
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.session_cache import SessionCache
from treadle.runtime.turn import Turn
from treadle.spec.agent import AgentSpec
from treadle.spec.settings import Settings
from treadle.store.sessions import SessionStore
from treadle.telemetry import names
from treadle.telemetry.metrics import Meter, is_measured, measurements
from treadle.telemetry.reading import read_tree
from treadle.telemetry.spans import Span, model_span
from treadle.telemetry.targets import captures_content, targets_of
from treadle.telemetry.tree import Tree

if TYPE_CHECKING:
    from treadle.telemetry.otlp import Otlp

_CHARACTERS = 8_000  # of each text
_CLOSING_SECONDS = 2


@asynccontextmanager
async def exporting(
    settings: Settings,
    cache: SessionCache,
    store: SessionStore,
    registry: Registry[Deployment],
    tally: Tally,
) -> AsyncIterator[None]:
    """Counts into `tally` if HTTP is on, and exports if there is a target. Raises StartupError."""
    spec = settings.spec.observability
    targets = targets_of(spec, settings.environ)
    with_content = "traces" in targets and captures_content(spec, settings.environ)
    meters: list[Meter] = [tally.add] if settings.spec.server.http_port else []
    if not (targets or meters):
        yield
        return

    def start() -> "Otlp":
        from treadle.telemetry.otlp import Otlp

        try:
            return Otlp(targets, with_content=with_content)
        except Exception as error:  # the SDK has no one class for a bad setting
            raise StartupError(f"Cannot export with these OTEL_* variables: {error}") from None

    otlp = await in_daemon_thread(start) if targets else None
    if otlp:
        meters += otlp.meters
        places = {signal: target.label for signal, target in targets.items()}
        log.info("exporting", **places, content=with_content)
    watcher = _Watcher(otlp, meters, store, registry, _CHARACTERS if with_content else 0)
    cache.hooks.observers.append(watcher.observe)
    try:
        yield
    finally:
        cache.hooks.observers.remove(watcher.observe)
        await watcher.aclose()


class _Watcher:
    def __init__(
        self,
        otlp: "Otlp | None",
        meters: Sequence[Meter],
        store: SessionStore,
        registry: Registry[Deployment],
        characters: int,
    ) -> None:
        self._otlp, self._store, self._registry = otlp, store, registry
        self._meters, self._characters = meters, characters
        self._trees: WeakKeyDictionary[Turn, Tree] = WeakKeyDictionary()
        self._reading: set[asyncio.Task[None]] = set()  # at most the turns that were left open

    def observe(
        self,
        session: SessionRecord,
        entries: Sequence[Entry],
        turn: Turn | None,
        progress: Progress | None,
    ) -> None:
        agent = turn.agent.spec if turn and turn.agent else None
        try:
            # A turn that was open at a fork is closed in the copy too.
            is_a_copy = not turn and progress and progress.began_at < session.created_at
            if self._meters and not is_a_copy and (measured := list(filter(is_measured, entries))):
                self._count(session, measured, progress, agent)
            if self._otlp and self._otlp.traces:
                for entry in entries:
                    self._take(session, entry, turn, agent)
        except Exception as error:
            log_bug("export failed", error)

    async def aclose(self) -> None:
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                await asyncio.gather(*self._reading)
                if self._otlp:
                    await asyncio.gather(*map(in_daemon_thread, self._otlp.closers))
        except TimeoutError:
            log.warning("the collector is slow or away, so the last traces and metrics are lost")
        finally:
            await cancel_and_wait(self._reading)

    def _count(
        self,
        session: SessionRecord,
        entries: Sequence[Entry],
        progress: Progress | None,
        agent: AgentSpec | None,
    ) -> None:
        agent_id = progress.agent_id if progress else session.agent_id
        began = progress.began_at if progress else entries[0].at
        agent = agent or self._live(agent_id)
        if agent and not agent.observability.export_metrics:
            return
        tags = agent.observability.tags if agent else {}
        labels = {**tags, names.AGENT: self._registry.name_of(agent_id)}
        for entry in entries:
            for measurement in measurements(entry, began, labels):
                for meter in self._meters:
                    meter(*measurement)

    def _take(
        self, session: SessionRecord, entry: Entry, turn: Turn | None, agent: AgentSpec | None
    ) -> None:
        if turn and entry.seq == entry.turn:
            self._trees[turn] = Tree(session, entry, self._characters)
        if turn and (tree := self._trees.get(turn)):
            tree.add(entry)
            if isinstance(entry.body, Ended):
                self._send(self._trees.pop(turn), agent)
        elif isinstance(entry.body, Ended):  # it began in an earlier process
            task = asyncio.create_task(self._send_stored(session, entry.turn, agent))
            self._reading.add(task)
            task.add_done_callback(self._reading.discard)
        elif isinstance(entry.body, ModelCall) and not entry.turn:
            self._send_alone(session, entry, entry.body)

    async def _send_stored(
        self, session: SessionRecord, turn: int, agent: AgentSpec | None
    ) -> None:
        try:
            tree = await read_tree(self._store, session, turn, self._characters)
            if tree and tree.root.start >= session.created_at:  # else it is a fork's copy
                self._send(tree, agent)
        except TreadleError as error:
            log.warning("cannot export a turn", why=error.loggable)
        except Exception as error:
            log_bug("export failed", error)

    def _send(self, tree: Tree, agent: AgentSpec | None) -> None:
        spans = tree.spans(self._registry.name_of(tree.agent_id))
        traceparent = tree.traceparent
        if tree.is_joined and self._otlp and self._otlp.traces:
            traceparent = self._otlp.traces.as_sampled(traceparent)
        self._publish(spans, tree.trace_id, traceparent, agent or self._live(tree.agent_id))

    def _send_alone(self, session: SessionRecord, entry: Entry, call: ModelCall) -> None:
        """A call outside any turn, such as a summary, is a trace of its own."""
        trace_id, agent_id = trace_id_of(session, entry.seq), session.agent_id
        span = model_span(span_id_of(trace_id, entry.seq), "", call, entry.at)
        span.attributes |= {
            names.AGENT: self._registry.name_of(agent_id),
            names.CONVERSATION: session.id,
            names.USER: session.owner,
        }
        self._publish([span], trace_id, "", self._live(agent_id))

    def _publish(
        self, spans: Sequence[Span], trace_id: str, traceparent: str, agent: AgentSpec | None
    ) -> None:
        """An agent that is gone may have forbidden tracing, so it is only counted."""
        is_traced = agent and agent.observability.export_traces and agent.config.enable_tracing
        if self._otlp and self._otlp.traces and agent and is_traced:
            self._otlp.traces.send(spans, trace_id, traceparent, agent.observability.tags)

    def _live(self, agent_id: str) -> AgentSpec | None:
        with suppress(TreadleError):
            if live := self._registry.find(agent_id).live:
                return live.agent.latest.spec
        return None
