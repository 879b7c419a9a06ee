"""Which tools a database gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.spec.backend import HealthCheckSpec
from treadle.spec.backend_reader import Backend
from treadle.spec.problems import Report
from treadle.spec.sources import Sources
from treadle.tools.backends.offer import Offer
from treadle.tools.backends.paths import LocalFiles
from treadle.tools.backends.sql.database import Database
from treadle.tools.backends.sql.opening import check_written, connector
from treadle.tools.backends.sql.pool import STOP_SECONDS, Pool
from treadle.tools.backends.sql.row_tools import RowTools
from treadle.tools.backends.sql.tools import SqlTools
from treadle.tools.backends.sql.vectors import NO_MODEL, VectorTools
from treadle.tools.host import Host


def database_offer(backend: Backend, host: Host, sources: Sources, report: Report) -> Offer:
    config, local = backend.config, LocalFiles(host.guard, backend.is_sent)
    pool = Pool(connector(backend, local, sources, report), config)
    database = Database(backend, pool)
    sql, rows = SqlTools(database), RowTools(database)
    methods: list[Callable[..., Any]] = [sql.execute_query]
    if config.schema_discovery.enabled:
        methods += [sql.list_tables, sql.describe_table]
    if backend.type == "duckdb":
        methods += [rows.filter_rows, rows.search_rows, rows.table_stats, rows.get_row]
        if config.vector_search:
            vectors = VectorTools(database, config.vector_search, host.embed_query)
            methods.append(vectors.find_similar)
            if not host.settings().spec.embedding.is_on:
                report.warn(backend.place("vector_search"), NO_MODEL)
    elif config.allow_writes:
        methods.append(sql.execute_statement)
    if query := (config.health_check or HealthCheckSpec()).query:
        check_written(query, backend.type, backend.place("health_check", "query"))
    seconds = config.connection_timeout_seconds + config.query_timeout_seconds + STOP_SECONDS
    return Offer(methods, seconds, partial(database.probe, query or "SELECT 1"), pool)
