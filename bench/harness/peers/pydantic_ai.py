"""pydantic-ai as a server.

It has no store, so it keeps history as its chat app example does: a row of new messages for each
turn, read back at the next, on one SQLite thread. To be quicker it adds WAL and an index. It
commits once a turn with synchronous=FULL, encrypts nothing, and is not instrumented. Its own
merging of deltas is off, as that of serving.py costs less.
"""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from pydantic_ai import Agent, ModelMessage, ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from bench.harness import script
from bench.harness.peers.serving import Question, openai_client, serve


class Histories:
    def __init__(self, path: str) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._database.executescript(
            """
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            CREATE TABLE turns (id INTEGER PRIMARY KEY, session TEXT, messages BLOB);
            CREATE INDEX turns_by_session ON turns (session);
            """
        )

    async def read(self, session: str) -> list[ModelMessage]:
        rows = await self._run("SELECT messages FROM turns WHERE session = ? ORDER BY id", session)
        return [each for (row,) in rows for each in ModelMessagesTypeAdapter.validate_json(row)]

    async def add(self, session: str, messages: bytes) -> None:
        await self._run("INSERT INTO turns (session, messages) VALUES (?, ?)", session, messages)

    async def _run(self, sql: str, *values: object) -> list[tuple[bytes]]:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, lambda: self._database.execute(sql, values).fetchall()
        )


class Peer:
    def __init__(self, path: str) -> None:
        self._histories = Histories(path)
        provider = OpenAIProvider(openai_client=openai_client())
        model = OpenAIChatModel(script.MODEL, provider=provider)
        self._agents = {
            name: Agent(model, instructions=script.SYSTEM_PROMPT, tools=tools)
            for name, tools in script.AGENTS.items()
        }

    async def answer(self, question: Question) -> str:
        history = await self._histories.read(question.session)
        result = await self._agents[question.agent].run(question.text, message_history=history)
        await self._histories.add(question.session, result.new_messages_json())
        return result.output

    async def deltas(self, question: Question) -> AsyncIterator[str]:
        agent, history = self._agents[question.agent], await self._histories.read(question.session)
        async with agent.run_stream(question.text, message_history=history) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text
        await self._histories.add(question.session, result.new_messages_json())


if __name__ == "__main__":
    serve(Peer)
