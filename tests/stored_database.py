"""Writes baseline/store-N.db, where N is the store's format, and what a server read from it.

A file that exists stays as it is: it stands for the stores of all who ran that format.
"""

import asyncio
import base64
import json
import shutil
import tempfile
from pathlib import Path

import yaml
from cli_support import SHOP, client_of
from google.protobuf import json_format, message_factory
from support import ROOT, agent_file, open_store

from treadle.api.rpcs.dispatch import SERVICES
from treadle.testing import ScriptedModel, Server, call, eventually

FOLDER = Path(__file__).with_name("baseline")
KEY = "5a" * 32  # it protects nothing but these samples
CENTURY = 36_500
SUMMARY = "Ada asked about order 7 (msg:1), which has shipped."
METHODS = {method.name: method for service in SERVICES for method in service.methods}
SHOP_SPEC = {
    "tools": {"custom": [{"implementation": "tools/shop.py:lookup"}], "builtin": ["contact_human"]},
    "config": {"patterns": {"min_confidence": 0.9}},
    "memory": {"graph_memory": {"enable_extraction": False}, "task_board": {"enabled": True}},
}
PROJECT = {
    "tools/shop.py": SHOP,
    "agents/shop.yaml": agent_file("shop", "Be kind.", **SHOP_SPEC),
    "agents/plain.yaml": agent_file(
        "plain", checks=[{"name": "answers", "input": "Hi", "expect": {"contains": "fine"}}]
    ),
    "patterns/late.yaml": "description: Find late orders.",
    "workflows/report.yaml": """
apiVersion: loom/v1
kind: Workflow
metadata: {name: report}
spec: {type: pipeline, initial_prompt: Report., stages: [{agent_id: plain}, {agent_id: plain}]}
schedule: {cron: 0 9 * * *}
""",
    "treadle.yaml": yaml.safe_dump(
        {
            "embedding": {"provider": "openai"},
            "storage": {
                "retention": dict.fromkeys(
                    ("usage_days", "audit_days", "keep_deleted_days"), CENTURY
                )
            },
        }
    ),
}
OF_SHOP = {"agent_id": "shop"}
READS = [
    ("ListSessions", {}),
    ("ListDeletedSessions", {}),
    *(("ExportSession", {"session_id": name}) for name in ("order", "copy", "held")),
    ("GetConversationHistory", {"session_id": "order"}),
    ("ListTurns", {}),
    ("ListApprovals", {"include_decided": True}),
    ("ListRevisions", {"agent": "shop"}),
    ("GetDeployment", {"agent": "plain"}),
    ("ExportAgent", {"agent": "shop"}),
    ("ListKeys", {}),
    ("ListAuditEvents", {}),
    ("ListTasks", {}),
    ("GetTask", {"task_id": "t2"}),
    ("ListMemories", {"agent": "shop"}),
    ("ListEntities", OF_SHOP),
    ("GetProfile", {}),
    ("ListArtifacts", {}),
    ("SearchArtifacts", {"query": "linen"}),
    ("GetSharedMemory", {"namespace": "SHARED_MEMORY_NAMESPACE_GLOBAL", "key": "k", **OF_SHOP}),
    ("ListRuns", {}),
    ("GetSchedule", {"id": "report"}),
    ("GetUsage", {"by": ["day", "agent", "model"], "since": "2020-01-01"}),
]
CHANGE_WITH_TIME = {"salience", "next_times", "accessed_at"}


async def rpc(server, name, fields):
    """The replies, as JSON."""
    method = METHODS[name]
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    stub = server.client.channel.unary_stream(
        f"/{method.containing_service.full_name}/{name}",
        request.SerializeToString,
        reply.FromString,
    )
    return [
        json_format.MessageToDict(each, preserving_proto_field_name=True)
        async for each in stub(json_format.ParseDict(fields, request()))
    ]


def lasting(value):
    if isinstance(value, dict):
        return {key: lasting(each) for key, each in value.items() if key not in CHANGE_WITH_TIME}
    return list(map(lasting, value)) if isinstance(value, list) else value


def server_in(folder, model, files, token=""):
    env = {"TREADLE_DB_KEY": KEY, "TREADLE_TOKEN": token}
    server = Server(folder / "project", model, scratch=folder, env=env)
    for path, content in files.items():
        server.write(path, content)
    return server


async def fill(server, model):
    """Returns an operator's token."""
    client, encoded = server.client, base64.b64encode(b"linen, 2 kg").decode()
    await server.save("agents/shop.yaml", agent_file("shop", "Be brief.", **SHOP_SPEC))
    await client.ask("Hello", agent="plain", session="gone")
    model.will(call("lookup", {"order": 7}), "Your parcel has shipped.")
    await client.ask(
        "Where is order 7? " + "I have waited long. " * 20, agent="shop", session="order"
    )
    model.will(call("contact_human", {"question": "May I?"}))
    asking = await client.start("Thank you, señor \N{SPOOL OF THREAD}", session="order")
    (approval,) = await eventually(client.list_approvals)
    await client.decide(approval.id, "answered", "Yes.")
    await client.wait(asking.id)
    model.will(SUMMARY)
    for name, fields in [
        ("CompactSession", {"session_id": "order", "keep_turns": 1}),
        ("ForkSession", {"session_id": "order", "new_session_id": "copy"}),
        ("DeleteSession", {"session_id": "gone"}),
        ("Weave", {"query": "Any late?", **OF_SHOP, "force_pattern": "late"}),
        ("CreateTask", {"task": {"title": "Pack"}}),
        ("CreateTask", {"task": {"title": "Ship", "tags": ["post"]}}),
        ("AddDependency", {"dependency": {"from_task_id": "t2", "to_task_id": "t1"}}),
        ("AddMemory", {"agent": "shop", "content": "Ada lives in Oslo.", "entities": ["Oslo"]}),
        ("Relate", {**OF_SHOP, "source_name": "Ada", "relation": "knows", "target_name": "Bo"}),
        ("SetProfile", {"text": "I weave."}),
        ("UploadArtifact", {"name": "stock.txt", "content": encoded}),
        ("PutSharedMemory", {**dict(READS)["GetSharedMemory"], "value": encoded}),
        (
            "Publish",
            {"topic": "news", "message": {"from_agent": "shop", "payload": {"value": encoded}}},
        ),
        ("TriggerScheduledWorkflow", {"schedule_id": "report"}),
    ]:
        await rpc(server, name, fields)

    async def has_fired():
        return "success" in str(await rpc(server, "GetSchedule", {"id": "report"}))

    await eventually(has_fired)
    model.will(call("contact_human", {"question": "Which one?"}))
    await client.start("Refund it.", agent="shop", session="held")
    (approval,) = await eventually(client.list_approvals)
    await client.cancel(approval.turn_id)
    (made,) = await rpc(server, "CreateKey", {"user": "default-user", "role": "ROLE_OPERATOR"})
    return made["token"]


def rows_of(server):
    with open_store(server) as store:
        tables = store.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        return {name: store.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables}


async def make(folder, target):
    async with ScriptedModel() as model:
        model.otherwise = "That is fine."
        async with server_in(folder, model, PROJECT) as server:
            server.env["TREADLE_TOKEN"] = token = await fill(server, model)
            await server.restart()
            reads = [[*read, lasting(await rpc(server, *read))] for read in READS]
            await server.stop()
    await client_of(server)("db", "compact", "--dir", str(server.root), "--data", str(server.data))
    rows = rows_of(server)
    files = {path: (server.root / path).read_text() for path in PROJECT}
    assert not [path for path in (folder, ROOT, Path.home()) if str(path) in str([rows, reads])]
    shutil.copyfile(server.data / "treadle.db", target)
    record = {"token": token, "files": files, "reads": reads}
    target.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
    print(f"Wrote {target.name}. Empty tables:", *(name for name in rows if not rows[name]))


def current_file():
    return FOLDER / f"store-{len(list((ROOT / 'src/treadle/store/schema').glob('*.sql')))}.db"


if __name__ == "__main__" and not current_file().exists():
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(make(Path(scratch), current_file()))
