"""The `human` provider: a person answers in the model's place."""

from collections.abc import AsyncGenerator

from msgspec import Struct

from treadle.context.render import without_stamp
from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Finished, ModelEvent, ModelRequest
from treadle.core.text import shorten
from treadle.runtime.session import Session
from treadle.runtime.tooling.asking import Asker
from treadle.runtime.turn import Turn

_MESSAGES_SHOWN, _CHARACTERS_SHOWN = 20, 4_000


class Person(Struct, frozen=True):
    """Is asked as for an approval, so the question outlives a restart and is answered once."""

    session: Session
    turn: Turn
    seconds: float

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        # Not the system prompt: the caller sees the question too.
        shown = [
            {"role": each.role, "text": without_stamp(each).text[:_CHARACTERS_SHOWN]}
            for each in request.messages[-_MESSAGES_SHOWN:]
            if each.text
        ]
        call_id = f"reply-{self.turn.progress.model_calls + 1}-{request.settings.model}"
        asker = Asker(self.session, self.turn, call_id, "human", {"conversation": shown})
        question = shorten(self.turn.question.text, _CHARACTERS_SHOWN)
        decision = await asker.ask("question", question, self.seconds)
        if self.turn.is_trial:
            raise ProviderError(Fault.SETUP, "A check or a replay cannot ask a person to answer")
        if decision.verdict == "expired":
            raise ProviderError(Fault.PASSING, f"Nobody answered within {self.seconds:g} s")
        if decision.verdict == "denied":
            raise ProviderError(Fault.PASSING, "A person declined to answer", said=decision.text)
        yield Finished(decision.text or "Approved.")

    async def aclose(self) -> None:
        pass
