"""Several servers on one PostgreSQL store."""

import asyncio
import os
import secrets
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import psycopg
from postgres_support import ordinary_user, postgres_server
from support import POSTGRES_URL

from treadle.testing import ScriptedModel, Server


@contextmanager
def database():
    """The URL of one that other tests may share, as each takes a schema of its own."""
    if url := os.environ.get(POSTGRES_URL):
        yield url
    else:
        with postgres_server() as superuser:
            yield ordinary_user(superuser)


@asynccontextmanager
async def replicas(folder, url, files, count=2, *, env=None, model=None, **options):
    """Yields them, started together. Each has its own copy of the files, and `.model` is theirs."""
    shared = {
        "TREADLE_DB_KEY": secrets.token_hex(32),
        "TREADLE_STORAGE_POSTGRES_SCHEMA": f"test_{secrets.token_hex(8)}",
        "TREADLE_STORAGE_POSTGRES_SEARCH_INDEXES": "false",
        **(env or {}),
    }
    async with AsyncExitStack() as stack:
        model, servers = model or await stack.enter_async_context(ScriptedModel()), []
        for name in (f"replica{number}" for number in range(count)):
            (folder / name / "project").mkdir(parents=True)
            own = {"TREADLE_DATABASE": f"{url}?application_name={name}", **shared}
            server = Server(
                folder / name / "project", model, scratch=folder / name, env=own, **options
            )
            server.model, server.name = model, name
            for path, content in files.items():
                server.write(path, content)
            servers.append(stack.push_async_exit(server))
        await asyncio.gather(*(server.start() for server in servers))
        yield servers


def query(server, statement, *values, scope="*"):
    """In its store, as the server itself or as "=" and a user's name."""
    options = f"-c search_path={server.env['TREADLE_STORAGE_POSTGRES_SCHEMA']},public"
    url = server.env["TREADLE_DATABASE"].partition("?")[0]
    with psycopg.connect(url, options=options, autocommit=True) as db:
        db.execute("SELECT set_config('treadle.user', %s, false)", [scope])
        cursor = db.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else []


def everything_in(server):
    """Every table of its store, as text."""
    tables = query(server, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    return repr([query(server, f'SELECT * FROM "{name}"') for (name,) in tables])
