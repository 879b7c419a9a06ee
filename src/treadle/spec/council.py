"""The keys of councils, debates and swarms."""

from treadle.spec.fields import Spec


class CouncilSpec(Spec):
    pass


class DebateSpec(Spec):
    topic: str


class SwarmSpec(Spec):
    question: str
