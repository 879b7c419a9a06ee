"""The ways in which a turn is stopped from outside."""

from treadle.core.entries import Ended
from treadle.core.errors import Code

CANCELLED = Ended("cancelled", Code.CANCELLED, "The turn was cancelled.")
REPLACED = Ended("cancelled", Code.ABORTED, "A newer message interrupted the turn.")
INTERRUPTED = Ended("interrupted", Code.UNAVAILABLE, "The server stopped during the turn.")
DELETED = Ended("cancelled", Code.ABORTED, "The session was deleted during the turn.")
