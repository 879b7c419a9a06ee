"""An agent's patterns at work: chosen for a message, forced by a caller, or loaded by the model."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from treadle.context import tokens
from treadle.core.entries import Briefed, Briefing
from treadle.core.errors import Code, TreadleError
from treadle.core.records import digest_of
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Output, ToolError
from treadle.knowledge.choosing import CANDIDATES, best_first, choose
from treadle.knowledge.faculty import Faculty, Site
from treadle.knowledge.patterns import wording
from treadle.knowledge.patterns.library import index_of, phrases_of
from treadle.knowledge.scene import Scene
from treadle.spec.library import Library
from treadle.spec.pattern_files import Pattern
from treadle.spec.patterns import PatternsSpec
from treadle.spec.problems import did_you_mean
from treadle.store.pattern_uses import PatternUses
from treadle.tools.function import FunctionTool, tool

_HEAD = '[The pattern "{}" may help with that message. Adapt it, and fill in its placeholders.]'
_ONLY_NAMED = '[Use the pattern "{}": load_pattern has it.]'
_WINDOW_PERCENT, _MOST_TOKENS = 15, 4_000  # for the patterns of one turn
_LOADED_BYTES = 12_000  # under the usual size at which a result becomes a stub
_SUGGESTED = 8


class Patterns(Faculty):
    def __init__(
        self,
        site: Site,
        library: Library[Pattern],
        patterns: Mapping[str, Pattern],
        keys: PatternsSpec | None,
    ) -> None:
        """Without `keys`, none is chosen unasked."""
        self.library, self.patterns, self._keys, self._site = library, patterns, keys, site
        self._index = index_of(patterns.values())
        self._phrases = {name: phrases_of(pattern) for name, pattern in patterns.items()}
        self.tools = [FunctionTool(self.load_pattern, site.host.threads)] if patterns else []
        self.works_after_turns = keys is None or keys.enable_tracking

    def problems(self) -> list[str]:
        return self._site.search.problems()

    def named(self, name: str) -> Pattern | None:
        found = self._index.get(name.strip(), [])
        return found[0] if len(found) == 1 else None

    async def brief(self, scene: Scene, room: int) -> Briefed | None:
        forced = self.named(scene.question.pattern)
        if not (chosen := [forced] if forced else await self._chosen(scene)):
            return None
        window = min(model.window for model in scene.roles["agent"])
        each = min(room, window * _WINDOW_PERCENT // 100, _MOST_TOKENS) // len(chosen)
        in_view = {
            told for briefing in scene.conversation.briefings("pattern") for told in briefing.ids
        }
        briefings = await in_daemon_thread(lambda: [_briefing(p, each, in_view) for p in chosen])
        if forced and not any(briefings):
            briefings = [Briefing("pattern", _ONLY_NAMED.format(forced.name), forced.name)]
        return Briefed(tuple(filter(None, briefings)))

    async def after_turn(self, scene: Scene) -> None:
        progress = scene.progress
        outcome = progress.ended.outcome if progress.ended else ""
        if self.works_after_turns and progress.patterns and outcome in ("completed", "failed"):
            is_success = outcome == "completed" and not (
                progress.tools.streaks or progress.wrapping_up
            )
            await PatternUses(self._site.database).add(
                scene.agent_id, progress.patterns, is_success
            )

    @tool(read_only=True)
    async def load_pattern(
        self, reference: Annotated[str, Field(max_length=2000)], section: str = ""
    ) -> Output:
        """Get reference knowledge and templates by a pattern's name. Other words search for one."""
        if (pattern := self.named(reference)) is None:
            return Output(await self._suggestions(reference.strip()))
        sections = await in_daemon_thread(lambda: wording.sections_of(pattern))
        used = Briefed((Briefing("pattern", "", pattern.name),))
        if not (section := section.strip()):
            whole = await in_daemon_thread(
                lambda: wording.shown(pattern, _LOADED_BYTES, tokens.size_of)
            )
            return Output(whole or ", ".join(sections), briefed=used)
        if text := sections.get(section) or sections.get(f"template {section}"):
            return Output(text, briefed=used)
        raise ToolError(f"not_found: the sections are: {', '.join(sections)}.")

    async def _chosen(self, scene: Scene) -> list[Pattern]:
        if (keys := self._keys) is None or not self.patterns:
            return []
        confidence = await self._site.search.closeness(scene.question.text, self._phrases)
        if keys.use_llm_classifier:
            offered = {
                name: _described(self.patterns[name])
                for name in best_first(confidence)[:CANDIDATES]
            }
            said = await choose(scene, "classifier", "patterns", offered)
            confidence = confidence if said is None else said
        fitting = [self.patterns[n] for n, fit in confidence.items() if fit >= keys.min_confidence]
        fitting.sort(key=lambda pattern: (-confidence[pattern.name], -pattern.priority))
        return fitting[: keys.max_patterns_per_turn]

    async def _suggestions(self, words: str) -> str:
        if not (found := self._index.get(words)):
            near = await self._site.search.closeness(words, self._phrases)
            found = [self.patterns[name] for name in best_first(near)[:_SUGGESTED]]
        lines = (f"- {pattern.name}: {wording.line_of(pattern)}" for pattern in found)
        return "\n".join(["That names no single pattern. Load one of these, if it fits:", *lines])


def require_pattern(faculties: Sequence[Faculty], name: str) -> None:
    """For force_pattern. Raises TreadleError."""
    patterns = Patterns.among(faculties)
    if patterns is None:
        message = 'The agent has no patterns. Give it "config.patterns", and a file in patterns/.'
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    if patterns.named(name) is None:
        hint = did_you_mean(name, patterns.patterns) or " `treadle patterns` lists them."
        raise TreadleError(Code.NOT_FOUND, f'There is no pattern "{name[:200]}".{hint}')


def _described(pattern: Pattern) -> str:
    return " ".join([wording.line_of(pattern), *pattern.texts("category", "intents", "tags")[:10]])


def _briefing(pattern: Pattern, limit: int, in_view: set[str]) -> Briefing | None:
    """Blocks. One that is still in view counts as used, and is not shown again."""
    version = digest_of(repr((pattern.name, pattern.keys)).encode())[:16]
    if version in in_view:
        return Briefing("pattern", "", pattern.name)
    head = _HEAD.format(pattern.name)
    text = wording.shown(pattern, limit - tokens.count(head) - 1, tokens.count)
    return Briefing("pattern", f"{head}\n{text}", pattern.name, (version,)) if text else None
