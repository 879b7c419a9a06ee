"""LangGraph as a server.

The graph is a model node and a ToolNode, which is lighter than LangChain's ready-made agent.
History is in its AsyncSqliteSaver, with its own settings: WAL and synchronous=FULL. Durability is
"exit", which its docs name as the fastest: one checkpoint a turn, so unlike Treadle it cannot
resume a turn after a crash. LangSmith is off. DeltaChannel is not used, as it is in beta.
"""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiosqlite
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from openai import DefaultAioHttpClient

from bench.harness import script
from bench.harness.peers.serving import Question, serve


class Peer:
    def __init__(self, path: str) -> None:
        saver = AsyncSqliteSaver(aiosqlite.connect(path))
        model = ChatOpenAI(
            model=script.MODEL, http_async_client=DefaultAioHttpClient(), use_responses_api=False
        )
        self._agents = {
            name: _graph(model, tools).compile(checkpointer=saver)
            for name, tools in script.AGENTS.items()
        }

    async def answer(self, question: Question) -> str:
        state = await self._agents[question.agent].ainvoke(**_arguments(question))
        return state["messages"][-1].content

    async def deltas(self, question: Question) -> AsyncIterator[str]:
        agent = self._agents[question.agent]
        async for chunk, about in agent.astream(**_arguments(question), stream_mode="messages"):
            if about["langgraph_node"] == "model":
                yield chunk.content


def _graph(model: ChatOpenAI, tools: Sequence[script.Tool]) -> StateGraph:
    system = SystemMessage(script.SYSTEM_PROMPT)
    bound = model.bind_tools(tools) if tools else model

    async def call_model(state: MessagesState) -> MessagesState:
        return {"messages": [await bound.ainvoke([system, *state["messages"]])]}

    async def next_node(state: MessagesState) -> str:  # async, to be spared a thread
        return "tools" if state["messages"][-1].tool_calls else END

    graph = StateGraph(MessagesState).add_node("model", call_model).add_edge(START, "model")
    if tools:
        graph.add_node("tools", ToolNode(tools)).add_edge("tools", "model")
        graph.add_conditional_edges("model", next_node)
    return graph


def _arguments(question: Question) -> dict[str, Any]:
    return {
        "input": {"messages": [HumanMessage(question.text)]},
        "config": {"configurable": {"thread_id": question.session}},
        "durability": "exit",
    }


if __name__ == "__main__":
    serve(Peer)
