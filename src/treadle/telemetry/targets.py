"""Where the settings and the OTEL_* variables say to export. Nowhere, unless one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.observability import ServerObservabilitySpec

Signal = Literal["traces", "metrics"]
_OTLP = "OTEL_EXPORTER_OTLP"
_GRPC, _HTTP = "grpc", "http/protobuf"
_GRPC_PORT = 4317
_DEFAULTS = {_GRPC: f"http://localhost:{_GRPC_PORT}", _HTTP: "http://localhost:4318"}
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass(frozen=True)
class Target:
    is_grpc: bool
    endpoint: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    @property
    def label(self) -> str:
        """Without what a URL may hold of secrets."""
        place = urlsplit(_as_url(self.endpoint)).netloc.rpartition("@")[2]
        return f"{_GRPC if self.is_grpc else _HTTP} {place}"


def targets_of(spec: ServerObservabilitySpec, environ: Mapping[str, str]) -> dict[Signal, Target]:
    """Raises StartupError."""
    is_off = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_off or not spec.enabled or spec.mode in ("none", "embedded"):
        return {}
    signals: tuple[Signal, ...] = ("traces", "metrics")
    found = {signal: target for signal in signals if (target := _target(signal, spec, environ))}
    if spec.mode == "service":
        log.warning("observability.mode: Treadle cannot export to Hawk, only by OTLP")
    elif not found and (spec.mode or spec.otlp_headers or spec.otlp_protocol):
        log.warning("nothing is exported; set observability.otlp_endpoint")
    return found


def captures_content(spec: ServerObservabilitySpec, environ: Mapping[str, str]) -> bool:
    if spec.capture_content is not None:
        return spec.capture_content
    return environ.get(_CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")


def _target(
    signal: Signal, spec: ServerObservabilitySpec, environ: Mapping[str, str]
) -> Target | None:
    chooser, own = f"OTEL_{signal.upper()}_EXPORTER", f"{_OTLP}_{signal.upper()}"
    exporters = {each.strip() for each in environ.get(chooser, "").lower().split(",")} - {""}
    if others := exporters - {"otlp", "none"}:
        log.warning(f"{chooser}: Treadle has only otlp", ignored=",".join(sorted(others)))
    if exporters and "otlp" not in exporters:
        return None
    protocol = (
        spec.otlp_protocol or environ.get(f"{own}_PROTOCOL") or environ.get(f"{_OTLP}_PROTOCOL", "")
    ).strip()
    # Each with whether it is a base, to which HTTP adds the signal's path.
    choices = (
        ("observability.otlp_endpoint", *_as_in_loom(spec.otlp_endpoint, signal)),
        (f"{own}_ENDPOINT", environ.get(f"{own}_ENDPOINT", ""), False),
        (f"{_OTLP}_ENDPOINT", environ.get(f"{_OTLP}_ENDPOINT", ""), True),
        ("LOOM_OTLP_ENDPOINT", *_as_in_loom(environ.get("LOOM_OTLP_ENDPOINT", ""), signal)),
        (chooser, _DEFAULTS.get(protocol, _DEFAULTS[_HTTP]) if exporters else "", True),
    )
    for source, endpoint, is_base in choices:
        if endpoint := endpoint.strip():
            is_grpc = _is_grpc(source, endpoint, protocol)
            if is_base and not is_grpc:
                endpoint = f"{endpoint.rstrip('/')}/v1/{signal}"
            headers = {name.lower(): value for name, value in spec.otlp_headers.items()}
            return Target(is_grpc, endpoint, headers)
    return None


def _as_in_loom(endpoint: str, signal: Signal) -> tuple[str, bool]:
    """With a path, it is the whole URL of the traces, and says nothing of metrics."""
    has_path = "/" in endpoint.split("://")[-1].rstrip("/")
    return "" if has_path and signal == "metrics" else endpoint, not has_path


def _is_grpc(source: str, endpoint: str, protocol: str) -> bool:
    if protocol not in ("", _GRPC, _HTTP):
        raise StartupError(f'Treadle has no OTLP protocol "{protocol}". Use {_GRPC} or {_HTTP}.')
    problem = StartupError(f"{source} is no URL of a collector. Write it as http://HOST:4318.")
    try:
        url = urlsplit(_as_url(endpoint))
        port = url.port
    except ValueError:
        raise problem from None
    is_grpc = protocol == _GRPC or (not protocol and port == _GRPC_PORT)
    if not url.hostname or not (url.scheme in ("http", "https") or (is_grpc and not url.scheme)):
        raise problem
    return is_grpc


def _as_url(endpoint: str) -> str:
    return endpoint if "://" in endpoint else f"//{endpoint}"
