"""Providers and tools from other packages, and the tool that looks at images."""

import base64
import os

import pytest
from routing_support import agents, calls, fresh, pooled, reset
from sharing_support import module_fixture, shares_server
from support import ask, refused, stream

from treadle.testing import Failure, call

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"
PACKAGE = """
import treadle
from treadle.plugins import Delta, Fault, Finished, ProviderError, ToolCall, Usage

class Parrot:
    def __init__(self, options):
        self.options, self.tries = options, 0

    async def stream(self, request):
        text = request.messages[-1].text
        if "busy" in text and (tries := self.tries) < 1:
            self.tries = tries + 1
            raise ProviderError(Fault.PASSING, "The parrot is busy")
        if "leak" in text:
            raise ProviderError(Fault.AUTH, f"{self.options.api_key} is wrong")
        if "crash" in text:
            raise KeyError(text)
        if "garble" in text:
            yield Finished(text=7)
        if "shout" in text:
            yield Finished("", (ToolCall("", "shout", '{"text": "hey"}'),))
        yield Delta("Squawk")
        yield Finished(f"Squawk from {self.options.base_url}: {text.splitlines()[-1]}", usage=Usage(5, 3))

    async def aclose(self):
        pass

@treadle.tool(read_only=True)
def loudly(text: str) -> str:
    "Shout."
    return text.upper()

def plain():
    pass
"""
POINTS = """
[treadle.providers]
parrot = aviary:Parrot
dodo = extinct:Dodo

[treadle.tools]
shout = aviary:loudly
plain = aviary:plain
"""
FILES = {"pictures/cat.png": PNG, "pictures/cat.txt": "A cat."} | agents(
    default={"llm": {"provider": "polly"}, "tools": {"builtin": ["shout"]}},
    dodo={"llm": {"provider": "dodo"}},
    plain={"tools": {"builtin": ["plain"]}},
    looker={
        "llm": {"fallback": ["second"]},
        "tools": {"builtin": ["analyze_image"], "folders": [{"path": "pictures"}]},
    },
)


@module_fixture
async def running(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "aviary.py").write_text(PACKAGE)
    (info := site / "aviary-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: aviary\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(POINTS)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    polly = {"name": "polly", "provider": "parrot", "base_url": "perch", "api_key": "cracker-123"}
    async with pooled(
        tmp_path_factory.mktemp("plugins"), FILES, env=env, providers=[polly]
    ) as server:
        yield server


@pytest.fixture
def server(running):
    return reset(running)


@shares_server
async def test_a_package_adds_a_provider_and_a_tool(server):
    session = fresh()
    events = [each async for each in stream(server, "busy", session_id=session)]
    assert events[-1].partial_content == "Squawk from perch: busy"
    assert await calls(server, session) == [
        ("failed_call", "default", "model_passing"),
        ("reply", "default"),
    ]
    assert (await ask(server, "shout")).text == "Squawk from perch: HEY"


@shares_server
@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("crash", "raised KeyError"),
        ("garble", "raised ValidationError"),
        ("leak", "[key] is wrong"),
    ],
)
async def test_a_plugins_fault_fails_one_turn_and_shows_no_key(server, text, phrase):
    session = fresh()
    with refused("FAILED_PRECONDITION", phrase):
        await ask(server, text, session=session)
    assert (await ask(server, "Hi", session=session)).text == "Squawk from perch: Hi"
    assert "cracker-123" not in server.log


@shares_server
async def test_a_broken_entry_point_is_reported_with_its_package(server):
    with refused("FAILED_PRECONDITION", '"dodo" of the package aviary does not load'):
        await ask(server, "Hi", agent="dodo")
    with refused("FAILED_PRECONDITION", "it needs @treadle.tool"):
        await ask(server, "Hi", agent="plain")


@shares_server
async def test_an_image_is_looked_at_in_a_call_of_its_own(server):
    look = call("analyze_image", {"image_path": "pictures/cat.png", "question": "What is it?"})
    server.first.will(look, Failure(401))
    server.second.will("A cat.")

    reply = await ask(server, "Look.", agent="looker")

    [[text, image]] = [message["content"] for message in server.second.requests[0].messages]
    assert text["text"] == "What is it?"
    assert image["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert server.first.requests[-1].texts[-1] == "A cat."
    assert "base64" not in str(server.first.requests[-1].body)
    assert ("side_call", "second-model") in await calls(server, reply.session_id)


@shares_server
@pytest.mark.parametrize(
    ("path", "phrase"),
    [("pictures/cat.txt", "not_an_image"), ("pictures/../treadle.yaml", "Error")],
)
async def test_only_an_image_in_a_granted_folder_is_sent(server, path, phrase):
    server.first.will(call("analyze_image", {"image_path": path}))
    await ask(server, "Look.", agent="looker")
    assert phrase in server.first.requests[1].texts[-1]
    assert len(server.first.requests) == 2
