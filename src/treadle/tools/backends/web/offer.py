"""Which tools a REST or GraphQL service gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.core.tool import ToolError
from treadle.spec.backend import HealthCheckSpec
from treadle.spec.backend_reader import Backend
from treadle.spec.problems import Report, rejected
from treadle.spec.sources import Sources
from treadle.tools.backends.offer import Offer
from treadle.tools.backends.web import graphql
from treadle.tools.backends.web.credentials import credentials_of
from treadle.tools.backends.web.rest import RestTools
from treadle.tools.backends.web.service import Service
from treadle.tools.host import Host


def service_offer(backend: Backend, host: Host, sources: Sources, report: Report) -> Offer:
    credentials = credentials_of(backend, sources.variables, report)
    service = Service(backend, credentials, host.ports)
    check = backend.config.health_check or HealthCheckSpec()
    methods: list[Callable[..., Any]]
    try:
        if backend.type == "rest":
            rest = RestTools(service)
            methods, probe = [rest.api_get, rest.api_send], partial(rest.probe, check.endpoint)
            service.url(check.endpoint)
        else:
            api = graphql.GraphqlTools(service)
            methods = [api.graphql_query, api.graphql_schema, api.graphql_mutation]
            probe = partial(api.probe, check.query)
            if check.query:
                graphql.check(check.query, "query")
    except ToolError as error:
        raise rejected(backend.place("health_check"), f"this cannot run: {error}") from None
    offered = methods if backend.config.allow_writes else methods[:-1]
    return Offer(offered, service.longest_call, probe)
