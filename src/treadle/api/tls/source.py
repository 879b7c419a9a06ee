"""Where the certificate of the moment comes from. Everything here blocks."""

import fcntl
import os
import time
from pathlib import Path

from treadle.api.tls.bundle import Bundle, Files, load
from treadle.api.tls.self_signed import SelfSigned, renewal_time
from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.settings import Settings
from treadle.spec.worker import is_worker, whole_data


class Source:
    def __init__(self, settings: Settings) -> None:
        """Touches no file."""
        server, manual = settings.spec.server, settings.spec.server.tls.manual

        def path(name: str) -> Path:
            return settings.root / os.path.expanduser(name)

        client_ca = path(manual.ca_file) if manual.require_client_cert else None
        self.mode, self.maker = server.tls.source, None
        if self.mode == "manual":
            self.files = Files(path(manual.cert_file), path(manual.key_file), client_ca)
        else:
            folder = whole_data(settings) / "tls"
            self.files = Files(folder / "cert.pem", folder / "key.pem", client_ca)
            self.maker = SelfSigned(server.tls.self_signed, server.host, self.files)
        self._lock = whole_data(settings) / "tls.lock" if is_worker(settings) else None
        self._last: tuple[tuple[bytes, bytes, bytes], Bundle] | None = None

    def look(self, *, renew: bool = False) -> Bundle:
        """The same object for as long as the files hold the same. Raises StartupError."""
        if not (self.maker and self._lock):
            return self._look(renew)
        try:
            with self._lock.open("a") as lock:  # so that workers make one between them
                fcntl.flock(lock, fcntl.LOCK_EX)
                return self._look(renew)
        except OSError as error:
            raise StartupError(f"Cannot lock {self._lock}: {error.strerror}.") from None

    def _look(self, renew: bool) -> Bundle:
        now = time.time()
        if self.maker and (why := "it was asked for" if renew else self.maker.why_renew(now)):
            tell = log.warning if self.files.cert.exists() else log.info
            self.maker.make(now)
            tell("made a self-signed certificate, which clients must be given", why=why)
        content = self.files.read()
        if self._last is None or self._last[0] != content:
            self._last = content, load(self.files, content)
        return self._last[1]

    def next_renewal(self, bundle: Bundle) -> float:
        """0 if somebody else renews it."""
        return renewal_time(bundle.starts_at, bundle.expires_at) if self.maker else 0
