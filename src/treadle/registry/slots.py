"""One name in the registry, and the way of its revisions. No I/O.

A revision that is offered becomes the candidate. It passes its checks, if it has any, then its
canary, if it has one, and then it is live. A newer offer or a rollback ends that at any point.
"""

from dataclasses import dataclass, replace
from typing import Any, Generic, Literal

import msgspec

from treadle.core.agents import AgentRecord, EventKind, RevisionEvent, Stage
from treadle.core.records import SessionKey, agent_id, digest_of
from treadle.registry.compiler import A, Built
from treadle.spec.problems import Problem

Status = Literal["initializing", "running", "stopped", "error"]
_AWAY_SECONDS = 3_600  # a file that is back sooner was not meant to be deleted
_AHEAD_KEPT, _LAG_SECONDS = 20, 600
_NO_CANDIDATE = {"candidate": "", "stage": "", "staged_at": 0.0, "note": ""}


@dataclass(frozen=True)
class Slot(Generic[A]):
    name: str
    record: AgentRecord | None = None  # None until a revision has been built
    live: Built[A] | None = None
    candidate: Built[A] | None = None
    errors: tuple[Problem, ...] = ()  # of its file as it is now
    broken: tuple[Problem, ...] = ()  # why the stored revision cannot be built here
    doubt: str = ""  # the live revision fails its checks now, on another model, say
    delay: str = ""  # why the candidate's checks have to wait
    is_stalled: bool = False  # they do so until the server's setup is mended
    running_since: float = 0.0
    missing_since: float | None = None
    initializing: bool = False
    # What this replica's own folder last held: None before the first look, and "" for no file.
    seen: str | None = ""
    # What the file has held on other replicas and not yet here, the oldest first, and since when.
    ahead: tuple[tuple[str, float], ...] = ()
    unlogged: tuple[RevisionEvent, ...] = ()

    @property
    def id(self) -> str:
        return self.record.id if self.record else agent_id(self.name)

    @property
    def is_deployed(self) -> bool:
        return self.record is not None and not self.record.retired

    @property
    def stage(self) -> Stage:
        return self.record.stage if self.record and self.is_deployed else ""

    @property
    def is_of_workflow(self) -> bool:
        """Such an agent is never the default one, unless it has that name."""
        if built := self.live or self.candidate:
            definition, file = built.definition, built.revision.entry
            return bool(definition.workflow or definition.team) or file.startswith("workflows/")
        return bool(self.record and self.record.source.startswith("workflows/"))

    @property
    def is_listed(self) -> bool:
        return self.is_deployed or bool(self.errors) or self.initializing

    @property
    def is_held(self) -> bool:
        """The candidate's file has since been broken or removed, so it is not promoted."""
        is_of_file = bool(self.record and self.record.candidate == self.record.disk_revision)
        return is_of_file and (bool(self.errors) or self.missing_since is not None)

    @property
    def awaits_checks(self) -> bool:
        """And has nothing to serve meanwhile."""
        return self.status == "initializing" and self.stage == "checking" and not self.is_stalled

    @property
    def status(self) -> Status:
        if self.record and self.is_deployed and self.record.stopped:
            return "stopped"
        if self.live:
            return "running"
        is_checking = self.stage == "checking" and not self.is_held
        return "initializing" if self.initializing or is_checking else "error"

    @property
    def error(self) -> str:
        lines = (
            *self.errors,
            *self.broken,
            self.record.note if self.record and self.stage else "",
            self.doubt,
        )
        return "\n".join(map(str, dict.fromkeys(filter(None, lines))))

    @property
    def for_trials(self) -> Built[A] | None:
        """What another agent's check hands work to. Agents may be checked together."""
        return self.live or (self.candidate if self.stage == "checking" else None)

    @property
    def is_unseen(self) -> bool:
        """It came from a file, which this replica's folder has not held since the start."""
        return self.seen is None and not self.errors and bool(self.record and self.record.source)

    def is_news(self, revision: str, now: float) -> bool:
        """Of a file. A replica whose folder lags must not bring back what others have replaced."""
        on_disk = self.record.disk_revision if self.record else ""
        if revision in (self.seen, on_disk):
            return False
        since = dict(self.ahead).get(revision)
        # A folder that looks current may have skipped it, so that it now comes for a second time.
        return since is None or (self.seen in (None, on_disk) and now - since > _LAG_SECONDS)

    def having_seen(self, revision: str) -> "Slot[A]":
        revisions = [each for each, _ in self.ahead]
        passed = revisions.index(revision) + 1 if revision in revisions else 0
        return replace(self, seen=revision, ahead=self.ahead[passed:])

    def with_stored(self, record: AgentRecord) -> "Slot[A]":
        """As another replica has made it. What is not at hand is built later."""
        at_hand = {each.revision.digest: each for each in (self.live, self.candidate) if each}
        old, is_deployed = self.record, not record.retired
        is_same, ahead = bool(old and old.revision == record.revision), self.ahead
        if record.disk_revision not in (self.seen, old and old.disk_revision):
            ahead += ((record.disk_revision, record.updated_at),)
        return replace(
            self,
            record=record,
            live=at_hand.get(record.revision) if is_deployed else None,
            candidate=at_hand.get(record.candidate) if is_deployed else None,
            broken=self.broken if is_same else (),
            doubt=self.doubt if is_same else "",
            delay="",
            is_stalled=False,
            ahead=ahead[-_AHEAD_KEPT:],
        )

    def built_for(self, session: SessionKey | None) -> Built[A] | None:
        """A session is in a canary for all of it, or for none."""
        candidate = self.candidate
        if session and candidate and self.stage == "canary":
            assert candidate.definition.spec.rollout is not None
            lot = digest_of(repr((candidate.revision.digest, *session)).encode())
            if int(lot[:8], 16) < candidate.definition.spec.rollout.share * 16**8:
                return candidate
        return self.live

    def with_record(self, now: float, **changes: Any) -> "Slot[A]":
        assert self.record is not None
        slot = replace(self, record=msgspec.structs.replace(self.record, updated_at=now, **changes))
        return slot if slot.is_deployed else replace(slot, live=None, candidate=None, doubt="")

    def offered(self, built: Built[A], now: float, by: str = "") -> "Slot[A]":
        """A stopped agent takes the revision and stays stopped."""
        digest, slot = built.revision.digest, self._present(now)
        if not built.revision.from_rpc:
            slot = slot.with_record(now, source=built.revision.entry, disk_revision=digest)
        assert slot.record is not None
        if digest == slot.record.candidate and slot.stage in ("checking", "canary"):
            return replace(slot, candidate=built)
        if digest == slot.record.revision:
            return slot._without_candidate(now).serving(built, now)
        slot = slot._without_candidate(now)
        if built.definition.spec.checks:
            return slot.staged(built, "checking", now, by)
        return slot.passed(built, now, by)

    def returned(self, built: Built[A], now: float) -> "Slot[A]":
        """Its file was gone. The same bytes undo no rollback, and skip no canary."""
        assert self.record is not None
        slot = self
        if now - self.record.updated_at < _AWAY_SECONDS:
            slot = self.with_record(now, retired=False, source=built.revision.entry)
            if built.revision.digest == self.record.disk_revision:
                return slot
        return slot.offered(built, now)

    def passed(self, built: Built[A], now: float, by: str = "") -> "Slot[A]":
        assert self.record is not None
        if built.definition.spec.rollout and self.record.revision and not self.broken:
            return self.staged(built, "canary", now, by)
        return self.promoted(built, now, by)

    def staged(
        self,
        built: Built[A],
        stage: Literal["checking", "failed", "canary", "withdrawn"],
        now: float,
        by: str = "",
        note: str = "",
    ) -> "Slot[A]":
        digest = built.revision.digest
        slot = self.with_record(now, candidate=digest, stage=stage, staged_at=now, note=note)
        return replace(slot, candidate=built, delay="", is_stalled=False)._logging(
            digest, stage, now, by, note
        )

    def promoted(self, built: Built[A], now: float, by: str = "", note: str = "") -> "Slot[A]":
        return self._made_live(built, now)._logging(built.revision.digest, "live", now, by, note)

    def restored(self, built: Built[A], now: float, by: str) -> "Slot[A]":
        slot = self._without_candidate(now)._made_live(built, now)
        return slot._logging(built.revision.digest, "restored", now, by)

    def serving(self, built: Built[A], now: float) -> "Slot[A]":
        """With the revision that its record names."""
        since = self.running_since if self.live else now
        return replace(self, live=built, broken=(), running_since=since)

    def _present(self, now: float) -> "Slot[A]":
        """An agent that was retired begins anew."""
        record = self.record or AgentRecord(self.id, self.name, now, now)
        slot = replace(self, record=record, missing_since=None)
        if not record.retired:
            return slot.with_record(now)
        disk = record.disk_revision if record.source else ""
        anew = {"retired": False, "revision": "", "disk_revision": disk, **_NO_CANDIDATE}
        return replace(slot.with_record(now, **anew), broken=())

    def _made_live(self, built: Built[A], now: float) -> "Slot[A]":
        slot = self.with_record(now, revision=built.revision.digest, **_NO_CANDIDATE)
        return replace(
            slot.serving(built, now), candidate=None, doubt="", delay="", is_stalled=False
        )

    def _without_candidate(self, now: float) -> "Slot[A]":
        if not (self.record and (digest := self.record.candidate)):
            return self
        slot = replace(
            self.with_record(now, **_NO_CANDIDATE), candidate=None, delay="", is_stalled=False
        )
        was_on_its_way = self.stage in ("checking", "canary")
        return slot._logging(digest, "superseded", now) if was_on_its_way else slot

    def _logging(
        self, digest: str, kind: EventKind, now: float, by: str = "", note: str = ""
    ) -> "Slot[A]":
        event = RevisionEvent(self.id, digest, kind, now, by, note)
        return replace(self, unlogged=(*self.unlogged, event))
