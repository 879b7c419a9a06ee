"""The network tools of one agent, behind its `allowed_domains`."""

from collections.abc import Callable
from typing import Any

from treadle.core.text import shorten
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host
from treadle.tools.network.grpc_call import GrpcCall
from treadle.tools.network.guard import Guard
from treadle.tools.network.http_request import HttpRequest
from treadle.tools.network.rules import Rule, parse_rule
from treadle.tools.network.web_search import WebSearch


def network_tools(definition: Definition, host: Host, report: Report) -> list[FunctionTool]:
    guard, search = Guard(_rules(definition, report), host.ports), WebSearch(host)
    methods: dict[str, Callable[..., Any]] = {
        "http_request": HttpRequest(guard).http_request,
        "web_search": search.web_search,
        "grpc_call": GrpcCall(guard).grpc_call,
    }
    listed = definition.spec.tools.builtin
    if "web_search" in listed and (problem := search.problem()):
        report.warn(definition.place("tools", "builtin", listed.index("web_search")), problem)
    return [
        FunctionTool(method, host.threads) for name, method in methods.items() if name in listed
    ]


def _rules(definition: Definition, report: Report) -> list[Rule]:
    """A bad entry is an error: to skip the only one would allow every public host."""
    rules = []
    for index, entry in enumerate(definition.spec.config.allowed_domains):
        try:
            rules.append(parse_rule(entry.strip()))
        except ValueError as error:
            shown = shorten(definition.shown.config.allowed_domains[index], 80)
            report.error(
                definition.place("config", "allowed_domains", index),
                f'"{shown}" cannot be in allowed_domains: {error}. Entries look like example.com, '
                '"*.example.com", localhost:8080 or 10.1.0.0/16.',
            )
    return rules
