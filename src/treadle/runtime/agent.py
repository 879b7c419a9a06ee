"""An agent that is ready to take turns, and the one way to build it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from treadle.context.budget import Budget, at_least, plan_budget, reserve_for
from treadle.context.conversation import Conversation
from treadle.context.frame import Frame
from treadle.context.rom import compose_rom
from treadle.context.summary import INSTRUCTIONS
from treadle.core.entries import RETRIEVAL_TOOLS
from treadle.core.errors import Code, TreadleError
from treadle.core.model import ANY_TOOL
from treadle.core.progress import Progress
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Tool
from treadle.providers.selection import Model, Providers, UnknownProvider
from treadle.runtime.breakers import Breakers
from treadle.runtime.kit import Kit, assemble
from treadle.runtime.tool_references import check_references
from treadle.spec.agent import AgentSpec
from treadle.spec.llm import LlmSpec
from treadle.spec.problems import Report, SpecError, did_you_mean, rejected
from treadle.spec.project import Definition, Sources
from treadle.spec.tools import ServerToolsSpec
from treadle.tools.host import Host
from treadle.tools.toolbox import Stock, Toolbox

_FRAMES_KEPT = 32


@dataclass(frozen=True)
class Compressor:
    model: Model
    frame: Frame
    usable: int  # of its window, in tokens
    timeout_seconds: int


@dataclass(eq=False)
class Agent:
    """One revision with one list of tools. A turn keeps its own to the end."""

    spec: AgentSpec
    model: Model
    kit: Kit
    frame: Frame
    bare_frame: Frame  # without tools
    budget: Budget
    compressor: Compressor
    breakers: Breakers

    def __post_init__(self) -> None:
        self._variant = lru_cache(_FRAMES_KEPT)(partial(_variant, self.frame, self.kit))

    @property
    def has_tools(self) -> bool:
        return bool(self.kit.tools or set(self.spec.tools.builtin) & set(RETRIEVAL_TOOLS))

    def owed_call(self, progress: Progress) -> str:
        """The tool, or ANY_TOOL, that the turn has yet to call before it may answer."""
        required, tried = self.spec.tools.require_first, progress.tools.tried
        if required not in ("", ANY_TOOL) and (tool := self.kit.named(required)):
            required = tool.schema.name
        return "" if (tried if required == ANY_TOOL else required in tried) else required

    def frame_for(self, conversation: Conversation) -> Frame:
        """An agent without tools gets the retrieval tools once there is something to retrieve."""
        if not self.has_tools:
            return self.frame if conversation.hides_anything else self.bare_frame
        found, live = self.kit.offered(conversation.found), conversation.live
        withdrawn = frozenset(live.noticed("withdrawn") if live else ())
        owed = self.owed_call(live) if live else ""
        return self._variant(found, withdrawn, owed) if found or withdrawn or owed else self.frame


class _Supply(NamedTuple):
    """What can change under a revision."""

    server: ServerToolsSpec
    tools: Sequence[Tool]


@dataclass(eq=False)
class Deployment:
    """A built revision. It gives an agent with the tools that are to be had now."""

    definition: Definition
    model: Model
    rom: str
    stamps: bool
    compressor: Compressor
    stock: Stock
    host: Host
    breakers: Breakers = field(default_factory=Breakers)
    latest: Agent = field(init=False)
    _supply: _Supply = field(init=False)

    def problems(self) -> list[str]:
        return [problem for source in self.stock.sources for problem in source.problems()]

    async def for_turn(self) -> Agent:
        for source in self.stock.sources:
            await source.ready()
        return await self.current()

    async def current(self) -> Agent:
        tools = [tool for source in self.stock.sources for tool in source.tools()]
        supply = _Supply(self.host.settings().spec.tools, tools)
        if supply != self._supply:
            try:
                agent = await in_daemon_thread(lambda: self._assemble(supply, Report()))
            except SpecError as error:
                raise TreadleError(Code.FAILED_PRECONDITION, str(error)) from None
            self.latest, self._supply = agent, supply
        return self.latest

    def prepare(self, report: Report) -> None:
        """Blocks. With its own tools alone, as nothing may be connected yet."""
        self._supply = _Supply(self.host.settings().spec.tools, [])
        self.latest = self._assemble(self._supply, report)

    def _assemble(self, supply: _Supply, report: Report) -> Agent:
        spec, model, window = self.definition.spec, self.model, self.model.window
        kit = assemble(
            spec.tools, supply.server, self.stock.fixed, supply.tools, self.host.threads, window
        )
        weight = Frame(self.rom, kit.shown, model.settings, window, stamps=self.stamps).weight
        fixed = at_least(weight, window) + kit.found_tokens
        budget = plan_budget(self.definition, window, model.settings.max_tokens, fixed, report)
        bare = _frame(self.rom, model, budget.reserve, stamps=self.stamps)
        frame = bare.with_tools(kit.shown)
        return Agent(spec, model, kit, frame, bare, budget, self.compressor, self.breakers)


def _variant(
    frame: Frame, kit: Kit, found: frozenset[str], withdrawn: frozenset[str], owed: str
) -> Frame:
    offered = (*frame.tools, *(kit.deferred[name] for name in found))
    schemas = {schema.name: schema for schema in offered if schema.name not in withdrawn}
    can_call = owed in schemas or (owed == ANY_TOOL and schemas)
    return frame.with_tools(schemas.values(), owed if can_call else "")


@dataclass(frozen=True)
class AgentBuilder:
    providers: Providers
    tools: Toolbox

    def build(self, definition: Definition, sources: Sources, report: Report) -> Deployment:
        spec = definition.spec
        model = self._model(definition, "llm", spec.llm, report)
        stock = self.tools.stock(definition, sources, report)
        for index, name in enumerate(spec.memory.keep_whole):
            if name not in stock.fixed and not stock.sources:
                place = definition.place("memory", "keep_whole", index)
                hint = did_you_mean(name, stock.fixed)
                report.warn(place, f'the agent has no tool "{name}".{hint}')
        stamps = not model.is_small if spec.memory.timestamps is None else spec.memory.timestamps
        rom_name = "none" if model.is_small and "rom" not in spec.model_fields_set else spec.rom
        rom = compose_rom(definition, rom_name, sources, report, stamps=stamps)
        compressor = self._compressor(definition, report)
        deployment = Deployment(definition, model, rom, stamps, compressor, stock, self.tools.host)
        deployment.prepare(report)
        check_references(definition, stock, deployment.latest.kit, report)
        return deployment

    def forget(self) -> None:
        self.tools.forget()

    def _model(self, definition: Definition, key: str, llm: LlmSpec, report: Report) -> Model:
        place = definition.place(key, "provider")
        try:
            model = self.providers.select(llm)
        except UnknownProvider as error:
            raise rejected(place, str(error)) from None
        if model.problem:
            report.warn(place, model.problem)
        return model

    def _compressor(self, definition: Definition, report: Report) -> Compressor:
        spec = definition.spec
        # The stop sequences and the length of an answer are not meant for a summary.
        llm = spec.llm.model_copy(update={"stop_sequences": (), "max_tokens": None})
        if own := spec.compressor_llm:
            changes = {key: getattr(own, key) for key in own.model_fields_set}
            llm = own if own.provider else llm.model_copy(update=changes)
        model = self._model(definition, "compressor_llm" if own else "llm", llm, report)
        reserve = reserve_for(model.window, llm.reserved_output_tokens, model.settings.max_tokens)
        frame = _frame(INSTRUCTIONS, model, reserve, stamps=True)
        timeout = spec.memory.memory_compression.timeout_seconds
        return Compressor(model, frame, model.window - reserve, timeout)


def _frame(rom: str, model: Model, reserve: int, *, stamps: bool) -> Frame:
    """Providers refuse a request unless its prompt and its longest reply fit together."""
    longest = model.settings.max_tokens
    settings = replace(model.settings, max_tokens=longest and min(longest, reserve))
    return Frame(rom, (), settings, model.window, stamps=stamps)
