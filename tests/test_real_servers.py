"""The whole server on a real Ollama and a real llama-server."""

import json
import shutil
from contextlib import ExitStack

import httpx
import pytest
import pytest_asyncio
import yaml
from cli_support import Treadle
from model_server_support import ABLE, PLAIN, TEMPLATES, import_model, llama_server, ollama_server
from support import agent_file, history, journal, refused, weave

from treadle import events
from treadle.testing import ScriptedModel, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.asyncio(loop_scope="module")]
both = pytest.mark.parametrize("entry", ["ollama-able", "llama-able"])

WINDOW = 2048
LLAMAS = {
    "llama-able": ("--chat-template-file", TEMPLATES / "llama-server.jinja"),
    "llama-plain": (),  # accepts tools, and its template leaves them out
    "llama-no-jinja": ("--no-jinja", "--chat-template", "chatml"),  # refuses tools
}
SHOP = '''
import treadle

@treadle.tool
def order_status(order_id: str) -> str:
    """Look up where an order is."""
    return f"Order {order_id} is in Reykjavik."
'''
# A model this small calls tools and thinks only after examples.
CLERK = "Look every order up. Examples:\n" + "\n".join(
    f"User: Where is order {order}?\nAssistant: <tool_call>"
    + json.dumps([{"name": "order_status", "arguments": {"order_id": order}}])
    + "</tool_call>"
    for order in ("B52", "C9")
)
THINKER = "Think first, inside <think> tags. Examples:\n" + "\n".join(
    f"User: What is the capital of {country}?\n"
    f"Assistant: <think>I must recall a city of {country}.</think>It is {city}."
    for country, city in (("Italy", "Rome"), ("Peru", "Lima"))
)
FRANCE = "What is the capital of France?"


def digits(count):
    """A token each for this model, and a third of that as Treadle guesses."""
    return "7" * count


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """By the name of their entry in the pool."""
    homes = tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, homes)  # 2 GB, and pytest would keep three runs
        ollama = stack.enter_context(ollama_server(homes / "ollama"))
        gguf = import_model(ollama)
        yield {"ollama-able": ollama, "ollama-plain": ollama} | {
            name: stack.enter_context(llama_server(homes / name, gguf, WINDOW, *flags))
            for name, flags in LLAMAS.items()
        }


def settings_file(servers):
    ollama = {"provider": "ollama", "max_context_tokens": WINDOW}
    pool = [
        {"name": "ollama-able", **ollama, "model": ABLE},
        {"name": "ollama-plain", **ollama, "model": PLAIN},
    ]
    for name in LLAMAS:
        url = f"{servers[name].url}/v1"
        pool.append({"name": name, "provider": "llamacpp", "model": "smol", "base_url": url})
    return yaml.safe_dump({"providers": pool})


def project(folder, servers, model=None):
    server = Server(folder, model, env={"OLLAMA_HOST": servers["ollama-able"].url})
    server.write("treadle.yaml", settings_file(servers))
    server.write("tools/shop.py", SHOP)
    return server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory, servers):
    """Its scripted model is `openai`, and only writes what would take the real one too long."""
    async with ScriptedModel() as model:
        model.otherwise = lambda request: "We spoke of a long number."
        async with project(tmp_path_factory.mktemp("project"), servers, model) as started:
            yield started


def steady_agent(name, provider, prompt="Be brief.", llm=None, **spec):
    """With no clock in its prompt and no sampling, it answers alike on every run."""
    llm = {"provider": provider, "temperature": 0, "max_tokens": 16, **(llm or {})}
    memory = {"timestamps": False}
    config = {"timeout_seconds": 600, "max_turns": 3}
    return agent_file(name, prompt, llm=llm, rom="none", memory=memory, config=config, **spec)


@pytest.fixture
def agent(server):
    """Saves an agent. Its name, which is returned, also serves as the test's session id."""

    async def save(*args, **spec):
        name = f"agent-{len(await server.agents())}"
        await server.save(f"agents/{name}.yaml", steady_agent(name, *args, **spec))
        return name

    return save


def say(server, name, text):
    return weave(server, text, agent_id=name, session_id=name)


async def watch(server, name, text):
    """A streamed turn: the pieces of its text, its model's replies, and the turn as it ended."""
    turn = await server.client.start(text, agent=name, session=name)
    seen = [event async for event in server.client.watch(turn.id)]
    assert seen[-1].turn.state == "completed", seen[-1].turn.error
    pieces = [event.text for event in seen if isinstance(event, events.TextDelta)]
    return pieces, [event for event in seen if isinstance(event, events.Replied)], seen[-1].turn


async def entries(server, name, kind):
    return [entry for entry in await journal(server, name) if entry["kind"] == kind]


@both
async def test_a_plain_answer_and_a_streamed_one_that_builds_on_it(server, agent, entry):
    name = await agent(entry)

    first = await say(server, name, f"My name is Ada. {FRANCE}")
    pieces, _, second = await watch(server, name, "What is my name?")

    usage = first.cost.llm_cost
    assert "Paris" in first.text and 20 < usage.input_tokens < 60 and 0 < usage.output_tokens <= 16
    assert "Ada" in second.text and len(pieces) > 1 and "".join(pieces) == second.text
    assert second.input_tokens > usage.input_tokens and 0 < second.output_tokens <= 16
    if entry == "llama-able":  # Ollama does not say what it took from its cache
        _, reply = await entries(server, name, "reply")
        assert usage.input_tokens <= reply["usage"]["cache_read"] < reply["usage"]["input"]


@pytest.mark.parametrize(
    ("entry", "tool_calls"),
    [
        ("ollama-able", "native"),
        ("llama-able", "native"),
        ("ollama-plain", "prompt"),
        ("llama-plain", "prompt"),
        ("ollama-plain", "auto"),
        ("llama-plain", "auto"),
        ("llama-no-jinja", "auto"),
    ],
)
async def test_a_tool_is_called_and_its_result_used(server, agent, entry, tool_calls):
    """Only the able ones take tools, so `auto` has to move to the prompt."""
    tools = {"custom": [{"implementation": "tools/shop.py:order_status"}]}
    name = await agent(entry, CLERK, {"tool_calls": tool_calls, "max_tokens": 48}, tools=tools)

    pieces, replies, turn = await watch(server, name, "Where is order A17?")

    assert [reply.tool_calls for reply in replies] == [1, 0]
    assert ("tool", "Order A17 is in Reykjavik.") in await history(server, name)
    assert "Reykjavik" in turn.text and "tool_call" not in "".join(pieces)


@pytest.mark.parametrize("entry", ["ollama-plain", "llama-no-jinja"])
async def test_native_calls_where_there_are_none_fail_with_the_fix(server, agent, entry):
    tools = {"custom": [{"implementation": "tools/shop.py:order_status"}]}
    name = await agent(entry, CLERK, {"tool_calls": "native"}, tools=tools)

    with refused("FAILED_PRECONDITION", "tool_calls"):
        await say(server, name, "Where is order A17?")


@both
async def test_an_answer_meets_the_output_schema(server, agent, entry):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Lima", "Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    # While thinking is on, Ollama holds a model to the schema only after it has thought.
    llm = {"output_schema": schema, "max_tokens": 32, "reasoning_effort": "none"}
    name = await agent(entry, llm=llm)

    reply = await say(server, name, FRANCE)

    assert json.loads(reply.text) == {"city": "Paris"}
    assert len(await entries(server, name, "reply")) == 1


@pytest.mark.parametrize("entry", ["ollama-able", "llama-able", "ollama-plain", "llama-plain"])
async def test_reasoning_stays_out_of_the_answer(server, agent, entry):
    """The able ones send it in a field of its own, and the plain ones leave it in the text."""
    llm = {"max_tokens": 32, "stop_sequences": ["\nUser"], "reasoning_effort": "low"}
    name = await agent(entry, THINKER, llm)

    pieces, (reply,), turn = await watch(server, name, FRANCE)

    assert "I must recall" in reply.reasoning and "think>" not in reply.reasoning
    assert "".join(pieces) == turn.text == "It is Paris."


async def test_a_model_that_is_not_pulled_is_named_with_the_fix(server, agent):
    name = await agent("ollama", llm={"model": "absent"})

    with refused("FAILED_PRECONDITION", "ollama pull", "absent"):
        await say(server, name, FRANCE)


async def test_ollama_cuts_a_prompt_in_silence_unless_told_not_to(servers):
    body = {
        "model": PLAIN,
        "messages": [{"role": "user", "content": digits(200)}],
        "options": {"num_ctx": 128, "num_predict": 1},
        "stream": False,
    }
    url = servers["ollama-plain"].url
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=600) as ollama:
        cut = await ollama.post("/api/chat", json=body)
        told = await ollama.post("/api/chat", json=body | {"truncate": False, "shift": False})

    assert cut.status_code == 200 and cut.json()["prompt_eval_count"] == 128
    assert told.status_code == 400 and "exceeds the context length" in told.text


@both
async def test_a_question_beyond_the_window_is_refused_and_not_cut(server, agent, entry):
    name = await agent(entry, llm={"max_context_tokens": WINDOW})

    with refused("RESOURCE_EXHAUSTED", "too long"):
        await say(server, name, digits(WINDOW + 10))

    assert not await entries(server, name, "reply")


@pytest.mark.parametrize(
    ("entry", "refusal"),
    [("ollama-able", "| 400 |"), ("llama-able", "exceeds the available context size")],
    ids=["ollama", "llama"],
)
async def test_a_history_beyond_the_window_is_refused_then_folded(
    server, servers, agent, entry, refusal
):
    name, opening = await agent("openai"), f"My number is {digits(WINDOW + 10)}."
    await say(server, name, opening)
    real = steady_agent(
        name, entry, llm={"max_context_tokens": WINDOW}, compressor_llm={"provider": "openai"}
    )
    await server.save(f"agents/{name}.yaml", real)
    earlier = servers[entry].log.count(refusal)

    reply = await say(server, name, FRANCE)

    assert servers[entry].log.count(refusal) == earlier + 1
    assert await entries(server, name, "folded") and "Paris" in reply.text
    assert (await history(server, name))[0] == ("user", opening)


async def test_doctor_asks_both_for_their_models(tmp_path, servers):
    unstarted = project(tmp_path, servers)
    for entry in ("ollama-able", "llama-able"):
        unstarted.write(f"agents/{entry}.yaml", steady_agent(entry, entry))
    unstarted.write("agents/lost.yaml", steady_agent("lost", "ollama", llm={"model": "absent"}))

    findings = (await Treadle(unstarted.env, tmp_path)("doctor", "--json")).json["findings"]

    def about(agent):
        (found,) = (each for each in findings if f"({agent})" in each["message"])
        return found

    for entry in ("ollama-able", "llama-able"):
        assert about(entry)["level"] == "ok" and "answers" in about(entry)["message"]
    assert about("lost")["level"] == "warning" and "ollama pull absent" in about("lost")["fix"]
