"""What is exported to OpenTelemetry."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, NoEffect, Spec

_NO_HAWK = NoEffect("Treadle exports only by OTLP")
_IN_JOURNAL = NoEffect("traces are read from the journal")
_BY_SCHEME = NoEffect("the URL's scheme decides; trust a CA with OTEL_EXPORTER_OTLP_CERTIFICATE")
_WHOLE = NoEffect("a turn is exported whole; OTEL_TRACES_SAMPLER exports fewer turns")
_BY_VARIABLES = NoEffect("set OTEL_BSP_SCHEDULE_DELAY and OTEL_METRIC_EXPORT_INTERVAL")


class ServerObservabilitySpec(Spec):
    enabled: bool = Field(True, description="If false, nothing is exported. GetTrace still works.")
    mode: Annotated[Literal["", "otel", "embedded", "none", "service"], ANY_CASE] = Field(
        "", description="`none` and `embedded` export nothing."
    )
    otlp_endpoint: str = Field(
        "", repr=False, description="The collector's URL. One with a path gets only traces."
    )
    otlp_protocol: Annotated[Literal["", "grpc", "http/protobuf"], ANY_CASE] = Field(
        "", description="Default: `grpc` on port 4317, else `http/protobuf`."
    )
    otlp_headers: dict[str, str] = Field({}, repr=False, description="Sent with each export.")
    capture_content: bool | None = Field(
        None, description="Export messages, reasoning, arguments and results too. Default: no."
    )
    otlp_insecure: Annotated[bool, _BY_SCHEME] = False
    otlp_include_spans: Annotated[tuple[str, ...], _WHOLE] = ()
    hawk_endpoint: Annotated[str, _NO_HAWK] = Field("", repr=False)
    hawk_api_key: Annotated[str, _NO_HAWK] = Field("", repr=False)
    storage_type: Annotated[str, _IN_JOURNAL] = ""
    sqlite_path: Annotated[str, _IN_JOURNAL] = ""
    flush_interval: Annotated[str, _BY_VARIABLES] = ""


class ObservabilitySpec(Spec):
    export_traces: bool = Field(True, description="If false, no span of this agent is exported.")
    export_metrics: bool = Field(True, description="If false, no metric counts this agent.")
    tags: dict[str, str] = Field(
        {}, max_length=64, description="Attributes of its exported spans and metrics."
    )
