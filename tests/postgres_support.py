"""A PostgreSQL server of the tests' own, on loopback."""

import glob
import os
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest
from support import ROOT

PASSWORD = "hunter2-of-the-tests"


def program(name, *folders):
    places = [str(ROOT / ".tools" / "bin"), os.environ["PATH"], *folders]
    if not (found := shutil.which(name, path=os.pathsep.join(places))):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {name} on PATH, or in .tools/bin")
    return Path(found).resolve()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, log, ready, stop, **options):
    """Until the block ends. It begins when the server has logged `ready`."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        deadline = time.monotonic() + 120
        while ready not in log.read_text(errors="replace"):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield
    finally:
        process.send_signal(stop)
        process.wait()


def _not_as_root(programs, folder):
    """PostgreSQL refuses root. Returns the words before its command.

    Popen's own `user` would fork, which a process with gRPC calls under way does not survive.
    """
    if os.geteuid() != 0:
        return []
    if not all(each.stat().st_mode & stat.S_IXOTH for each in (*programs.parents, *folder.parents)):
        return ["unshare", "--map-user=65534"]  # as in /root
    shutil.chown(folder, "nobody")
    return ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]


class Postgres:
    """It blocks. Without `is_durable`, it spares the disk its syncs."""

    def __init__(self, folder, *, is_durable=False, settings=()):
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self.programs, port = program("initdb", *debian).parent, free_port()
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}/postgres"
        before = _not_as_root(self.programs, folder)
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        self.folder, self._running = folder, ExitStack()
        self._options = {"cwd": folder, "env": {"LC_ALL": "C", "PATH": os.defpath}}
        setup = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-sync"
        initdb = [*before, self.programs / "initdb", *setup.split()]
        subprocess.run(initdb, check=True, capture_output=True, **self._options)
        flags = f"-D data -h 127.0.0.1 -p {port} -c unix_socket_directories= -c max_connections=400"
        self._command = [
            *before,
            self.programs / "postgres",
            *flags.split(),
            *["-F"] * (not is_durable),
        ]
        self._command += [word for each in settings for word in ("-c", each)]

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    def start(self):
        log, ready = self.folder / "log", "ready to accept connections"
        self._running.enter_context(
            running(self._command, log, ready, signal.SIGINT, **self._options)
        )

    def stop(self, *, crash=False):
        """After a crash, the next start replays its log."""
        if crash:
            os.kill(self.pid, signal.SIGQUIT)
        self._running.close()


@contextmanager
def own_postgres(**options):
    with tempfile.TemporaryDirectory(prefix="postgres-", dir=options.pop("under", None)) as name:
        postgres = Postgres(Path(name), **options)
        try:
            postgres.start()
            yield postgres
        finally:
            postgres.stop()


@contextmanager
def postgres_server():
    """Yields the URL of an empty database, for its superuser."""
    with own_postgres() as postgres:
        yield postgres.url


def ordinary_user(superuser_url):
    """The URL of a new database, for an owner whom row-level security binds."""
    name = f"treadle_{secrets.token_hex(4)}"
    with psycopg.connect(superuser_url, autocommit=True) as db:
        db.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
        db.execute(f"CREATE DATABASE {name} OWNER {name}")
    url = f"postgresql://{name}:{PASSWORD}@{superuser_url.rpartition('@')[2].partition('/')[0]}/{name}"
    with psycopg.connect(superuser_url, dbname=name, autocommit=True) as db:
        if db.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'").fetchall():
            db.execute("CREATE EXTENSION vector")
    return url
