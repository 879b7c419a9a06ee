"""What faculties do once a turn has been answered. Nobody waits for it."""

import asyncio
from collections import deque

from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.tasks import cancel_and_wait
from treadle.knowledge.scene import Scene
from treadle.runtime.session import Session
from treadle.runtime.session_cache import SessionCache

_WAITING_TURNS = 64  # of one session; a faculty that must miss none keeps its own mark


class Afterwork:
    """A session's turns are taken in order, and sessions side by side."""

    def __init__(self, sessions: SessionCache, max_sessions: int) -> None:
        self._sessions, self._max_sessions = sessions, max_sessions
        self._running: dict[Session, tuple[asyncio.Task[None], deque[Scene]]] = {}

    def add(self, session: Session, scene: Scene) -> None:
        if not any(faculty.works_after_turns for faculty in scene.faculties):
            return
        if session in self._running and not self._running[session][0].done():
            self._running[session][1].append(scene)
        elif len(self._running) < self._max_sessions:
            self._begin(session, deque([scene], _WAITING_TURNS))

    async def cancel(self, session: Session) -> None:
        if session in self._running:
            await cancel_and_wait([self._running[session][0]])

    async def finish(self, seconds: float) -> None:
        if tasks := [task for task, _ in self._running.values()]:
            await asyncio.wait(tasks, timeout=max(seconds, 0))
            await cancel_and_wait(tasks)

    def _begin(self, session: Session, waiting: deque[Scene]) -> None:
        def release(task: object) -> None:
            if self._running[session][0] is task:
                del self._running[session]
            self._sessions.release(session)

        self._sessions.acquire(session.key)
        task = asyncio.create_task(_work_through(waiting))
        task.add_done_callback(release)
        self._running[session] = task, waiting


async def _work_through(waiting: deque[Scene]) -> None:
    while waiting:
        scene = waiting.popleft()
        for faculty in scene.faculties:
            try:
                await faculty.after_turn(scene)
            except TreadleError as error:
                log.error("the work after a turn failed", why=error.loggable)
            except Exception as error:
                log_bug("the work after a turn failed", error)
