"""A saved file is a deployment, however it was saved."""

import asyncio
import os
import shutil
import signal
import subprocess

import pytest
from support import agent_file, ask, history, journal, one_agent, refused, with_tools
from watchdog.events import FileModifiedEvent

from treadle._proto.loom.v1 import agent_pb2
from treadle.registry import folder
from treadle.registry.watcher import Watcher
from treadle.testing import Reply, call, eventually

PATH = "agents/support.yaml"
EVENTS_ONLY = {"TREADLE_SERVER_POLL_SECONDS": "3600"}


@pytest.fixture(autouse=True)
def answer_with_the_prompt(model):
    model.otherwise = lambda request: request.system.splitlines()[-1]


async def answers(server, expected, agent="support"):
    async def check():
        is_there = agent in await server.agents()
        return is_there and (await ask(server, "Hi", agent=agent)).text == expected

    await eventually(check)


async def is_retired(server, name):
    async def check():
        return name not in await server.agents()

    await eventually(check)


async def test_every_way_of_saving_is_noticed_without_polling(serve):
    server = await serve(one_agent(prompt="first"), env=EVENTS_ONLY)
    agents, identity = server.root / "agents", (await server.agents())["support"].id

    stamps = (agents / "support.yaml").stat()
    server.write(PATH, agent_file(prompt="again"))  # same size, and the old time
    os.utime(agents / "support.yaml", ns=(stamps.st_atime_ns, stamps.st_mtime_ns))
    await answers(server, "again")

    for litter in (".support.yaml.swp", "support.yaml~", "#support.yaml#", "._support.yaml"):
        server.write(f"agents/{litter}", b"\0\xff")
    (agents / ".#support.yaml").symlink_to("me@host.1")
    (agents / "support.yaml").rename(agents / "support.yaml.bak")
    server.write("agents/draft.tmp", agent_file(prompt="renamed over"))
    (agents / "draft.tmp").rename(agents / "support.yaml")
    await answers(server, "renamed over")

    (agents / "team" / "deep").mkdir(parents=True)
    (agents / "team" / "loop").symlink_to(agents)
    (agents / "support.yaml").rename(agents / "team" / "deep" / "other.yml")
    server.write("agents/team/deep/other.yml", agent_file(prompt="moved"))
    await answers(server, "moved")

    for prompt in ("new folder", "newer folder"):
        shutil.rmtree(agents)
        server.write(PATH, agent_file(prompt=prompt))
        await answers(server, prompt)
    server.write("staged/support.yaml", agent_file(prompt="swapped folder"))
    agents.rename(server.root / "old")
    (server.root / "staged").rename(agents)
    await answers(server, "swapped folder")
    server.write(PATH, agent_file(prompt="still watched"))
    await answers(server, "still watched")

    (only,) = (await server.agents()).values()
    assert (only.id, only.error) == (identity, "")
    assert "retired" not in server.log


def test_a_line_in_a_log_starts_no_scan(tmp_path):
    woken = []
    watcher = Watcher(tmp_path, lambda: woken.append(name))
    for name in ["server.log", "nohup.out", "prompt.md", "agents/log.yaml"]:
        watcher.on_any_event(FileModifiedEvent(str(tmp_path / name)))
    watcher.close()
    assert woken == ["prompt.md", "agents/log.yaml"]


async def test_a_configmap_swap_is_noticed(serve):
    server = await serve({}, env=EVENTS_ONLY)
    agents = server.root / "agents"
    for version in ("one", "two", "three"):
        server.write(f"agents/..{version}/support.yaml", agent_file(prompt=version))
        (agents / "..data_tmp").symlink_to(f"..{version}")
        (agents / "..data_tmp").rename(agents / "..data")
        if version == "one":
            (agents / "support.yaml").symlink_to("..data/support.yaml")
        await answers(server, version)
    assert [agent.error for agent in (await server.agents()).values()] == [""]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.slow
async def test_git_checkout_switches_agents_prompts_and_templates(serve):
    template = "kind: AgentTemplate\nmetadata: {name: t}\nspec: {system_prompt_file: prompts/p.md}"
    files = {"templates/t.yaml": template, PATH: "metadata: {name: support}\nextends: t"}
    server = await serve(files | {"prompts/p.md": "main"}, env=EVENTS_ONLY)

    def git(*args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *args], cwd=server.root, check=True, capture_output=True)

    git("init")
    git("add", ".")
    git("commit", "--no-gpg-sign", "-m", "first")
    git("checkout", "-b", "next")
    server.write("prompts/p.md", "next")
    server.write("agents/extra.yaml", agent_file("extra", "extra"))
    git("add", ".")
    git("commit", "--no-gpg-sign", "-m", "second")
    await answers(server, "next")
    await answers(server, "extra", agent="extra")

    git("checkout", "-")
    await answers(server, "main")
    await is_retired(server, "extra")
    server.write("templates/t.yaml", template.replace("_file: prompts/p.md", ": inline"))
    await answers(server, "inline")


async def test_a_broken_edit_keeps_the_last_good_revision_also_after_a_restart(serve):
    server = await serve(one_agent(prompt="", system_prompt_file="p.md") | {"p.md": "good"})
    before = (await server.agents())["support"]

    await server.save(PATH, agent_file(prompt="bad") + "\tllm: {}\n")
    (server.root / "p.md").unlink()
    for _ in range(2):
        agent = await server.client.loom.GetAgent(agent_pb2.GetAgentRequest(agent_id="support"))
        assert (agent.id, agent.status) == (before.id, "running")
        assert agent.metadata["revision"] == before.metadata["revision"]
        assert agent.error.startswith(f"{PATH}:7: invalid YAML: this line is indented with a tab")
        assert (await ask(server, "Hi")).text == "good"
        await server.restart(signal.SIGKILL)

    await server.save(PATH, "")
    assert "the file is empty" in (await server.agents())["support"].error
    await server.save(PATH, agent_file(prompt="mended"))
    assert (await server.agents())["support"].error == ""
    assert (await ask(server, "Hi")).text == "mended"


async def test_a_file_that_never_loaded_is_listed_and_harms_no_other(serve):
    server = await serve(one_agent() | {"agents/x.yaml": agent_file("new", llm={"modle": "x"})})
    os.mkfifo(server.root / "agents" / "pipe.yaml")
    server.write("agents/default.yaml", "")
    await server.save("agents/copy.yaml", agent_file(prompt="copy"))

    async def is_contested():
        return (await server.agents())["support"].error

    await eventually(is_contested)
    agents = await server.agents()
    assert {name: agent.status for name, agent in agents.items()} == {
        "default": "error",
        "new": "error",
        "pipe": "error",
        "support": "running",
    }
    assert agents["new"].error == 'agents/x.yaml:8: unknown key "modle". Did you mean "model"?'
    assert "agents/copy.yaml:4" in agents["support"].error
    assert f"{PATH}:4" in agents["support"].error
    assert (await ask(server, "Hi")).text == "Be brief."
    with refused("FAILED_PRECONDITION", "agents/x.yaml:8"):
        await ask(server, "Hi", agent="new")


@pytest.mark.slow
async def test_a_deleted_file_retires_its_agent_and_keeps_its_sessions(serve):
    server = await serve(one_agent(prompt="here"))
    first = await ask(server, "Hi")

    (server.root / PATH).unlink()
    await is_retired(server, "support")
    with refused("NOT_FOUND", '"support"'):
        await ask(server, "Hi", session=first.session_id)
    assert len(await history(server, first.session_id)) == 2

    await server.save(PATH, agent_file(prompt="here"))
    assert (await ask(server, "Hi", session=first.session_id)).agent_id == first.agent_id
    await server.stop()
    (server.root / PATH).unlink()
    await server.start()
    assert await server.agents() == {}


async def test_a_turn_keeps_its_revision_and_its_tools(serve, model):
    tool = "import treadle\n@treadle.tool\ndef version():\n    return '{}'\n"
    server = await serve(with_tools(tool.format("v1"), "version", prompt="old"))
    edited = asyncio.Event()
    model.will(Reply(calls=[call("version")], hold=edited), "Done.", call("version"), "Done.")

    running = asyncio.ensure_future(ask(server, "Hi", session="s"))
    await eventually(lambda: model.requests)
    await server.save("tools/shop.py", tool.format("v2"))
    await server.save(PATH, with_tools("", "version", prompt="new")[PATH])
    edited.set()
    await running
    await server.save("tools/shop.py", "def broken(:\n")
    await ask(server, "Again", session="s")

    seen = [(each.system.splitlines()[-1], each.texts[-1]) for each in model.requests[1::2]]
    assert seen == [("old", "v1"), ("new", "v2")]
    assert (await server.agents())["support"].error.startswith("tools/shop.py:1: invalid Python")
    revisions = [entry["revision"] for entry in await journal(server, "s") if "revision" in entry]
    assert len(set(revisions)) == 2


async def test_an_agent_whose_tools_load_slowly_is_initializing(serve):
    server = await serve({})
    gate = server.root / "gate"
    source = (
        f"import os, time, treadle\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    )
    for path, text in with_tools(source + "@treadle.tool\ndef t(): ...", "t").items():
        server.write(path, text)

    async def is_initializing():
        request = agent_pb2.ListAgentsRequest(status_filter="initializing")
        return (await server.client.loom.ListAgents(request)).agents

    await eventually(is_initializing)
    with refused("UNAVAILABLE", "initializing"):
        await ask(server, "Hi", agent="support")
    gate.touch()
    await answers(server, "Be brief.")


@pytest.mark.slow
async def test_200_edits_during_16_busy_sessions_fail_no_call(serve, model):
    server = await serve(one_agent(prompt="edit 0 whole"))
    done, heard = asyncio.Event(), set()

    async def talk(session):
        turns = 0
        while not done.is_set():
            reply = await ask(server, "Hi", session=f"{session}-{turns // 20}")
            heard.add(reply.text)
            turns += 1
            model.requests.clear()

    async with asyncio.TaskGroup() as group:
        for session in range(16):
            group.create_task(talk(session))
        for edit in range(1, 201):
            text = agent_file(prompt=f"edit {edit} whole")
            if edit % 5 == 1:
                server.write("draft", text)
                (server.root / "draft").rename(server.root / PATH)
            elif edit % 5 == 2:
                (server.root / PATH).unlink()
            else:
                server.write(PATH, text + "  llm: [" if edit % 5 == 3 else text)
            if edit % 10 in (0, 1):
                await eventually(lambda edit=edit: f"edit {edit} whole" in heard)
            # On a busy machine a turn can outlast the second after which a missing file retires.
            await (server.agents() if edit % 5 == 2 else ask(server, "Hi"))
        done.set()

    assert len(heard) >= 40 and all(text.endswith("whole") for text in heard)


def test_a_change_counts_only_after_its_bytes_have_stayed_the_same(tmp_path, monkeypatch):
    file = tmp_path / "agents" / "a.yaml"
    file.parent.mkdir()
    file.write_text("old")
    files = folder.Folder(tmp_path, 100)
    files.scan_until_settled()
    start = folder.time.monotonic()

    def seen_at(seconds):
        monkeypatch.setattr(folder.time, "monotonic", lambda: start + seconds)
        files.scan()
        return files.definitions()["agents/a.yaml"]

    file.write_text("ha")
    assert [seen_at(1), seen_at(1.09)] == [b"old", b"old"]
    file.write_text("half and half")
    assert [seen_at(1.11), seen_at(1.2), seen_at(1.22)] == [b"old", b"old", b"half and half"]
