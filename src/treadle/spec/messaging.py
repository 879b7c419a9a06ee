"""The server's keys for messages and shared memory."""

from treadle.spec.fields import Spec


class CommunicationSpec(Spec):
    pass


class SharedMemorySpec(Spec):
    pass
