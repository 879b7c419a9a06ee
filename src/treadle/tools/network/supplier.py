"""http_request, web_search and grpc_call."""

from collections.abc import Collection, Iterable

from treadle.core.tool import Tool, ToolSource
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.host import Host


class NetworkTools:
    builtins: Collection[str] = ("http_request", "web_search", "grpc_call")

    def __init__(self, host: Host) -> None:
        self._host = host

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        spec = definition.spec
        if not (spec.config.allowed_domains or {*spec.tools.builtin} & {*self.builtins}):
            return ()
        from treadle.tools.network.tools import network_tools  # with aiohttp, which is slow

        return network_tools(definition, self._host, report)

    async def run(self) -> None:
        pass
