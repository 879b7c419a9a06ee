import asyncio

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from store_support import on_postgres
from support import agent_file, ask, one_agent, refused, with_tools

import treadle
from treadle._proto.loom.v1 import agent_pb2 as pb
from treadle._proto.loom.v1 import server_pb2, session_pb2, tool_pb2
from treadle._proto.treadle.v1 import agents_pb2
from treadle.testing import Failure, Reply, call, eventually


def get(server, agent):
    return server.client.loom.GetAgent(pb.GetAgentRequest(agent_id=agent))


async def prompt_of(server, model, agent):
    model.will("OK")
    await ask(server, "Hi", agent=agent)
    return model.requests[-1].system.splitlines()[-1]


async def test_agents_are_listed_in_pages_with_true_counts(serve, model):
    server = await serve({f"agents/{name}.yaml": agent_file(name) for name in "cab"})
    model.otherwise, loom = "OK", server.client.loom
    for agent, session in (("a", "1"), ("a", "1"), ("a", "2"), ("b", "2"), ("b", "3")):
        await ask(server, "Hi", agent=agent, session=session)
    await loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="3"))
    await server.restart()

    loom = server.client.loom
    first = await loom.ListAgents(pb.ListAgentsRequest(page_size=2))
    second = await loom.ListAgents(pb.ListAgentsRequest(page_token=first.next_page_token))

    assert (first.total_count, second.next_page_token) == (3, "")
    assert [
        (agent.name, agent.active_sessions, agent.total_messages)
        for agent in (*first.agents, *second.agents)
    ] == [("a", 2, 6), ("b", 1, 2), ("c", 0, 0)]
    with refused("INVALID_ARGUMENT", "running"):
        await loom.ListAgents(pb.ListAgentsRequest(status_filter="asleep"))


@pytest.mark.slow
async def test_a_stopped_agent_refuses_calls_through_edits_and_restarts(serve, model):
    server = await serve(one_agent())
    model.will(Reply("Never", hold=asyncio.Event()))
    running = asyncio.ensure_future(ask(server, "Hi"))
    await eventually(lambda: model.requests)

    await server.client.loom.StopAgent(pb.StopAgentRequest(agent_id="support", timeout_seconds=1))

    with refused("ABORTED", "stopped"):
        await running
    (server.root / "agents/support.yaml").unlink()
    await server.restart()
    await server.save("agents/support.yaml", agent_file(prompt="Edited."))
    assert (await get(server, "support")).status == "stopped"
    with refused("FAILED_PRECONDITION", "is stopped"):
        await ask(server, "Hi")
    with refused("FAILED_PRECONDITION", "treadle agents start support"):
        await server.client.loom.CreateSession(session_pb2.CreateSessionRequest())
    started = await server.client.loom.StartAgent(pb.StartAgentRequest(agent_id="support"))
    assert started.status == "running"
    assert await prompt_of(server, model, started.id) == "Edited."


async def test_an_agent_made_by_rpc_lasts_and_reads_only_listed_variables(serve, model):
    env = {"OPEN": "open", "SECRET": "hush", "TREADLE_SERVER_RPC_VARIABLES": "OPEN"}
    server = await serve({}, env=env)
    config = pb.AgentConfig(
        name="no",
        description="null",
        system_prompt="${OPEN} ${SECRET}",
        llm=pb.LLMConfig(provider="openai", model="m", temperature=0.7, stop_sequences=["\n"]),
        behavior=pb.BehaviorConfig(max_turns=3, patterns=pb.PatternConfig()),
        metadata={"team": "1.10"},
        skills=pb.SkillsConfig(enabled=True, bindings=[{"name": "s", "mode": 1}]),
        memory=pb.MemoryConfig(
            memory_compression={"workload_profile": 2}, task_board={"default_strategy": 2}
        ),
        ephemeral_agents=[{"role": "judge", "trigger": {"type": 3}, "template": {"name": "j"}}],
    )

    made = await server.client.loom.CreateAgentFromConfig(pb.CreateAgentRequest(config=config))
    await server.restart()

    assert (await get(server, made.id)).config == config
    assert await prompt_of(server, model, "no") == "open ${SECRET}"
    assert model.requests[-1].body["temperature"] == 0.7
    assert list(server.root.iterdir()) == []
    create = server.client.loom.CreateAgentFromConfig
    with refused("ALREADY_EXISTS"):
        await create(pb.CreateAgentRequest(config=config))
    for request, phrase in [
        ({}, "Give config"),
        ({"config": {"system_prompt": "x"}}, '"name" is missing'),
        ({"config": {"name": "x", "llm": {"provider": "${SECRET}"}}}, "server.rpc_variables"),
        ({"config_path": "gone.yaml"}, "No such file"),
        ({"config_path": "notes.txt"}, ".yaml"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            await create(pb.CreateAgentRequest(**request))
    server.write("elsewhere/b.yaml", agent_file("b", "From a path."))
    await create(pb.CreateAgentRequest(config_path=str(server.root / "elsewhere/b.yaml")))
    assert await prompt_of(server, model, "b") == "From a path."


@pytest.mark.slow
async def test_what_an_rpc_does_to_a_files_agent_holds_until_the_file_changes(serve, model):
    server = await serve(one_agent(prompt="file"))

    def reload(**fields):
        return server.client.loom.ReloadAgent(pb.ReloadAgentRequest(agent_id="support", **fields))

    def delete(force):
        return server.client.loom.DeleteAgent(
            pb.DeleteAgentRequest(agent_id="support", force=force)
        )

    assert (await reload(config={"system_prompt": "rpc"})).metadata["source"] == "rpc"
    await server.restart()
    assert await prompt_of(server, model, "support") == "rpc"
    await reload(reload_from_file=True)
    assert await prompt_of(server, model, "support") == "file"
    server.write("agents/support.yaml", "spec: [")
    with refused("FAILED_PRECONDITION", "agents/support.yaml:1"):
        await reload(reload_from_file=True)
    await server.save("agents/support.yaml", agent_file(prompt="file"))
    for fields in ({}, {"config": {"name": "other"}}):
        with refused("INVALID_ARGUMENT"):
            await reload(**fields)

    with refused("FAILED_PRECONDITION", "force"):
        await delete(force=False)
    assert (await delete(force=True)).success
    await server.restart()
    with refused("NOT_FOUND"):
        await get(server, "support")
    assert (server.root / "agents/support.yaml").exists()
    await server.save("agents/support.yaml", agent_file(prompt="back"))
    assert await prompt_of(server, model, "support") == "back"


async def test_what_is_shown_of_an_agent_holds_no_expanded_value(serve, model):
    tool = "import treadle\n@treadle.tool\ndef ping(host: str):\n    'Ping.'\n"
    files = with_tools(tool, "ping", prompt="${SECRET}", description="${SECRET}")
    server = await serve(files, env={"SECRET": "hush"})

    agent = await get(server, "support")
    export = server.client.agents.ExportAgent(agents_pb2.ExportAgentRequest(agent=agent.id))

    assert await prompt_of(server, model, "support") == "hush"
    assert "hush" not in str(agent)
    assert {file.path: file.content.decode() async for file in export} == files
    tools = await server.client.loom.ListTools(tool_pb2.ListToolsRequest())
    ping = next(tool for tool in tools.tools if tool.name == "ping")
    assert tools.total_count == len(tools.tools)
    assert ping.description == "Ping." and '"host"' in ping.input_schema_json


async def test_the_server_describes_itself_without_calling_a_model(serve, model):
    server = await serve(one_agent(llm={"provider": "openai", "model": "m"}))
    loom, channel = server.client.loom, server.client.channel

    health = await loom.GetHealth(server_pb2.GetHealthRequest())
    config = await loom.GetServerConfig(server_pb2.GetServerConfigRequest())
    storage = (await loom.GetStorageStatus(server_pb2.GetStorageStatusRequest())).status
    standard = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    asking = [reflection_pb2.ServerReflectionRequest(list_services="")]
    listed = (
        await reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(asking).read()
    )

    assert (health.status, health.version, model.requests) == ("healthy", treadle.__version__, [])
    assert config.network.grpc_address == server.address
    assert config.storage.postgres.host if on_postgres(server) else config.storage.sqlite.encrypt
    assert server.env["TREADLE_DB_KEY"] not in str(config)
    assert storage.healthy and storage.migration_version >= 1
    assert standard.status == health_pb2.HealthCheckResponse.SERVING
    assert "loom.v1.LoomService" in [each.name for each in listed.list_services_response.service]

    model.will(Failure(401))
    with refused("FAILED_PRECONDITION"):
        await ask(server, "Hi")
    health = await loom.GetHealth(server_pb2.GetHealthRequest())
    assert (health.status, health.components["openai/m"].status) == ("degraded", "unhealthy")


async def test_a_reload_runs_tool_files_again(serve, model):
    tool = """
import treadle
try:
    from installed_later import version
except ImportError:
    version = "missing"

@treadle.tool
def which():
    return version
"""
    server = await serve(with_tools(tool, "which"))
    server.write("tools/installed_later.py", "version = 'present'")
    model.will(call("which"), "OK")

    await server.client.loom.ReloadAgent(
        pb.ReloadAgentRequest(agent_id="support", reload_from_file=True)
    )
    await ask(server, "Which?")

    assert model.requests[-1].texts[-1] == "present"
