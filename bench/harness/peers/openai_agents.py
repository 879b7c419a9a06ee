"""The OpenAI Agents SDK as a server.

History is in its SQLiteSession, with its own settings: WAL and synchronous=FULL. A session object
opens a connection on each thread that serves it, and all share one lock. So the objects are kept
between turns and get one thread, which spares them the opening. Tracing is off, and the model is
its Chat Completions one, as for all.
"""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from bench.harness import script
from bench.harness.peers.serving import SESSIONS_KEPT, Question, openai_client, serve

_TEXT = "response.output_text.delta"


class Peer:
    def __init__(self, path: str) -> None:
        set_tracing_disabled(True)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max_workers=1))
        self._session = lru_cache(SESSIONS_KEPT)(partial(SQLiteSession, db_path=path))
        model = OpenAIChatCompletionsModel(script.MODEL, openai_client())
        self._agents = {
            name: Agent(
                name=name,
                instructions=script.SYSTEM_PROMPT,
                model=model,
                tools=list(map(function_tool, tools)),
            )
            for name, tools in script.AGENTS.items()
        }

    async def answer(self, question: Question) -> str:
        agent, session = self._agents[question.agent], self._session(question.session)
        return (await Runner.run(agent, question.text, session=session)).final_output

    async def deltas(self, question: Question) -> AsyncIterator[str]:
        agent, session = self._agents[question.agent], self._session(question.session)
        result = Runner.run_streamed(agent, question.text, session=session)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == _TEXT:
                yield event.data.delta


if __name__ == "__main__":
    serve(Peer)
