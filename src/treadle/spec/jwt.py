"""The keys that say which JWTs to trust."""

from treadle.spec.fields import Spec


class JwtSpec(Spec):
    pass


class SupabaseSpec(Spec):
    pass
