"""Showing a watcher the text that a model is writing at another replica.

The watcher's replica asks for what follows the text that it has, so a lost notice costs nothing.
"""

import asyncio
import zlib
from collections.abc import Callable, Iterable

import msgspec

from treadle.core.model import Waiting
from treadle.core.records import SessionKey
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn
from treadle.store.fleet import Fleet

_TOPIC = "drafts"
_ASK_SECONDS = 0.1
_PIECE_CHARACTERS = 900  # a notice holds 8,000 bytes, encrypted and in base64


class _Piece(msgspec.Struct, frozen=True, array_like=True):
    session: int
    turn: int
    last_seq: int
    after: int  # the checksum of the text before it
    length: int  # of that text
    text: str | None = None  # None asks for it
    is_anew: bool = False  # the model has begun again


class Drafts:
    def __init__(self, fleet: Fleet, sessions: Callable[[], Iterable[Session]]) -> None:
        self._fleet, self._sessions = fleet, sessions
        self._heard: list[_Piece] = []
        self.has_mirrors = asyncio.Event()
        fleet.hear(_TOPIC, self._hear)

    async def keep_asking(self, followed: dict[SessionKey, Session]) -> None:
        """Runs until cancelled."""
        while await self.has_mirrors.wait():
            for session in followed.values():
                for mirror in session.mirrors:
                    if mirror.watched and session.record and _may_be_writing(mirror):
                        self._tell(_end_of(session.record.number, mirror))
            if not followed:
                self.has_mirrors.clear()
            await asyncio.sleep(_ASK_SECONDS)

    def _hear(self, notice: str | None) -> None:
        if notice:
            self._note(msgspec.msgpack.decode(self._fleet.revealed(notice), type=_Piece))

    def _note(self, piece: _Piece) -> None:
        if not self._heard:  # those that come together share one walk through the sessions
            asyncio.get_running_loop().call_soon(self._answer)
        self._heard.append(piece)

    def _answer(self) -> None:
        heard, self._heard = self._heard, []
        known = {each.record.number: each for each in self._sessions() if each.record}
        for piece in heard:
            session = known.get(piece.session)
            turns = (session.turns if piece.text is None else session.mirrors) if session else ()
            for turn in turns:
                if (turn.number, turn.last_seq) == (piece.turn, piece.last_seq):
                    (self._send_more if piece.text is None else _take)(turn, piece)

    def _send_more(self, turn: Turn, asked: _Piece) -> None:
        turn.watched, text = True, turn.draft
        is_anew = _checksum(text[: asked.length]) != asked.after
        more = text[0 if is_anew else asked.length :][:_PIECE_CHARACTERS]
        if turn.is_held_here and (more or is_anew):
            self._tell(msgspec.structs.replace(asked, text=more, is_anew=is_anew))

    def _tell(self, piece: _Piece) -> None:
        self._fleet.tell(_TOPIC, self._fleet.hidden(msgspec.msgpack.encode(piece)))
        self._note(piece)  # after a takeover, a turn and its mirror may both be here


def _take(mirror: Turn, piece: _Piece) -> None:
    if _checksum(mirror.draft) == piece.after:
        if piece.is_anew:
            mirror.announce(Waiting("The model begins its reply again."))
        if piece.text:
            mirror.add_text(piece.text)


def _end_of(session: int, mirror: Turn) -> _Piece:
    text = mirror.draft
    return _Piece(session, mirror.number, mirror.last_seq, _checksum(text), len(text))


def _may_be_writing(mirror: Turn) -> bool:
    progress = mirror.progress
    return bool(progress.started) and not (progress.tools.open_calls or progress.steps.run)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
