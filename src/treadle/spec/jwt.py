"""The keys that say which JWTs to trust."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from treadle.core.hosts import is_loopback
from treadle.core.identity import Role
from treadle.spec.fields import ANY_CASE, Spec

_SHORTEST_SECRET = 32  # RFC 7518, section 3.2


def is_on_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def _long(secret: str) -> str:
    if secret and len(secret.encode()) < _SHORTEST_SECRET:
        raise ValueError(
            f"is short enough to guess. Use at least {_SHORTEST_SECRET} bytes, "
            "such as the output of `openssl rand -hex 32`"
        )
    return secret


def _safe(url: str) -> str:
    parts = urlsplit(url)
    is_safe = parts.scheme == "https" or (parts.scheme == "http" and is_on_loopback(url))
    if url and not (is_safe and parts.hostname):
        raise ValueError("must be an https URL. Plain http is only for loopback")
    return url


def _issuers_own(claim: str) -> str:
    if claim.partition(".")[0] == "user_metadata":
        raise ValueError("cannot be in user_metadata, which users edit. Use app_metadata")
    return claim


def _bare(reference: str) -> str:
    if reference and not (reference.isascii() and reference.replace("-", "").isalnum()):
        raise ValueError("must be the first part of the project's address, before .supabase.co")
    return reference


Secret = Annotated[str, AfterValidator(_long)]
KeysUrl = Annotated[str, AfterValidator(_safe)]
Claim = Annotated[str, AfterValidator(_issuers_own)]


class JwtSpec(Spec):
    issuer: str = Field(description="What `iss` must be.")
    audience: str = Field(description="What `aud` must be, or hold.")
    secret: Secret = Field("", repr=False, description="For HS256: 32 bytes or more.")
    jwks_url: KeysUrl = Field("", description="For RS256 and ES256: the issuer's public keys.")
    jwks_file: str = Field("", description="The same, from a file.")
    public_key_file: str = Field("", description="The same, as PEM.")
    user_claim: Claim = Field("sub", description="The claim that names the user.")
    role_claim: Claim = Field("", description="The claim that gives a role. Default: none does.")
    default_role: Annotated[Role, ANY_CASE] = Field(
        "caller", description="For a token whose claims give no role."
    )
    agents_claim: Claim = Field(
        "", description="The claim that must list the user's agents, or `*`. Default: all agents."
    )

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        sources = sum(map(bool, (self.jwks_url, self.jwks_file, self.public_key_file)))
        if not (sources or self.secret):
            raise ValueError("needs secret, jwks_url, jwks_file or public_key_file")
        if sources > 1:
            raise ValueError("takes only one of jwks_url, jwks_file and public_key_file")
        return self


class SupabaseSpec(Spec):
    project_ref: Annotated[str, AfterValidator(_bare)] = Field(
        "", description="Gives the defaults of `issuer` and `jwks_url`."
    )
    jwt_secret: str = Field("", repr=False, description="For a project that signs with HS256.")
    jwks_url: KeysUrl = Field("", description="Default: the project's.")
    audience: str = Field("authenticated", description="What `aud` must be, or hold.")
    issuer: str = Field("", description="Default: the project's.")

    def as_jwt(self) -> JwtSpec:
        """Raises ValueError, in words that follow "server.auth"."""
        root = self.project_ref and f"https://{self.project_ref}.supabase.co/auth/v1"
        issuer = self.issuer or root
        url = self.jwks_url or (root and f"{root}/.well-known/jwks.json")
        if not (issuer and (url or self.jwt_secret)):
            raise ValueError(
                "needs supabase.project_ref, or supabase.issuer with jwt_secret or jwks_url"
            )
        try:
            secret = _long(self.jwt_secret)
        except ValueError as error:
            raise ValueError(f"has a supabase.jwt_secret that {error}") from None
        return JwtSpec(issuer=issuer, audience=self.audience, secret=secret, jwks_url=url)
