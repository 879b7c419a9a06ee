"""The keys of `server.auth`."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, Count, Spec
from treadle.spec.jwt import JwtSpec, SupabaseSpec


class AuthSpec(Spec):
    enabled: bool | None = Field(
        None, description="Default: once there is a key or a `jwt` block. Keys count even if false."
    )
    mode: Annotated[Literal["required", "optional"], ANY_CASE] = Field(
        "required", description="`optional` lets callers without a token in, as `default-user`."
    )
    requests_per_minute: Count | None = Field(
        None, description="For each key without its own limit, and each JWT's user. Default: any."
    )
    jwt: JwtSpec | None = Field(None, repr=False, description="Accept these JWTs beside keys.")
    provider: Annotated[Literal["supabase", "jwt"] | None, ANY_CASE] = None
    supabase: SupabaseSpec | None = Field(None, repr=False, description="Loom's form of `jwt`.")
