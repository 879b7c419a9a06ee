"""What the runtime lends to a faculty: who asks, the turn, and models for side jobs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from treadle.context.budget import reserve_for
from treadle.context.conversation import Conversation
from treadle.core.entries import Entry, ModelRole, Purpose, Question
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.json_text import object_in
from treadle.core.model import Finished, Image, Message, ModelRequest
from treadle.core.progress import Progress
from treadle.core.records import SessionRecord
from treadle.core.text import clip_bytes
from treadle.core.tool import ToolContext
from treadle.providers.model import Model
from treadle.spec.agent import AgentSpec

if TYPE_CHECKING:
    from treadle.knowledge.faculty import Faculty

T = TypeVar("T")
CallModel = Callable[
    [Purpose, Sequence[Model], Callable[[Model], ModelRequest]], Awaitable[Finished]
]
_BYTES_A_TOKEN = 2  # on the low side, as nothing is counted


class NoAnswer(TreadleError):
    """A model failed at a side job, was too slow or too dear, or wrote nonsense."""


@dataclass(frozen=True)
class Job:
    """For a model."""

    purpose: Purpose
    by: ModelRole | Sequence[Model]
    instructions: str
    material: str  # its end is cut off if the model has no room for it
    seconds: float = 30
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Visit:
    """A user with an agent, in a turn or not."""

    owner: str
    agent_id: str
    spec: AgentSpec
    faculties: Sequence["Faculty"]
    roles: Mapping[ModelRole, tuple[Model, ...]]
    _call: CallModel

    @property
    def is_trial(self) -> bool:
        """A check or a replay, which must leave nothing behind."""
        return self.owner == TRIAL_USER

    def material_bytes(self, role: ModelRole) -> int:
        """How much a job may hold, with its instructions, for nothing to be cut off."""
        return min(map(_room, self.roles[role]))

    async def write(self, job: Job) -> str:
        """Budgets apply, and the call counts as usage. Raises NoAnswer."""
        chain = self.roles[job.by] if isinstance(job.by, str) else job.by
        if not (models := [model for model in chain if not model.is_human]):
            raise NoAnswer(Code.FAILED_PRECONDITION, "A person does no side jobs.")
        try:
            async with asyncio.timeout(job.seconds):
                return (await self._call(job.purpose, models, lambda m: _request(job, m))).text
        except TimeoutError:
            message = f"The model gave no answer within {job.seconds:g} s."
            raise NoAnswer(Code.DEADLINE_EXCEEDED, message) from None
        except TreadleError as error:
            raise NoAnswer(error.code, error.loggable, error.cause) from None

    async def consult(self, job: Job, form: type[T]) -> T:
        """The same, for a model that was told to answer with one JSON object."""
        text = await self.write(job)
        try:
            return object_in(text, form)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            message = "The model's answer was not the JSON that it was asked for."
            raise NoAnswer(Code.FAILED_PRECONDITION, message, "model_nonsense") from None


@dataclass(frozen=True, kw_only=True)
class Scene(Visit):
    """A turn. Everything here is only to be read."""

    session: SessionRecord  # as it was when this was made
    conversation: Conversation
    progress: Progress
    entries: Callable[[int, int], AsyncIterator[Entry]]  # of the session: first and last
    approve: Callable[[str, str, Mapping[str, Any], str], Awaitable[bool]]  # as Asker takes them
    room: Callable[[], Awaitable[int]]  # the tokens that may still be added to the turn

    @property
    def question(self) -> Question:
        assert self.progress.question is not None
        return self.progress.question


@dataclass(frozen=True, kw_only=True)
class SceneContext(ToolContext):
    _scene: Callable[[], Scene] = field(repr=False, compare=False)


def scene_of(caller: ToolContext) -> Scene:
    assert isinstance(caller, SceneContext)
    return caller._scene()


def _reserve(model: Model) -> int:
    return reserve_for(model.window, model.spec.reserved_output_tokens, model.spec.max_tokens)


def _room(model: Model) -> int:
    return (model.window - _reserve(model)) * _BYTES_A_TOKEN


def _request(job: Job, model: Model) -> ModelRequest:
    longest = model.settings.max_tokens and min(model.settings.max_tokens, _reserve(model))
    settings = msgspec.structs.replace(model.settings, max_tokens=longest)
    material = clip_bytes(job.material, max(_room(model) - len(job.instructions), 100))
    messages = [Message("user", material, images=job.images)]
    return ModelRequest(settings, job.instructions, messages, watched=False, window=model.window)
