"""The keys of `server.tls`."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.spec.fields import ANY_CASE, FreeForm, Spec, ZeroIsUnset


class ManualTlsSpec(Spec):
    cert_file: str = Field("", description="The certificate, then its chain, as PEM.")
    key_file: str = Field("", description="Its private key, as PEM with no passphrase.")
    ca_file: str = Field("", description="The authorities that sign clients' certificates.")
    require_client_cert: bool = Field(
        False, description="Admit only clients with a certificate from `ca_file`, in either mode."
    )


class SelfSignedSpec(Spec):
    hostnames: tuple[str, ...] = Field(
        (), description="Without these or addresses: localhost, loopback and `server.host`."
    )
    ip_addresses: tuple[str, ...] = Field((), description="The addresses that clients dial.")
    validity_days: Annotated[int, Field(ge=1, le=36500), ZeroIsUnset()] = Field(
        365, description="How long each certificate lasts."
    )
    organization: str = Field("Treadle", max_length=64, description="Shown as its issuer.")

    @field_validator("hostnames")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not all(name and name.isascii() and not {*" /:"} & {*name} for name in names):
            raise ValueError("must be bare ASCII names, such as agents.example.com")
        return names

    @field_validator("ip_addresses")
    @classmethod
    def _are_addresses(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        try:
            return tuple(str(ipaddress.ip_address(each)) for each in addresses)
        except ValueError:
            raise ValueError("must be addresses, such as 10.0.0.5. Names go in hostnames") from None


class TlsSpec(Spec):
    enabled: bool | None = Field(None, description="Default: once any other key here is set.")
    mode: Annotated[Literal["manual", "self-signed", "letsencrypt"] | None, ANY_CASE] = Field(
        None, description="Default: that of the block which is given. `letsencrypt` is refused."
    )
    manual: ManualTlsSpec = ManualTlsSpec()
    self_signed: SelfSignedSpec = SelfSignedSpec()
    letsencrypt: FreeForm = Field({}, description="Refused: use certbot with `manual`.")

    @property
    def is_on(self) -> bool:
        return bool(self.model_fields_set) if self.enabled is None else self.enabled

    @property
    def source(self) -> str:
        """The mode that applies. Empty if nothing says."""
        if self.mode:
            return self.mode
        if self.manual.cert_file or self.manual.key_file:
            return "manual"
        if "self_signed" in self.model_fields_set:
            return "self-signed"
        return "letsencrypt" if self.letsencrypt else ""

    @property
    def idle_keys(self) -> list[str]:
        """What is set and does nothing, each with the reason."""
        manual, source = self.manual, self.source
        if not self.is_on:
            return ["server.tls has no effect, as enabled is false"] * bool(source)
        blocks = {
            "manual.cert_file": source != "manual" and (manual.cert_file or manual.key_file),
            "self_signed": source != "self-signed" and self.self_signed.model_fields_set,
            "letsencrypt": self.letsencrypt,
        }
        idle = [f"server.tls.{k} has no effect in mode {source}" for k, v in blocks.items() if v]
        if manual.ca_file and not manual.require_client_cert:
            idle.append("server.tls.manual.ca_file has no effect without require_client_cert")
        return idle

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not self.is_on:
            return self
        if self.source == "letsencrypt":
            raise ValueError(
                "cannot get certificates from Let's Encrypt. Run certbot, and set mode: manual "
                "with its fullchain.pem and privkey.pem, whose renewals are picked up"
            )
        has_pair = self.manual.cert_file and self.manual.key_file
        if self.source != "self-signed" and not has_pair:
            raise ValueError("needs manual.cert_file and manual.key_file, or mode: self-signed")
        if self.manual.require_client_cert and not self.manual.ca_file:
            raise ValueError("needs manual.ca_file, to check the certificates of clients")
        return self
