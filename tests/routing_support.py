"""A server whose pool has several scripted models."""

import secrets
from contextlib import AsyncExitStack, asynccontextmanager

import yaml
from support import agent_file, journal

from treadle._proto.loom.v1 import model_pb2
from treadle._proto.treadle.v1 import usage_pb2
from treadle.testing import ScriptedModel, Server

PRICE = {"input": 1, "output": 2, "cache_read": 0.1}


def agents(**specs):
    return {f"agents/{name}.yaml": agent_file(name, **spec) for name, spec in specs.items()}


def fresh():
    return secrets.token_hex(6)


@asynccontextmanager
async def pooled(folder, files, *, env=None, **settings):
    """The entries `first`, `second` and `third`, each with its model as an attribute."""
    async with AsyncExitStack() as stack:
        names = ("first", "second", "third")
        models = {name: await stack.enter_async_context(ScriptedModel()) for name in names}
        server = Server(folder / "project", models["first"], scratch=folder, env=env)
        pool = [
            {"name": name, "provider": "openai", "model": f"{name}-model", "base_url": model.url}
            | ({} if name == "third" else {"price": PRICE})
            for name, model in models.items()
        ]
        pool += settings.pop("providers", [])
        server.write(
            "treadle.yaml",
            yaml.safe_dump({"providers": pool, "active_provider": "first", **settings}),
        )
        for path, content in files.items():
            server.write(path, content)
        vars(server).update(models)
        yield await stack.enter_async_context(server)


def reset(server):
    for name in ("first", "second", "third"):
        model = getattr(server, name)
        assert not model.unused
        model.requests.clear()
        model.otherwise = f"From {name}."
    return server


def switch(server, session, **fields):
    return server.client.loom.SwitchModel(
        model_pb2.SwitchModelRequest(session_id=session, **fields)
    )


def usage(server, **fields):
    return server.client.usage.GetUsage(usage_pb2.GetUsageRequest(**fields))


async def calls(server, session):
    """The journal's model calls: their kind, their model, and why they failed."""
    return [
        (entry["kind"], entry["model"], *filter(None, [entry.get("cause")]))
        for entry in await journal(server, session)
        if entry["kind"] in ("reply", "side_call", "failed_call")
    ]
