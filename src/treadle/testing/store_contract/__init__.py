"""What the server relies on in a store, as tests for pytest."""

from treadle.testing.store_contract.comparison import Comparison
from treadle.testing.store_contract.journal import Journal
from treadle.testing.store_contract.knowledge import Knowledge
from treadle.testing.store_contract.messaging import Messaging
from treadle.testing.store_contract.records import Records
from treadle.testing.store_contract.removal import Removal
from treadle.testing.store_contract.transactions import Transactions


class StoreContract(Transactions, Journal, Removal, Records, Messaging, Knowledge, Comparison):
    """Subclass it under a name that starts with Test, and write `open`."""
