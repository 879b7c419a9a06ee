"""The keys of an agent's documents."""

from treadle.spec.fields import Spec


class KnowledgeSpec(Spec):
    pass
