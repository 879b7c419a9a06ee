"""A server with authentication on, and a key for each role."""

from contextlib import asynccontextmanager

from treadle._proto.treadle.v1 import access_pb2
from treadle.client import Client
from treadle.testing import ScriptedModel, Server

ROLES = {"ada": "caller", "bob": "caller", "pat": "approver", "olga": "operator"}


def bearer(token):
    return [("authorization", f"Bearer {token}")]


async def make_key(server, user, role="caller", **fields):
    request = access_pb2.CreateKeyRequest(user=user, role=f"ROLE_{role.upper()}", **fields)
    token = getattr(server, "tokens", {}).get("olga")
    return await server.client.access.CreateKey(request, metadata=bearer(token) if token else ())


@asynccontextmanager
async def team_server(folder, files, *, env=None, http=False):
    """`server.tokens` and `server.clients` are by user. `server.client` has no token."""
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder, env=env, http=http)
        server.model, model.otherwise = model, "Done."
        for path, content in files.items():
            server.write(path, content)
        async with server:
            server.tokens = {"olga": (await make_key(server, "olga", "operator")).token}
            for user in ("ada", "bob", "pat"):
                server.tokens[user] = (await make_key(server, user, ROLES[user])).token
            server.clients = {
                user: Client(server.address, token=token) for user, token in server.tokens.items()
            }
            try:
                yield server
            finally:
                for client in server.clients.values():
                    await client.aclose()
