"""Every vendor, and one real Treadle server with a pool entry and two agents for each."""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from uuid import uuid4

import yaml
from support import agent_file

from treadle.testing import Server
from vendors.chat import Chat
from vendors.converse import Converse, SignedConverse
from vendors.gemini import Gemini
from vendors.messages import Messages
from vendors.ollama import Ollama
from vendors.responses import Responses
from vendors.rules import UnknownField

# Claude 5.5 thinks adaptively and binds its thinking to the prefix. Claude 4.5 takes a budget.
VENDORS = {
    "anthropic": partial(Messages, "anthropic", "claude-sonnet-5-5"),
    "openai-responses": partial(Responses, "openai", "gpt-6-luna", api="responses"),
    "huggingface": partial(Chat, "huggingface", "moonshotai/Kimi-K2-Thinking"),
    "bedrock-bearer": partial(Converse, "bedrock", "us.anthropic.claude-sonnet-5-5"),
    "vllm": partial(Chat, "vllm", "Qwen/Qwen3-8B"),
    "openai-chat": partial(Chat, "openai", "gpt-5.4-mini"),
    "mistral": partial(Chat, "mistral", "mistral-medium-latest"),
    "gemini": partial(Gemini, "gemini", "gemini-3.8-flash"),
    "deepseek": partial(Chat, "deepseek", "deepseek-v4-flash"),
    "groq": partial(Chat, "groq", "openai/gpt-oss-120b"),
    "anthropic-budget": partial(Messages, "anthropic", "claude-haiku-4-5"),
    "openrouter": partial(Chat, "openrouter", "anthropic/claude-haiku-4.5"),
    "ollama": partial(Ollama, "ollama", "qwen3:8b"),
    "azure-openai": partial(Chat, "azure-openai", "my-deployment"),
    "bedrock-sigv4": partial(
        SignedConverse, "bedrock", "eu.anthropic.claude-haiku-4-5-20251001-v1:0"
    ),
    "litellm": partial(Chat, "litellm", "house-model"),
    "llamacpp": partial(Chat, "llamacpp", "qwen3-8b.gguf"),
}
PROMPT = "You work in a shop."
ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "note": {"type": "string"}},
    "required": ["city"],
}
_TOOLS = '''
import asyncio
from typing import Annotated

import pydantic
import treadle

class Address(pydantic.BaseModel):
    street: str
    floor: int | None = None
    forward: "Address | None" = None

@treadle.tool
def lookup(order: int) -> str:
    """Find an order."""
    if order < 0:
        raise treadle.ToolError("no such order")
    return f"Order {order} has shipped."

@treadle.tool
def ping() -> str:
    return ""

@treadle.tool
def ship(
    to: Address,
    via: Address | None = None,
    tags: list = [],
    extra: dict = {},
    code: Annotated[str, pydantic.Field(alias="$post-code")] = "",
) -> str:
    """Send a parcel."""
    return f"Sent to {to.street} {code}."

@treadle.tool
async def hang() -> str:
    """Never return."""
    await asyncio.Event().wait()
'''
_CUSTOM = [{"implementation": f"tools/shop.py:{name}"} for name in "lookup ping ship hang".split()]
# So that no account of whoever runs the tests is used.
_ACCOUNTS = tuple(
    "ANTHROPIC_ AWS_ AZURE_ DEEPSEEK_ GEMINI_ GOOGLE_ GROQ_ HF_ HUGGINGFACE_ LITELLM_ MISTRAL_ "
    "OPENROUTER_ OTEL_".split()
)


def spare_for(name):
    """Each vendor falls back on the next, so that each is taken over from and takes over."""
    names = list(VENDORS)
    return names[(names.index(name) + 1) % len(names)]


async def add_agent(server, vendor, llm, tools=None):
    """For slow tests, as it waits for a reload. With `tools`, it has the shop's too."""
    kind = uuid4().hex
    rest = {} if tools is None else {"tools": {"custom": _CUSTOM, **tools}}
    name, llm = f"{vendor.name}-{kind}", {"provider": vendor.name} | llm
    await server.save("agents/added.yaml", agent_file(name, PROMPT, llm=llm, **rest))
    return kind


def faults(server):
    """All that a vendor refused, also if a second try got round it.

    At an address that is not OpenAI's, `provider: openai` cannot know who answers. It starts with
    what compatible servers take, and learns which settings to leave out or rename.
    """
    lessons = ("Unsupported ", str(UnknownField("top_k")))
    return [
        (name, said)
        for name, vendor in server.vendors.items()
        for said in vendor.refusals
        if not (name == "openai-chat" and said.startswith(lessons))
    ]


@asynccontextmanager
async def open_stage(folder):
    """Yields the server, with its vendors in `server.vendors`. Agents are NAME-plain and -tools."""
    async with AsyncExitStack() as stack:
        server = Server(folder / "project", scratch=folder)
        server.env = {k: v for k, v in server.env.items() if not k.startswith(_ACCOUNTS)}
        server.env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        server.env["AWS_EC2_METADATA_DISABLED"] = "true"
        server.vendors, pool = {}, []
        for name, make in VENDORS.items():
            vendor = server.vendors[name] = await stack.enter_async_context(make())
            vendor.name = name
            retries = {"retry_backoff_ms": 1, "breaker_failures": 1000}
            pool.append({"name": name, **vendor.entry, "rate_limit": retries})
            for kind, rest in (("plain", {}), ("tools", {"tools": {"custom": _CUSTOM}})):
                agent = agent_file(f"{name}-{kind}", PROMPT, llm={"provider": name}, **rest)
                server.write(f"agents/{name}-{kind}.yaml", agent)
        settings = {
            "providers": pool,
            "active_provider": "anthropic",
            "logging": {"level": "debug"},
        }
        server.write("treadle.yaml", yaml.safe_dump(settings))
        server.write("tools/shop.py", _TOOLS)
        yield await stack.enter_async_context(server)
