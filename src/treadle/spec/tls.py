"""The keys of `server.tls`."""

from treadle.spec.fields import FreeForm, Spec


class TlsSpec(Spec):
    enabled: bool = False
    mode: str = ""
    manual: FreeForm = {}
    letsencrypt: FreeForm = {}
    self_signed: FreeForm = {}
