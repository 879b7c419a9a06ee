"""GetTrace."""

from treadle._proto.loom.v1 import trace_pb2 as pb
from treadle.api.grpc.calls import Call
from treadle.runtime.engine import Engine


class TraceRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetTrace(self, request: pb.GetTraceRequest, call: Call) -> pb.Trace:
        raise NotImplementedError
