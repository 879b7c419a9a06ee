"""A built revision, and the one way to build it."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from treadle.context.budget import at_least, plan_budget, reserve_for
from treadle.context.frame import Frame
from treadle.context.rom import compose_rom
from treadle.context.summary import INSTRUCTIONS
from treadle.core.entries import ModelRole, Question
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.model import ToolSchema
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Tool, ToolSource
from treadle.knowledge.faculty import Blueprint, Faculty
from treadle.knowledge.knowledge import Knowledge
from treadle.providers.model import Model
from treadle.providers.selection import Providers
from treadle.runtime.breakers import Breakers
from treadle.runtime.building.agent import Agent, Compressor
from treadle.runtime.building.case_references import check_cases
from treadle.runtime.building.cast import ROLES, Cast, Switches
from treadle.runtime.building.kit import assemble
from treadle.runtime.building.roles import cast_as, check_grants, limited_to, share_of
from treadle.runtime.building.skill_tools import stock_for
from treadle.runtime.building.tool_references import check_references
from treadle.runtime.models.budgets import warn_of_unknown_prices
from treadle.spec.budget import AllowanceSpec, BudgetSpec
from treadle.spec.problems import Report, SpecError, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.spec.tools import ServerToolsSpec
from treadle.tools.host import Host
from treadle.tools.toolbox import Stock, Toolbox

_SWITCHED_KEPT = 32
Roles = Mapping[ModelRole, tuple[Model, ...]]


class _Supply(NamedTuple):
    """What can change under a revision."""

    server: ServerToolsSpec
    tools: Sequence[Tool]
    described: Sequence[ToolSchema]  # a faculty's tool may tell of other agents
    lists: tuple[tuple[str, ...], ...] = ()  # this and the next are one turn's
    lent: tuple[str, ...] = ()


class _Rom(NamedTuple):
    text: str
    stamps: bool


@dataclass(eq=False)
class Deployment:
    """It gives an agent with the tools that are to be had now, on the models that are wanted."""

    definition: Definition
    cast: Cast
    roles: Roles  # as the file has them
    roms: Mapping[bool, _Rom]  # by whether the model is small
    stock: Stock
    host: Host
    faculties: tuple[Faculty, ...]
    lendable: Mapping[str, Tool]
    templates: dict[str, "Deployment"] = field(default_factory=dict)  # by the role that they play
    breakers: Breakers = field(default_factory=Breakers)
    latest: Agent = field(init=False)
    _supply: _Supply = field(init=False)
    _switched: OrderedDict[object, tuple[_Supply, Agent]] = field(default_factory=OrderedDict)

    @property
    def model(self) -> Model:
        return self.roles["agent"][0]

    @property
    def models(self) -> list[Model]:
        return [model for chain in self.roles.values() for model in chain]

    def problems(self) -> list[str]:
        parts: list[ToolSource | Faculty] = [*self.stock.sources, *self.faculties]
        return list(dict.fromkeys(problem for part in parts for problem in part.problems()))

    async def for_turn(self, switches: Switches, question: Question) -> Agent:
        for source in self.stock.sources:
            await source.ready()
        if question.role:
            agent = await self.templates[question.role].switched(switches, question)
        elif question.tool_lists or question.lent_tools:
            agent = await self.switched(switches, question)
        else:
            agent = await self.current(switches)
        return agent if question.max_cost is None else limited_to(agent, question.max_cost)

    async def current(self, switches: Switches | None = None) -> Agent:
        """What the operator has since taken away, or made too small, ends a switch."""
        if switches:
            try:
                return await self.switched(switches)
            except TreadleError as error:
                name, why = self.definition.spec.name, error.message
                log.warning("a switch has lapsed; using the file's models", agent=name, why=why)
        if (supply := self._supply_now()) != self._supply:
            agent = await _built(lambda: self._assemble(self.roles, supply, Report()))
            self.latest, self._supply = agent, supply
        return self.latest

    async def switched(self, switches: Switches, question: Question | None = None) -> Agent:
        """Raises TreadleError unless a caller may choose these models, and the agent fits them."""

        def build() -> Agent:
            for role, choice in switches.items():
                self.cast.chosen(role, choice)
            roles = {role: self.cast.chain(role, switches) for role in ROLES}
            return self._assemble(roles, supply, Report())

        supply = self._supply_now()
        if question:
            supply = supply._replace(lists=question.tool_lists, lent=question.lent_tools)
        key = frozenset(switches.items()), supply.lists, supply.lent
        kept = self._switched.get(key)
        if kept is None or kept[0] != supply:
            kept = supply, await _built(build)
        self._switched[key] = kept
        self._switched.move_to_end(key)
        if len(self._switched) > _SWITCHED_KEPT:
            self._switched.popitem(last=False)
        return kept[1]

    def prepare(self, report: Report, *lists: tuple[str, ...]) -> None:
        """Blocks. With its own tools alone, as nothing may be connected yet."""
        self._supply = _Supply(self.host.settings().spec.tools, [], self._described(), lists)
        self.latest = self._assemble(self.roles, self._supply, report)

    def _supply_now(self) -> _Supply:
        tools = [tool for source in self.stock.sources for tool in source.tools()]
        return _Supply(self.host.settings().spec.tools, tools, self._described())

    def _described(self) -> list[ToolSchema]:
        return [tool.schema for faculty in self.faculties for tool in faculty.tools]

    def _assemble(self, roles: Roles, supply: _Supply, report: Report) -> Agent:
        compressors = tuple(_compressor(each) for each in roles["compressor"] if not each.is_human)

        lent = {name: self.lendable[name] for name in supply.lent}
        stock = dataclasses.replace(self.stock, lent=lent)

        def on(model: Model, fallbacks: tuple[Agent, ...] = ()) -> Agent:
            spec, window, (rom, stamps) = (
                self.definition.spec,
                model.window,
                self.roms[model.is_small],
            )
            kit = assemble(
                spec.tools,
                supply.server,
                stock,
                supply.tools,
                self.host.threads,
                window,
                supply.lists,
            )
            weight = Frame(rom, kit.shown, model.settings, window, stamps=stamps).weight
            fixed = at_least(weight, window) + kit.extra_tokens
            budget = plan_budget(self.definition, model.spec, window, fixed, report)
            bare = _frame(rom, model, budget.reserve, stamps=stamps)
            frame = bare.with_tools(kit.shown)
            return Agent(
                spec,
                model,
                kit,
                frame,
                bare,
                budget,
                compressors,
                roles,
                self.breakers,
                self.faculties,
                fallbacks,
            )

        first, *others = roles["agent"]
        return on(first, tuple(map(on, others)))


class AgentBuilder(Struct, frozen=True):
    providers: Providers
    tools: Toolbox
    knowledge: Knowledge

    def build(self, definition: Definition, sources: Sources, report: Report) -> Deployment:
        spec, host = definition.spec, self.tools.host
        cast = Cast(spec, self.providers)
        roles = _roles(cast, definition, report)
        window = roles["agent"][0].window
        faculties = self.knowledge.faculties(
            Blueprint(definition, sources, report, window, cast.choose, host.guard.is_secret)
        )
        stock = stock_for(self.tools, definition, faculties, sources, report)
        for index, name in enumerate(spec.memory.keep_whole):
            if name not in stock.fixed and not stock.sources:
                place = definition.place("memory", "keep_whole", index)
                hint = did_you_mean(name, stock.fixed)
                report.warn(place, f'the agent has no tool "{name}".{hint}')
        roms = _roms(definition, faculties, sources, report)
        deployment = Deployment(
            definition, cast, roles, roms, stock, host, faculties, self.knowledge.lendable
        )
        deployment.prepare(report)
        check_references(definition, stock, deployment.latest.kit, report)
        check_cases(definition, stock, deployment.latest, report)
        warn_of_unknown_prices(definition, host.settings().spec.budget, deployment.models, report)
        for index, policy in enumerate(spec.ephemeral_agents):
            deployment.templates[policy.role] = self._template(deployment, index, sources, report)
        return deployment

    def _template(
        self, parent: Deployment, index: int, sources: Sources, report: Report
    ) -> Deployment:
        """It has some of its parent's very tools, under the same rules, and so no others."""
        policy = parent.definition.spec.ephemeral_agents[index]
        definition, granted = cast_as(parent.definition, index), policy.template.tools.names
        cast = Cast(definition.spec, self.providers)
        stock, faculties = share_of(parent.stock, parent.faculties, granted)
        roles = _roles(cast, definition, report)
        roms = _roms(definition, faculties, sources, report)
        built = Deployment(
            definition, cast, roles, roms, stock, parent.host, faculties, parent.lendable
        )
        built.prepare(report, granted)
        if not stock.sources:  # whose tools are not known yet
            check_grants(definition, granted, parent.latest.kit, report)
        limit = BudgetSpec(turn=AllowanceSpec(dollars=policy.cost_limit_usd))
        warn_of_unknown_prices(definition, limit, built.models, report)
        return built

    def forget(self) -> None:
        self.tools.forget()


async def _built(build: Callable[[], Agent]) -> Agent:
    try:
        return await in_daemon_thread(build)
    except SpecError as error:
        raise TreadleError(Code.FAILED_PRECONDITION, str(error)) from None


def _roles(cast: Cast, definition: Definition, report: Report) -> Roles:
    roles = cast.check(definition, report)
    if plain := [role for role in ROLES if role not in roles]:
        roles |= dict.fromkeys(plain, cast.chain(plain[0], {}))
    return roles


def _roms(
    definition: Definition, faculties: Sequence[Faculty], sources: Sources, report: Report
) -> dict[bool, _Rom]:
    return {small: _rom(definition, small, faculties, sources, report) for small in (False, True)}


def _rom(
    definition: Definition,
    is_small: bool,
    faculties: Sequence[Faculty],
    sources: Sources,
    report: Report,
) -> _Rom:
    spec = definition.spec
    stamps = not is_small if spec.memory.timestamps is None else spec.memory.timestamps
    name = "none" if is_small and "rom" not in spec.model_fields_set else spec.rom
    own = compose_rom(definition, name, sources, report, stamps=stamps)
    return _Rom("\n\n".join(filter(None, (own, *(each.rom for each in faculties)))), stamps)


def _compressor(model: Model) -> Compressor:
    reserve = reserve_for(model.window, model.spec.reserved_output_tokens, model.spec.max_tokens)
    frame = _frame(INSTRUCTIONS, model, reserve, stamps=True)
    return Compressor(model, frame, model.window - reserve)


def _frame(rom: str, model: Model, reserve: int, *, stamps: bool) -> Frame:
    """Providers refuse a request unless its prompt and its longest reply fit together."""
    longest = model.settings.max_tokens
    settings = replace(model.settings, max_tokens=longest and min(longest, reserve))
    return Frame(rom, (), settings, model.window, stamps=stamps)
