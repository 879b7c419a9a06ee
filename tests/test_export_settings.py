"""Where the settings say to export. Nothing here is dialled."""

import pytest

from treadle.core.errors import StartupError
from treadle.spec.observability import ServerObservabilitySpec
from treadle.telemetry.targets import captures_content, targets_of

OTLP, URL = "OTEL_EXPORTER_OTLP", "http://127.0.0.1:9"
BASE = {f"{OTLP}_ENDPOINT": URL}
BOTH = {"traces": f"{URL}/v1/traces", "metrics": f"{URL}/v1/metrics"}


@pytest.mark.parametrize(
    ("keys", "environ", "expected"),
    [
        ({}, {}, {}),
        ({}, {f"{OTLP}_PROTOCOL": "grpc", f"{OTLP}_ENDPOINT": "", "OTEL_SERVICE_NAME": "x"}, {}),
        ({"mode": "otel"}, {}, {}),
        ({}, BASE, BOTH),
        ({"enabled": False}, BASE, {}),
        ({"mode": "none"}, BASE, {}),
        ({}, BASE | {"OTEL_SDK_DISABLED": "TRUE"}, {}),
        ({}, BASE | {"OTEL_METRICS_EXPORTER": "none"}, {"traces": BOTH["traces"]}),
        ({}, BASE | {"OTEL_TRACES_EXPORTER": "zipkin"}, {"metrics": BOTH["metrics"]}),
        ({}, {"OTEL_TRACES_EXPORTER": "otlp"}, {"traces": "http://localhost:4318/v1/traces"}),
        ({}, BASE | {f"{OTLP}_TRACES_ENDPOINT": f"{URL}/t"}, BOTH | {"traces": f"{URL}/t"}),
        ({}, {"LOOM_OTLP_ENDPOINT": f"{URL}/t"}, {"traces": f"{URL}/t"}),
        ({"otlp_endpoint": f"{URL}/"}, {f"{OTLP}_ENDPOINT": "http://127.0.0.1:8"}, BOTH),
        ({}, BASE | {f"{OTLP}_METRICS_PROTOCOL": "grpc"}, BOTH | {"metrics": f"grpc {URL}"}),
        ({"otlp_endpoint": "127.0.0.1:4317"}, {}, dict.fromkeys(BOTH, "grpc 127.0.0.1:4317")),
    ],
)
def test_targets(keys, environ, expected):
    targets = targets_of(ServerObservabilitySpec(**keys), environ)
    assert {name: "grpc " * t.is_grpc + t.endpoint for name, t in targets.items()} == expected


@pytest.mark.parametrize(
    ("environ", "problem"),
    [
        (BASE | {f"{OTLP}_PROTOCOL": "http/json"}, "Use grpc or http/protobuf"),
        ({f"{OTLP}_ENDPOINT": "127.0.0.1:9"}, f"{OTLP}_ENDPOINT is no URL"),
        ({"LOOM_OTLP_ENDPOINT": "http://127.0.0.1:port"}, "LOOM_OTLP_ENDPOINT is no URL"),
    ],
)
def test_a_bad_setting_is_named(environ, problem):
    with pytest.raises(StartupError, match=problem):
        targets_of(ServerObservabilitySpec(), environ)


def test_the_key_outranks_the_variable_on_content():
    environ = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"}
    assert captures_content(ServerObservabilitySpec(), environ)
    assert not captures_content(ServerObservabilitySpec(capture_content=False), environ)
