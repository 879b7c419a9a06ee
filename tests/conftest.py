import os
import signal
from contextlib import AsyncExitStack, ExitStack
from functools import wraps
from hashlib import sha256

import pytest
from hypothesis import HealthCheck, settings
from support import POSTGRES_URL

from treadle.testing import ScriptedModel, Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A run that was started in the background ignores Ctrl-C, and its children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Every server uses PostgreSQL.")


def pytest_configure(config):
    """With --postgres, each data folder stands for a schema of one database."""
    if not config.getoption("postgres"):
        return
    from postgres_support import ordinary_user, postgres_server

    if POSTGRES_URL not in os.environ:  # which the workers inherit
        config.add_cleanup((stack := ExitStack()).close)
        os.environ[POSTGRES_URL] = ordinary_user(stack.enter_context(postgres_server()))
    on_sqlite = Server.__init__

    @wraps(on_sqlite)
    def on_postgres(server, *arguments, **options):
        on_sqlite(server, *arguments, **options)
        server.env = {
            "TREADLE_DATABASE": os.environ[POSTGRES_URL],
            "TREADLE_STORAGE_POSTGRES_SCHEMA": f"test_{sha256(bytes(server.data)).hexdigest()[:16]}",
            "TREADLE_STORAGE_POSTGRES_SEARCH_INDEXES": os.environ.get("TEST_INDEXES", "true"),
        } | server.env

    Server.__init__ = on_postgres


def pytest_collection_modifyitems(config, items):
    if config.getoption("postgres"):
        items[:] = [item for item in items if not item.get_closest_marker("sqlite_only")]


@pytest.fixture
async def model():
    async with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture
async def serve(tmp_path, model):
    """Starts a real server on a project that holds the given files."""
    async with AsyncExitStack() as stack:

        async def start(files, *, env=None, args=()):
            (tmp_path / "project").mkdir(exist_ok=True)
            server = Server(tmp_path / "project", model, scratch=tmp_path, env=env, args=args)
            for path, content in files.items():
                server.write(path, content)
            stack.push_async_exit(server)
            return await server.start()

        yield start
