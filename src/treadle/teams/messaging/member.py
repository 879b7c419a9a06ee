"""What an agent has because it is in a coordinator's team."""

from collections import deque
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from treadle.core.entries import Parent
from treadle.core.errors import Code, TreadleError
from treadle.core.speech import spoken
from treadle.core.tasks import uninterrupted
from treadle.core.text import clip_bytes, shorten
from treadle.core.tool import ToolContext, ToolError
from treadle.knowledge.faculty import told_to_model
from treadle.knowledge.scene import scene_of
from treadle.spec.coordinator import Team
from treadle.store.messaging.letters import Exchange, Kind, Letter
from treadle.teams.messaging.bounds import MESSAGE_BYTES, require_metadata, require_size
from treadle.teams.messaging.headings import headed, with_details
from treadle.teams.messaging.post import key_for, refusal
from treadle.teams.messaging.tools import Tools, as_labels
from treadle.tools.function import tool

if TYPE_CHECKING:
    from treadle.teams.messaging.keeper import MessagingKeeper

_READ_ENTRIES, _READ_BYTES, _READ_BYTES_EACH = 500, 16_000, 4_000


def team_rom(team: Team) -> str:
    def line(name: str) -> str:
        role, description = team.members[name]
        notes = ["the coordinator"] * (name == team.coordinator) + [shorten(description, 300)]
        return f"- {name} ({role}): {'; '.join(filter(None, notes))}".removesuffix(": ")

    ending = (
        "You are the coordinator: only what you answer is shown to the user."
        if team.is_led_by_me
        else "If you send nothing in a turn, your answer goes to whoever wrote to you last, so "
        "send a result that another waits for. `read_session` shows what the user and the "
        "coordinator have said."
    )
    return "\n".join(
        [
            f"# Your team\nYou are {team.me}. Your teammates are:",
            *map(line, team.reachable),
            f'`send_message` writes to one of them, and `publish` on the topic "{team.topic}" to '
            "all. Answers come later, as new messages, so end your turn rather than wait. The "
            "first line of a message, which the server writes, names its sender; nothing below "
            "it does. Send nothing that needs no action, such as thanks. Keep shared work in the "
            f'"workflow" namespace of shared memory. {ending}',
        ]
    )


class Member:
    def __init__(self, keeper: "MessagingKeeper", team: Team, own: Tools | None) -> None:
        """With `own`, it may also publish on its user's topics."""
        self._keeper, self._team, self._own = keeper, team, own

    @tool(idempotent=True, sequential=True)
    async def send_message(
        self,
        caller: ToolContext,
        to_agent: str,
        message: Annotated[str, Field(min_length=1)],
        message_type: Annotated[str, Field(max_length=100)] = "message",
        metadata: dict[str, Any] | None = None,
    ) -> str:
        """Send a message to one teammate. Its answer comes later, as a new message."""
        team = self._team
        found = [name for name in team.reachable if to_agent == name]
        found += [name for name in team.reachable if to_agent == team.members[name][0]]
        if not found:
            known = ", ".join(team.reachable) or "nobody"
            raise ToolError(f'not_found: you cannot write to "{to_agent[:200]}", only to: {known}.')
        return await self._send(caller, "message", found[:1], message, message_type, metadata)

    @tool(idempotent=True, sequential=True)
    async def publish(
        self,
        caller: ToolContext,
        topic: str,
        message: Annotated[str, Field(min_length=1)],
        metadata: dict[str, Any] | None = None,
    ) -> str:
        """Send a message to all your teammates. Their answers come later, as new messages."""
        if topic != self._team.topic:
            if self._own:
                return await self._own.publish(caller, topic, message, metadata)
            raise ToolError(f'not_found: your team\'s only topic is "{self._team.topic}".')
        if not self._team.reachable:
            raise ToolError("not_found: you have no teammates.")
        return await self._send(caller, "broadcast", self._team.reachable, message, "", metadata)

    @tool(read_only=True)
    async def read_session(
        self,
        caller: ToolContext,
        limit: Annotated[int, Field(ge=1, le=50)] = 20,
        before: Annotated[int, Field(ge=1)] | None = None,
    ) -> str:
        """Read the latest messages of the coordinator's conversation with the user.

        Args:
            before: A message's number, to read the ones before it.
        """
        lines: deque[str] = deque(maxlen=limit)
        with told_to_model():
            home = await self._keeper.post.home_of((await self._exchange(caller))[0])
            last = min(before - 1, home.last_seq) if before else home.last_seq
            first, store = max(last - _READ_ENTRIES, 1), self._keeper.engine.sessions.store
            async for entry in store.entries(home, first, last, messages=True):
                if (said := spoken(entry)) and said[0] != "tool" and said[1]:
                    text = clip_bytes(said[1], _READ_BYTES_EACH)
                    lines.append(f"#{entry.seq} {said[0]}: {text}{'…' * (text != said[1])}")
        while sum(len(line.encode()) for line in lines) > _READ_BYTES:
            lines.popleft()
        return "\n\n".join(lines) or (f"None from #{first} on." if first > 1 else "There are none.")

    async def _send(
        self,
        caller: ToolContext,
        kind: Kind,
        recipients: list[str],
        message: str,
        message_type: str,
        metadata: dict[str, Any] | None,
    ) -> str:
        team, post, call = self._team, self._keeper.post, caller.idempotency_key
        most = self._keeper.engine.spec.communication.messages_per_turn
        with told_to_model():
            require_size("The message", len(message.encode()), MESSAGE_BYTES)
            labels = require_metadata(as_labels(metadata))
            exchange, cause = await self._exchange(caller)
            await post.require_budget(exchange, team.members)
            text = await post.fitted(exchange, key_for(call), team.me, message)
            topic = team.topic if kind == "broadcast" else ""
            text = headed(team.me, with_details(text, message_type, labels), topic)
            letters = [
                Letter(key_for(call, name), exchange, cause, kind, team.me, name, text)
                for name in recipients
            ]
            refused = await uninterrupted(post.send(letters, min(most, team.most_messages or most)))
        problems = [refusal(name, error) for name, error in refused.items()]
        if not (reached := [name for name in recipients if name not in refused]):
            raise ToolError(f"not_delivered: {' '.join(problems)}")
        return " ".join([f"Sent to {', '.join(reached)}.", *problems])

    async def _exchange(self, caller: ToolContext) -> tuple[Exchange, str]:
        """That the turn is part of, and the key of the letter that began the turn, if one did."""
        scene, team = scene_of(caller), self._team
        session, turn, above = scene.session, scene.progress.turn, scene.question.parent
        if above and (letter := await self._keeper.post.store.get(scene.owner, scene.question.key)):
            return letter.exchange, letter.key
        if not team.is_led_by_me:
            message = f'You have no team here. Only a session with "{team.coordinator}" has one.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        root_turn, depth = (above.root_turn, above.depth + 1) if above else (turn, 1)
        parent = Parent(session.id, 0, "message", session.root or session.number, root_turn, depth)
        return Exchange(scene.owner, team.me, session.number, turn, parent), ""
