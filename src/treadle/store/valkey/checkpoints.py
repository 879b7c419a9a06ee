"""Expiring copies of the entries that a session is restored from. The journal stays the truth.

A copy counts only if its last entry is in the journal as it stands, to the microsecond. A journal
only grows, so the entries before that are too, whoever has held the session since. That also tells
a journal that went another way after a backup was restored.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

import msgspec

from treadle import __version__
from treadle.core.entries import Entry
from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.records import SessionRecord
from treadle.core.tasks import in_daemon_thread
from treadle.spec.storage import ValkeySpec
from treadle.store.valkey.belongings import Home
from treadle.store.valkey.link import AWAY, Link, lua

Journal = Callable[[SessionRecord, int], AsyncIterator[Entry]]  # its entries from a number on
STRIDE = 32  # entries from one checkpoint to the next. Fewer are not worth a request
_MOST_DUE = 1_000
_ENTRIES = msgspec.json.Decoder(Entry)
_GET = "return redis.call('GET', KEYS[1])"
_PUT = f"""{lua("belongings")}
if is_purged() then return end
redis.call('SET', KEYS[4], ARGV[3])
keep_for(ARGV[2], KEYS[4])
goes_with_session(ARGV[2], KEYS[4])
"""


class Checkpoints:
    def __init__(self, link: Link, spec: ValkeySpec) -> None:
        self._link, self._spec = link, spec
        self._due: dict[int, SessionRecord] = {}
        self._has_work = asyncio.Event()

    def note(self, session: SessionRecord, added: int) -> None:
        """After an append. What finds no room here waits for its next stride."""
        is_due = session.last_seq % STRIDE < added and self._is_worth_it(session)
        if is_due and len(self._due) < _MOST_DUE:
            self._due[session.number] = session
            self._has_work.set()

    async def restoring(self, session: SessionRecord, journal: Journal) -> AsyncIterator[Entry]:
        """The entries from `restore_from` on."""
        first = session.restore_from
        if copy := await self._copy_of(session):
            rest = journal(session, copy[-1].seq)
            if await anext(rest, None) == copy[-1]:
                for entry in copy:
                    yield entry
                async for entry in rest:
                    yield entry
                return
        async for entry in journal(session, first):
            yield entry

    async def keep_writing(self, journal: Journal) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._due:
                try:
                    await self._write(self._due.pop(next(iter(self._due))), journal)
                except TreadleError as error:
                    if error.cause not in (AWAY, "store_failed"):  # which are logged, once
                        log.warning("cannot write a checkpoint", why=error.loggable)

    def _is_worth_it(self, session: SessionRecord) -> bool:
        is_long = session.last_seq - session.restore_from + 1 >= STRIDE
        return is_long and bool(self._spec.checkpoint_seconds) and not self._link.problem

    def _name(self, session: SessionRecord) -> str:
        # Another version would drop the fields that it does not know.
        whose = session.number, session.created_at, session.owner, session.id
        return self._link.cipher.name("checkpoint", *whose, __version__)

    async def _copy_of(self, session: SessionRecord) -> list[Entry]:
        """Not yet checked against the journal. Empty if there is none that begins early enough."""
        if not self._is_worth_it(session):
            return []
        name, cipher = self._name(session), self._link.cipher
        try:
            if not (sealed := await self._link.run(_GET, [name])):
                return []
            copy = await in_daemon_thread(
                lambda: _ENTRIES.decode_lines(cipher.unseal(name, sealed))
            )
        except (TreadleError, msgspec.DecodeError) as error:
            if not (isinstance(error, TreadleError) and error.cause == AWAY):
                log.warning("a checkpoint is damaged; the journal is read in its place")
            return []
        wanted = [each for each in copy if session.restore_from <= each.seq <= session.last_seq]
        return wanted if wanted and wanted[0].seq == session.restore_from else []

    async def _write(self, session: SessionRecord, journal: Journal) -> None:
        """As many entries as fit."""
        lines, room = [], self._spec.checkpoint_bytes
        async for entry in self.restoring(session, journal):
            line = msgspec.json.encode(entry)
            if (room := room - len(line) - 1) < 0:
                break
            lines.append(line)
        if lines:
            name, cipher = self._name(session), self._link.cipher
            sealed = await in_daemon_thread(lambda: cipher.seal(name, b"\n".join(lines)))
            home, seconds = Home(session.number, session.created_at), self._spec.checkpoint_seconds
            keys = [*home.keys(cipher), name]
            await self._link.run(_PUT, keys, home.entry(cipher), seconds, sealed)
