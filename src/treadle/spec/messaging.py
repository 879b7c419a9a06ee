"""The server's keys for messages and shared memory."""

from pydantic import Field, PositiveInt

from treadle.spec.fields import Spec
from treadle.spec.limits import MIB


class CommunicationSpec(Spec):
    messages_per_turn: int = Field(
        200, ge=1, le=100_000, description="That a team may send after one message of its user."
    )
    inline_bytes: int = Field(
        16 * 1024, ge=1024, le=MIB, description="A team's longer message is passed by reference."
    )
    keep_days: float = Field(
        1, gt=0, le=365, description="How long a message to a user's topic is kept."
    )
    keep_messages: PositiveInt = Field(10_000, description="How many of them, for each user.")


class SharedMemorySpec(Spec):
    value_bytes: int = Field(MIB, ge=1024, le=3 * MIB, description="One value.")
    key_count: int = Field(
        10_000, ge=1, le=100_000, description="The keys of one run, and a user's other keys."
    )
    total_bytes: PositiveInt = Field(64 * MIB, description="Their values, likewise.")
