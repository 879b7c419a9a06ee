"""The keys of `server.cors`."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from treadle.spec.fields import Spec

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError('an origin is "*", or has no path, such as https://app.example.com')
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9*_.-]+$")]


class CorsSpec(Spec):
    enabled: bool | None = Field(None, description="Default: on if any other key here is set.")
    allowed_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = Field(
        ("*",), description="The web pages that may call. `*` needs authentication."
    )
    allowed_methods: tuple[_Word, ...] = Field(
        ("GET", "POST", "PUT", "PATCH", "DELETE"), description="The methods that they may use."
    )
    allowed_headers: tuple[_Word, ...] = Field(("*",), description="What they may send.")
    exposed_headers: tuple[_Word, ...] = Field(("*",), description="What they may read.")
    allow_credentials: bool = Field(False, description="Let them send client certificates.")
    max_age: int = Field(86400, ge=0, description="Seconds for which a preflight's answer holds.")

    @property
    def origins(self) -> tuple[str, ...]:
        is_on = bool(self.model_fields_set) if self.enabled is None else self.enabled
        return self.allowed_origins if is_on else ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.allow_credentials and "*" in self.origins:
            raise ValueError('allow_credentials needs allowed_origins by name, not "*"')
        return self
