"""Which skills a message calls for."""

import re
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from treadle.core.records import digest_of
from treadle.knowledge.choosing import CANDIDATES, best_first, choose
from treadle.knowledge.scene import Scene
from treadle.knowledge.search import Search
from treadle.knowledge.skills.binding import Bound
from treadle.knowledge.skills.wording import line_of
from treadle.providers.model import Model
from treadle.spec.skills import SkillsSpec

_COMMAND = re.compile(r"\s*(/[^\s/]{1,100})(?!\S)")
_ROUTES_KEPT = 1_000


class Triggers:
    def __init__(
        self, bound: Mapping[str, Bound], keys: SkillsSpec, search: Search, router: Sequence[Model]
    ) -> None:
        """`router` is empty unless the file names models for it."""
        self._keys, self._search, self._router = keys, search, router
        self._commands = {
            command: name for name in reversed(list(bound)) for command in bound[name].commands
        } | {f"/{name}": name for name in bound}
        self.automatic = {  # a person is asked only about what somebody wanted
            name: each
            for name, each in bound.items()
            if each.skill.spec.trigger.mode in ("auto", "hybrid") and not each.skill.is_risky
        }
        self._routes: OrderedDict[object, tuple[float, dict[str, float]]] = OrderedDict()

    def commanded(self, message: str) -> str | None:
        found = _COMMAND.match(message)
        return self._commands.get(found[1].lower()) if found else None

    async def suggested(self, scene: Scene, active: Sequence[str]) -> list[str]:
        """The surest first. The router is asked only if keywords find nothing."""
        if all(name in active for name in self.automatic):
            return []
        phrases = {name: _phrases(each) for name, each in self.automatic.items()}
        near = await self._search.closeness(scene.question.text, phrases)
        trust = {name: each.skill.spec.metadata.confidence for name, each in self.automatic.items()}
        if found := self._sure({name: near[name] * trust[name] for name in near}):
            return found
        wanted = self._keys.router_enabled
        if wanted or (wanted is None and self._router):
            return self._sure(await self._routed(scene, near))[: self._keys.router_max_candidates]
        return []

    def _sure(self, confidence: Mapping[str, float]) -> list[str]:
        return [name for name in best_first(confidence) if confidence[name] >= self._least(name)]

    def _least(self, name: str) -> float:
        """An agent's own setting binds its skills too."""
        own, agents = self.automatic[name].skill.spec.trigger.min_confidence, self._keys
        is_set = "min_auto_confidence" in agents.model_fields_set
        return (
            agents.min_auto_confidence
            if own is None
            else max(own, agents.min_auto_confidence * is_set)
        )

    async def _routed(self, scene: Scene, near: Mapping[str, float]) -> dict[str, float]:
        key, now = (scene.owner, digest_of(scene.question.text.encode())), time.monotonic()
        if key in self._routes and now < self._routes[key][0]:
            return self._routes[key][1]
        offered = {name: _described(self.automatic[name]) for name in best_first(near)[:CANDIDATES]}
        chosen = await choose(scene, self._router or "classifier", "skills", offered)
        if chosen is not None:
            self._routes[key] = now + self._keys.router_cache_ttl_seconds, chosen
            if len(self._routes) > _ROUTES_KEPT:
                self._routes.popitem(last=False)
        return chosen or {}


def _phrases(bound: Bound) -> list[str]:
    spec = bound.skill.spec
    return list(filter(None, (*spec.trigger.keywords, spec.metadata.description)))


def _described(bound: Bound) -> str:
    return " ".join([line_of(bound, 300), *bound.skill.spec.trigger.intent_categories[:10]])
