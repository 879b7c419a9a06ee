"""A collector on loopback that receives real OTLP, and a project whose turns are worth tracing."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as trace_grpc
from support import agent_file

from treadle._proto.loom.v1 import trace_pb2
from treadle.testing import ScriptedModel, Server, eventually

SHOP = '''
import sys
import treadle

@treadle.tool
def lookup(item: str) -> str:
    """Find an item."""
    if item == "private-ghost":
        raise treadle.ToolError("private-error")
    return f"private-result {item}"

@treadle.tool(requires_approval=True)
def pay() -> str:
    return "Paid."

@treadle.tool
def dump(size: int) -> str:
    return "é " * size

@treadle.tool
def modules() -> str:
    return str([name for name in sys.modules if name.startswith("opentelemetry")])
'''
CALLER_TRACE, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_METRIC_EXPORT_INTERVAL": "200"}


def shop_agent(name, **spec):
    names = ("lookup", "pay", "dump", "modules")
    tools = {"custom": [{"implementation": f"tools/shop.py:{each}"} for each in names]}
    return {f"agents/{name}.yaml": agent_file(name, tools=tools, **spec)}


@asynccontextmanager
async def traced_server(folder, files=None, env=None):
    """It exports only where `files` and `env` say, whatever this machine's variables do."""
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder)
        server.env = {k: v for k, v in server.env.items() if not k.startswith("OTEL_")}
        server.env |= {"no_proxy": "127.0.0.1", **(env or {})}
        server.model = model
        for path, text in {"tools/shop.py": SHOP, **shop_agent("default"), **(files or {})}.items():
            server.write(path, text)
        async with server:
            yield server


def get_trace(server, name, user=""):
    request = trace_pb2.GetTraceRequest(trace_id=name)
    return server.client.loom.GetTrace(request, metadata=[("x-user-id", user)] if user else None)


def plain(pairs):
    def value(held):
        found = getattr(held, held.WhichOneof("value"))
        return list(map(value, found.values)) if held.HasField("array_value") else found

    return {pair.key: value(pair.value) for pair in pairs}


@dataclass
class Received:
    trace_id: str
    id: str
    parent_id: str
    name: str
    attributes: dict
    raw: object


class Collector:
    def __init__(self):
        self.spans, self.metrics, self.resource, self.headers = [], {}, {}, {}
        self.everything, self.url = b"", ""

    async def trace(self, trace_id, count):
        def complete():
            found = [span for span in self.spans if span.trace_id == trace_id]
            return len(found) >= count and found

        return await eventually(complete)

    def points(self, name, labels):
        """Of the last export, which is cumulative."""
        metric = self.metrics.get(name)
        points = getattr(metric, metric.WhichOneof("data")).data_points if metric else ()
        return [each for each in points if labels.items() <= plain(each.attributes).items()]

    def take(self, request, headers):
        self.everything += request.SerializeToString()
        self.headers = {name.lower(): value for name, value in headers}
        if isinstance(request, metrics_pb.ExportMetricsServiceRequest):
            for resource in request.resource_metrics:
                self.metrics |= {m.name: m for s in resource.scope_metrics for m in s.metrics}
            return metrics_pb.ExportMetricsServiceResponse()
        for resource in request.resource_spans:
            self.resource = plain(resource.resource.attributes)
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                self.spans.append(Received(*ids, span.name, plain(span.attributes), span))
        return trace_pb.ExportTraceServiceResponse()


@asynccontextmanager
async def http_collector(before_answering=None):
    collector, app = Collector(), web.Application()

    def route(path, kind):
        async def handle(http):
            reply = collector.take(kind.FromString(await http.read()), http.headers.items())
            if before_answering:
                await before_answering()
            return web.Response(body=reply.SerializeToString())

        app.router.add_post(path, handle)

    route("/v1/traces", trace_pb.ExportTraceServiceRequest)
    route("/v1/metrics", metrics_pb.ExportMetricsServiceRequest)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    collector.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield collector
    finally:
        await runner.cleanup()


@asynccontextmanager
async def grpc_collector(before_answering=None):
    collector, server = Collector(), grpc.aio.server()

    class Service:
        async def Export(self, request, context):
            reply = collector.take(request, context.invocation_metadata())
            if before_answering:
                await before_answering()
            return reply

    trace_grpc.add_TraceServiceServicer_to_server(Service(), server)
    metrics_grpc.add_MetricsServiceServicer_to_server(Service(), server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield collector
    finally:
        await server.stop(0)


def outline(spans):
    """Each span's name under its parent's."""
    names = {span.id: span.name for span in spans}
    return [(names.get(span.parent_id), span.name) for span in spans]
