"""A Valkey server of the tests' own, on loopback."""

import os
import signal
from contextlib import ExitStack, contextmanager

import valkey
from postgres_support import free_port, program, running

PASSWORD = "open-sesame-of-the-tests"


class Valkey:
    """It blocks. Its data outlasts `stop`."""

    def __init__(self, folder):
        self.folder, self.port, self._running = folder, free_port(), ExitStack()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = valkey.Valkey("127.0.0.1", self.port, password=PASSWORD)

    def start(self):
        flags = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --appendonly yes"
        command = [program("valkey-server"), *flags.split(), "--save", ""]
        log, ready = self.folder / "log", "Ready to accept connections"
        self._running.enter_context(running(command, log, ready, signal.SIGTERM, cwd=self.folder))

    def stop(self):
        self.client.connection_pool.disconnect()
        self._running.close()

    @contextmanager
    def paused(self):
        pid = self.client.info()["process_id"]
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def keys(self, *kinds):
        return [key for kind in kinds for key in self.client.keys(f"*:{kind}:*")]

    def everything_sent(self):
        """Each command that has changed anything."""
        return b"".join(each.read_bytes() for each in self.folder.glob("appendonlydir/*.aof"))


@contextmanager
def own_valkey(folder):
    server = Valkey(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()
