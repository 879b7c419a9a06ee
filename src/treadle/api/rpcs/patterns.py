"""The five pattern RPCs."""

import json
import posixpath
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from treadle._proto.loom.v1 import pattern_pb2 as pb
from treadle.api.rpcs.calls import Call, page_of
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.knowledge.choosing import best_first
from treadle.knowledge.patterns.library import index_of, phrases_of
from treadle.knowledge.patterns.patterns import Patterns
from treadle.registry.pattern_files import copy_patterns, create_pattern, of_domains
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.spec.library import PATTERNS, Library
from treadle.spec.pattern_files import Pattern, text_in
from treadle.spec.problems import SpecError, did_you_mean
from treadle.store.pattern_uses import PatternUses, Uses

_LEAST_CLOSENESS = 0.3
_ERRORS_SHOWN = 200


class PatternRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, engine.registry
        self._uses = PatternUses(engine.database)

    async def ListPatterns(
        self, request: pb.ListPatternsRequest, call: Call
    ) -> pb.ListPatternsResponse:
        found = {
            each.name: each
            for each in of_domains(self._visible(call).values(), [request.domain])
            if request.category.lower() in ("", each.text("category").lower())
        }
        names, words = sorted(found), request.search.strip()
        if words:
            phrases = {name: phrases_of(found[name]) for name in names}
            near = await self._engine.knowledge.search.closeness(words, phrases)
            near |= {n: 1.0 for n in names if words.lower() in " ".join([n, *phrases[n]]).lower()}
            names = [name for name in best_first(near) if near[name] >= _LEAST_CLOSENESS]
        uses = await self._uses.totals()
        messages = (_message(found[name], uses.get(name, Uses())) for name in names)
        return pb.ListPatternsResponse(patterns=page_of(messages), total_count=len(names))

    async def GetPattern(self, request: pb.GetPatternRequest, call: Call) -> pb.Pattern:
        patterns = self._visible(call)
        if not request.name:
            raise TreadleError(
                Code.INVALID_ARGUMENT, "name is empty. ListPatterns gives the names."
            )
        if len(found := index_of(patterns.values()).get(request.name, [])) != 1:
            hint = did_you_mean(request.name, patterns)
            raise TreadleError(Code.NOT_FOUND, f'There is no pattern "{request.name[:200]}".{hint}')
        return _message(found[0], (await self._uses.totals()).get(found[0].name, Uses()))

    async def LoadPatterns(
        self, request: pb.LoadPatternsRequest, call: Call
    ) -> pb.LoadPatternsResponse:
        settings, folder = self._engine.settings.current, self._library(request.agent_id).folder
        copied = None
        if request.source:
            terms = (
                request.source,
                folder,
                request.domains,
                settings.spec.limits,
                request.force_reload,
            )
            copied = await uninterrupted(
                in_daemon_thread(lambda: copy_patterns(settings.root, *terms))
            )
        await self._registry.refresh()
        library = self._library(request.agent_id)
        paths, problems = copied or (
            library.files,
            [p for p in library.problems if not p.is_warning],
        )
        live = of_domains(library.items.values(), request.domains)
        names = sorted(each.name for each in live if each.path in paths)
        errors = [f"{each.place}: {each.message}" for each in sorted(problems)[:_ERRORS_SHOWN]]
        return pb.LoadPatternsResponse(
            patterns_loaded=len(names), pattern_names=names, errors=errors
        )

    async def CreatePattern(
        self, request: pb.CreatePatternRequest, call: Call
    ) -> pb.CreatePatternResponse:
        settings, library = self._engine.settings.current, self._library(request.agent_id)
        terms = settings.root, library, request.name, request.yaml_content.encode()
        try:
            path = await uninterrupted(
                in_daemon_thread(lambda: create_pattern(*terms, settings.spec.limits))
            )
        except SpecError as error:  # as Loom's clients expect
            return pb.CreatePatternResponse(pattern_name=request.name[:200], error=str(error))
        await self._registry.refresh()
        return pb.CreatePatternResponse(success=True, pattern_name=request.name, file_path=path)

    async def StreamPatternUpdates(
        self, request: pb.StreamPatternUpdatesRequest, call: Call
    ) -> AsyncGenerator[pb.PatternUpdateEvent, None]:
        before = self._library(request.agent_id)
        await call.begin()
        while True:
            changed, now = self._registry.changed.next(), self._library(request.agent_id)
            for event in _changes(before, now):
                if event.error or request.category.lower() in ("", event.category.lower()):
                    event.agent_id = request.agent_id
                    yield event
            before = now
            self._engine.sessions.refuse_if_closed()
            await changed.wait()

    def _library(self, agent: str) -> Library[Pattern]:
        if not agent:
            return self._registry.survey.patterns
        slot = self._registry.find(agent)
        if own := _patterns_of(slot):
            return self._registry.survey.patterns if own.library.folder == PATTERNS else own.library
        message = f'The agent "{slot.name}" has no patterns. Give it "config.patterns".'
        raise TreadleError(Code.FAILED_PRECONDITION, message)

    def _visible(self, call: Call) -> dict[str, Pattern]:
        """A key that is limited to some agents sees only theirs."""
        patterns: dict[str, Pattern] = {}
        for slot in self._registry.listed():
            if call.caller.may_use(slot.name) and (own := _patterns_of(slot)):
                patterns |= own.patterns
        return patterns if call.caller.agents else patterns | self._registry.survey.patterns.items


def _patterns_of(slot: Slot[Deployment]) -> Patterns | None:
    return Patterns.among(slot.live.agent.faculties) if slot.live else None


def _changes(before: Library[Pattern], now: Library[Pattern]) -> Iterator[pb.PatternUpdateEvent]:
    def event(
        kind: pb.PatternUpdateType.ValueType, path: str, **more: Any
    ) -> pb.PatternUpdateEvent:
        at = int(time.time() * 1000)
        return pb.PatternUpdateEvent(type=kind, file_path=path, timestamp=at, **more)

    for name, pattern in sorted((before.items | now.items).items()):
        if before.items.get(name) != now.items.get(name):
            kind = pb.PATTERN_MODIFIED if name in now.items else pb.PATTERN_DELETED
            kind = kind if name in before.items else pb.PATTERN_CREATED
            yield event(kind, pattern.path, pattern_name=name, category=pattern.text("category"))
    for problem in sorted(now.problems - before.problems):
        if not problem.is_warning:
            name = posixpath.splitext(posixpath.basename(path := problem.place.file))[0]
            yield event(pb.PATTERN_VALIDATION_FAILED, path, pattern_name=name, error=str(problem))


def _message(pattern: Pattern, uses: Uses) -> pb.Pattern:
    hints = {
        "backend_function": text_in(pattern.keys, "backend_function", "teradata_function"),
        "difficulty": pattern.text("difficulty"),
        "best_practices": "\n".join(pattern.texts("best_practices")),
        **{key: str(count) for key, count in uses._asdict().items()},
    }
    return pb.Pattern(
        name=pattern.name,
        domain=pattern.text("backend_type"),
        category=pattern.text("category"),
        description=pattern.text("description"),
        parameters=[
            pb.PatternParameter(
                name=text_in(each, "name"),
                type=text_in(each, "type"),
                required=text_in(each, "required").lower() == "true",
                default_value=text_in(each, "default"),
                description=text_in(each, "description"),
            )
            for each in pattern.blocks("parameters")
        ],
        examples=[
            pb.PatternExample(
                input=text_in(each, "input") or json.dumps(each.get("parameters") or {}),
                output=text_in(each, "expected_result", "expected_output", "output"),
                description=text_in(each, "description", "name"),
            )
            for each in pattern.blocks("examples")
        ],
        backend_hints={key: text for key, text in hints.items() if text},
        tags=pattern.texts("use_cases", "trigger_conditions", "related_patterns", "tags"),
    )
