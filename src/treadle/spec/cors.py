"""The keys of `server.cors`."""

from treadle.spec.fields import Spec


class CorsSpec(Spec):
    enabled: bool = False
