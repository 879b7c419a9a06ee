"""The keys of checked answers."""

from treadle.spec.fields import Spec


class ChecksSpec(Spec):
    pass
