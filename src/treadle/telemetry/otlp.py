"""OpenTelemetry's SDK, with providers of our own: a program that embeds us keeps the global ones.

Imported only when something is exported.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import (
    SERVICE_NAME,
    SERVICE_VERSION,
    OTELResourceDetector,
    Resource,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from treadle import __version__
from treadle.core.tally import Instrument, Labels
from treadle.core.trace_ids import parent_in
from treadle.telemetry import names
from treadle.telemetry.metrics import INSTRUMENTS, Meter
from treadle.telemetry.spans import Span
from treadle.telemetry.targets import Signal, Target

_BATCH_WITH_CONTENT = 32  # spans; a collector takes 4 MiB a request
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


class Otlp:
    """Only queues and counts. The SDK's own threads do the sending."""

    def __init__(self, targets: Mapping[Signal, Target], *, with_content: bool) -> None:
        ours = {SERVICE_NAME: "treadle", SERVICE_VERSION: __version__}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self.traces: _Traces | None = None
        self.meters: list[Meter] = []
        self.closers: list[Callable[[], object]] = []  # each sends what is left, and may block
        if target := targets.get("traces"):
            self.traces = _Traces(resource, _exporter("traces", target), with_content)
            self.closers.append(self.traces.provider.shutdown)
        if target := targets.get("metrics"):
            provider = MeterProvider(
                [PeriodicExportingMetricReader(_exporter("metrics", target))],
                resource,
                exemplar_filter=AlwaysOffExemplarFilter(),
                shutdown_on_exit=False,
            )
            self.meters.append(_meter(provider))
            self.closers.append(provider.shutdown)


def _meter(provider: MeterProvider) -> Meter:
    meter = provider.get_meter("treadle", __version__)
    takers: dict[Instrument, Callable[[float, Labels], None]] = {}
    for each in INSTRUMENTS:
        if each.bounds:
            takers[each] = meter.create_histogram(
                each.name, each.unit, each.about, explicit_bucket_boundaries_advisory=each.bounds
            ).record
        else:
            takers[each] = meter.create_counter(each.name, each.unit, each.about).add
    return lambda instrument, value, labels: takers[instrument](value, labels)


class _GivenIds(IdGenerator):
    trace_id = span_id = ""

    def generate_trace_id(self) -> int:
        return int(self.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.span_id, 16)


class _Traces:
    def __init__(self, resource: Resource, exporter: Any, with_content: bool) -> None:
        self._ids = _GivenIds()
        self.provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        is_small = with_content and not os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
        batch = _BATCH_WITH_CONTENT if is_small else None
        self.provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=batch))
        self._tracer = self.provider.get_tracer("treadle", __version__)

    def as_sampled(self, traceparent: str) -> str:
        """With what the sampler decides for the turn that began the trace, which ends last."""
        parent = parent_in(traceparent)
        assert parent is not None
        trace_id, sampler = int(parent.trace_id, 16), self.provider.sampler
        decision = sampler.should_sample(Context(), trace_id, names.INVOKE_AGENT).decision
        return parent._replace(
            flags="01" if decision is Decision.RECORD_AND_SAMPLE else "00"
        ).header

    def send(
        self, spans: Sequence[Span], trace_id: str, traceparent: str, tags: Mapping[str, str]
    ) -> None:
        self._ids.trace_id = trace_id
        sent = {spans[0].parent_id: _callers_span(traceparent)}
        for span in spans:
            self._ids.span_id = span.id
            made = sent[span.id] = self._tracer.start_span(
                span.name,
                trace.set_span_in_context(sent[span.parent_id], Context()),
                trace.SpanKind.CLIENT if span.kind == "model" else trace.SpanKind.INTERNAL,
                {**tags, **span.attributes, **span.content_attributes()},
                start_time=_nanoseconds(span.start),
            )
            if not made.is_recording():  # the sampler decides for the whole trace
                return
            for event in span.events:
                made.add_event(event.name, event.attributes, _nanoseconds(event.at))
            if span.status == "error":
                why = span.attributes.get(names.FAILURE) or span.attributes[names.ERROR_TYPE]
                made.set_status(trace.StatusCode.ERROR, str(why))
            made.end(_nanoseconds(span.end))


def _exporter(signal: Signal, target: Target) -> Any:
    """It reads the other OTEL_EXPORTER_OTLP_* variables itself: headers, TLS, time-outs."""
    module, name = _EXPORTERS[signal]
    package = f"opentelemetry.exporter.otlp.proto.{'grpc' if target.is_grpc else 'http'}"
    make = getattr(import_module(f"{package}.{module}"), name)
    return make(endpoint=target.endpoint, headers=dict(target.headers) or None)


def _callers_span(traceparent: str) -> trace.Span:
    if (parent := parent_in(traceparent)) is None:
        return trace.INVALID_SPAN
    trace_id, span_id, flags = (int(digits, 16) for digits in parent)
    context = trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags))
    return trace.NonRecordingSpan(context)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
