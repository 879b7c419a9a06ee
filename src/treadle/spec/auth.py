"""The keys of `server.auth`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treadle.spec.fields import ANY_CASE, Count, Spec
from treadle.spec.jwt import JwtSpec, SupabaseSpec


class AuthSpec(Spec):
    enabled: bool | None = Field(
        None, description="Default: once there is a key or a JWT block. False turns off only JWTs."
    )
    mode: Annotated[Literal["required", "optional"], ANY_CASE] = Field(
        "required", description="`optional` lets callers without a token in, as `anonymous`."
    )
    requests_per_minute: Count | None = Field(
        None, description="For each key without its own limit, and each JWT's user. Default: any."
    )
    jwt: JwtSpec | None = Field(None, repr=False, description="Accept these JWTs beside keys.")
    provider: Annotated[Literal["supabase", "jwt"] | None, ANY_CASE] = Field(
        None, description="Which of the two blocks applies. Default: the one that is given."
    )
    supabase: SupabaseSpec | None = Field(None, repr=False, description="Loom's form of `jwt`.")

    @property
    def trusted(self) -> JwtSpec | None:
        """The JWTs to accept, from either block."""
        if self.enabled is False:
            return None
        if self.provider == "supabase" or (self._has_supabase and not self.provider):
            return (self.supabase or SupabaseSpec()).as_jwt()
        return self.jwt

    @property
    def idle_keys(self) -> list[str]:
        """What is set and does nothing, each with the reason."""
        given = [name for name, on in (("jwt", self.jwt), ("supabase", self._has_supabase)) if on]
        if self.enabled is False:
            return [f"server.auth.{name} has no effect, as enabled is false" for name in given]
        others = [name for name in given if self.provider not in (None, name)]
        return [f"server.auth.{n} has no effect, as provider is {self.provider}" for n in others]

    @property
    def _has_supabase(self) -> bool:
        return bool(self.supabase and self.supabase.model_dump(exclude_defaults=True))

    @model_validator(mode="after")
    def _says_whom_to_trust(self) -> Self:
        if self.enabled is False:
            return self
        if self.jwt and self._has_supabase and not self.provider:
            raise ValueError("has both jwt and supabase. Remove one, or choose with provider")
        if self.trusted is None and self.provider:
            raise ValueError("has provider: jwt, and no jwt block. Add it")
        return self
