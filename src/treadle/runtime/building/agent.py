"""An agent that is ready to take turns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from treadle.context.budget import Budget
from treadle.context.conversation import Conversation
from treadle.context.frame import Frame
from treadle.core.entries import RETRIEVAL_TOOLS, ModelRole
from treadle.core.model import ANY_TOOL
from treadle.core.progress import Progress
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.skills.skills import Skills
from treadle.providers.model import Model
from treadle.runtime.breakers import Breakers
from treadle.runtime.building.kit import Kit
from treadle.spec.agent import AgentSpec

_FRAMES_KEPT = 32


@dataclass(frozen=True)
class Compressor:
    model: Model
    frame: Frame
    usable: int  # of its window, in tokens


@dataclass(eq=False)
class Agent:
    """One revision with one list of tools, on one model. A turn keeps its own to the end."""

    spec: AgentSpec
    model: Model
    kit: Kit
    frame: Frame
    bare_frame: Frame  # without tools
    budget: Budget
    compressors: tuple[Compressor, ...]  # in the order in which they are tried
    roles: Mapping[ModelRole, tuple[Model, ...]]  # each a model and its fallbacks
    breakers: Breakers
    faculties: tuple[Faculty, ...]
    fallbacks: tuple["Agent", ...] = ()  # the same, on the other models of its chain

    def __post_init__(self) -> None:
        self._variant = lru_cache(_FRAMES_KEPT)(partial(_variant, self.frame, self.kit))

    @cached_property
    def has_tools(self) -> bool:
        return bool(self.kit.tools or set(self.spec.tools.builtin) & set(RETRIEVAL_TOOLS))

    @cached_property
    def skills(self) -> Skills | None:
        return Skills.among(self.faculties)

    @property
    def skill_tokens(self) -> int:
        """The most that active skills take."""
        return self.skills.budget(self.model.window) if self.skills else 0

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
        live = conversation.live
        owed = self.owed_call(live) if live else ""
        if not (conversation.skills or conversation.found or owed or (live and live.notices)):
            return self.frame
        lent, off = self.kit.under(conversation.skills)
        found = self.kit.offered(conversation.found) | lent
        withdrawn = (off - self.kit.locked).union(live.noticed("withdrawn") if live else ())
        found -= off
        return self._variant(found, withdrawn, owed) if found or withdrawn or owed else self.frame


def _variant(
    frame: Frame, kit: Kit, found: frozenset[str], withdrawn: frozenset[str], owed: str
) -> Frame:
    offered = (*frame.tools, *(kit.tools[name].schema for name in found))
    schemas = {schema.name: schema for schema in offered if schema.name not in withdrawn}
    can_call = owed in schemas or (owed == ANY_TOOL and schemas)
    return frame.with_tools(schemas.values(), owed if can_call else "")
