"""A Chat Completions request, and whether it holds all that the script says came before."""

from functools import lru_cache
from itertools import dropwhile

from msgspec import Struct

from bench.harness import script

_SYSTEM_ROLES = ("system", "developer")


class _Part(Struct):
    text: str = ""


class _Function(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    """Also a tool's declaration, which has the same shape."""

    function: _Function
    id: str = ""


class Message(Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content or ())


class Request(Struct):
    messages: list[Message]
    tools: list[_Call] | None = None
    stream: bool = False

    def place(self) -> tuple[str, int] | None:
        """Of its last question."""
        asked = next((each for each in reversed(self.messages) if each.role == "user"), None)
        return script.place_of(asked.text) if asked else None

    def wants_calls(self, session: str) -> bool:
        return script.plot_of(session) == "tools" and self.messages[-1].role == "user"

    def is_whole(self, session: str, turn: int) -> bool:
        """A server may add text to a message, as Treadle adds the time, but drop none."""
        said = list(dropwhile(lambda each: each.role in _SYSTEM_ROLES, self.messages))
        system = self.messages[: len(self.messages) - len(said)]
        expected = [each for number in range(turn) for each in _messages(session, number)]
        expected += _messages(session, turn)[: 1 if self.wants_calls(session) else -1]
        offered = {tool.function.name for tool in self.tools or ()}
        return (
            any(script.SYSTEM_PROMPT in each.text for each in system)
            and all(tool.__name__ in offered for tool in script.AGENTS[script.agent_of(session)])
            and len(said) == len(expected)
            and all(map(_holds, said, expected))
        )


def calls(session: str, turn: int) -> list[_Call]:
    arguments = f'{{"item":"{script.item(session, turn)}"}}'
    return [
        _Call(_Function(name, arguments), f"call_{turn}_{name}")
        for name in script.results(session, turn)
    ]


@lru_cache(4_096)
def _messages(session: str, turn: int) -> list[Message]:
    between = []
    if script.plot_of(session) == "tools":
        made, results = calls(session, turn), script.results(session, turn)
        between = [
            Message("assistant", "", made),
            *(Message("tool", results[each.function.name], None, each.id) for each in made),
        ]
    asked, answered = script.question(session, turn), script.answer(session, turn)
    return [Message("user", asked), *between, Message("assistant", answered)]


def _holds(got: Message, wanted: Message) -> bool:
    if wanted.tool_calls:  # whose arguments a server may space in its own way
        return got.role == wanted.role and wanted.tool_calls == [
            _Call(_Function(each.function.name, each.function.arguments.replace(" ", "")), each.id)
            for each in got.tool_calls or ()
        ]
    return (
        got.role == wanted.role
        and got.tool_call_id == wanted.tool_call_id
        and wanted.content in got.text
    )
