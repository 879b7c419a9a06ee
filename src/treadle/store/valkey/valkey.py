"""All that a server keeps in Valkey."""

from treadle.core.tasks import all_of
from treadle.spec.settings import Settings
from treadle.store.database import Database
from treadle.store.keys import find_key
from treadle.store.messaging.shared import SharedStore
from treadle.store.opening import FILE_NAME
from treadle.store.valkey.address import address_of
from treadle.store.valkey.belongings import RemovalWithValkey
from treadle.store.valkey.checkpoints import Checkpoints, Journal
from treadle.store.valkey.cipher import Cipher
from treadle.store.valkey.link import Link
from treadle.store.valkey.rates import Rates
from treadle.store.valkey.shared import ValkeySharedStore


class Valkey:
    def __init__(self, settings: Settings, database: Database) -> None:
        """Blocks, but does not connect. Raises StartupError."""
        storage, spec = settings.spec.storage, settings.spec.storage.valkey
        key = find_key(storage.sqlite, settings.environ, settings.data / FILE_NAME, may_make=False)
        assert key is not None  # the settings refuse Valkey beside a store in plain text
        self.link = Link(address_of(spec.url), Cipher(key, spec.prefix))
        self.rates, self.checkpoints = Rates(self.link), Checkpoints(self.link, spec)
        self.removal = RemovalWithValkey(database, self.link)
        self.shared = (
            ValkeySharedStore(database, self.link, spec.shared_memory_seconds)
            if spec.shared_memory_seconds
            else SharedStore(database)
        )

    async def serve(self, journal: Journal) -> None:
        """Runs until cancelled."""
        await all_of(
            [
                self.link.keep_probing(),
                self.removal.keep_sweeping(),
                self.checkpoints.keep_writing(journal),
            ]
        )
