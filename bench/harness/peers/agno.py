"""agno as a server.

History is in its SqliteDb, with its own settings: WAL and synchronous=FULL. AsyncSqliteDb takes
over half as much CPU time again. Its docs recommend `cache_session` for speed. That holds one
session for each Agent object, so each session keeps an Agent of its own. Telemetry is off.
"""

from collections.abc import AsyncIterator
from functools import lru_cache

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from bench.harness import script
from bench.harness.peers.serving import SESSIONS_KEPT, Question, openai_client, serve

_ALL_RUNS = 1_000_000  # it sends the last three unless told a number


class Peer:
    def __init__(self, path: str) -> None:
        self._database = SqliteDb(db_file=path)
        self._model = OpenAIChat(id=script.MODEL, async_client=openai_client())
        self._agent = lru_cache(SESSIONS_KEPT)(self._new_agent)

    async def answer(self, question: Question) -> str:
        return (await self._agent(question.agent, question.session).arun(question.text)).content

    async def deltas(self, question: Question) -> AsyncIterator[str]:
        agent = self._agent(question.agent, question.session)
        async for event in agent.arun(question.text, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                yield event.content

    def _new_agent(self, name: str, session: str) -> Agent:
        return Agent(
            id=name,
            session_id=session,
            model=self._model,
            system_message=script.SYSTEM_PROMPT,
            tools=list(script.AGENTS[name]),
            db=self._database,
            add_history_to_context=True,
            num_history_runs=_ALL_RUNS,
            cache_session=True,
            telemetry=False,
        )


if __name__ == "__main__":
    serve(Peer)
