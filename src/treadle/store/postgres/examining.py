"""What `treadle doctor` asks PostgreSQL. It blocks, and changes nothing."""

import time
from typing import NamedTuple

from treadle.core.hosts import is_loopback
from treadle.store.postgres.address import Address
from treadle.store.postgres.census import live_replicas
from treadle.store.postgres.migrating import check_server, format_of, is_unbound
from treadle.store.postgres.visiting import transaction

_MAY_CREATE = """
    SELECT coalesce(
        (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = $1),
        has_database_privilege(current_database(), 'CREATE')
    )
"""
_VECTOR = """
    SELECT installed_version IS NOT NULL FROM pg_available_extensions WHERE name = 'vector'
"""
# Under each of the three limits that is set. The connection that asks is about to end.
_FREE_CONNECTIONS = """
    WITH others AS (
        SELECT usename, datname FROM pg_stat_activity WHERE pid <> pg_backend_pid()
            AND datname IS NOT NULL AND coalesce(backend_type, 'client backend') = 'client backend'
    ) SELECT least(
        current_setting('max_connections')::integer - (SELECT count(*) FROM others)
            - current_setting('superuser_reserved_connections')::integer
            - coalesce(current_setting('reserved_connections', true)::integer, 0),
        (SELECT nullif(rolconnlimit, -1) - (SELECT count(*) FROM others WHERE usename = rolname)
            FROM pg_roles WHERE rolname = session_user),
        (SELECT nullif(datconnlimit, -1) - (SELECT count(*) FROM others WHERE datname = d.datname)
            FROM pg_database d WHERE datname = current_database())
    )
"""


class Facts(NamedTuple):
    version: str
    format: int  # 0 if there is no store yet
    replicas: int
    may_create: bool
    is_unbound: bool  # by row-level security
    is_standby: bool
    syncs: bool
    has_vector: bool | None  # None if it cannot be had either
    is_remote: bool
    has_tls: bool
    checks_certificate: bool
    clock_lead: float  # over ours, in seconds, less what the round trip may explain
    free_connections: int


def examine(address: Address) -> Facts:
    """Raises the StartupError that a server would."""
    with transaction(address) as db:
        raw, info = db.raw, db.raw.info

        def value(query: str, *values: object) -> object:
            return (raw.execute(query, values).fetchone() or [None])[0]

        check_server(raw)
        version, before = format_of(raw, address), time.time()
        (theirs,) = db.execute("SELECT date_part('epoch', clock_timestamp())").fetchone()
        lead = theirs - min(max(theirs, before), time.time())
        has_vector = value(_VECTOR)
        return Facts(
            version=f"{info.server_version // 10_000}.{info.server_version % 10_000}",
            format=version,
            replicas=version and live_replicas(db),
            may_create=bool(value(_MAY_CREATE, address.schema)),
            is_unbound=is_unbound(raw),
            is_standby=value("SHOW transaction_read_only") == "on",
            syncs=value("SHOW fsync") == "on",
            has_vector=None if has_vector is None else bool(has_vector),
            is_remote=bool(info.hostaddr) and not is_loopback(info.hostaddr),
            has_tls=raw.pgconn.ssl_in_use,
            checks_certificate=info.get_parameters().get("sslmode", "").startswith("verify"),
            clock_lead=lead,
            free_connections=int(str(value(_FREE_CONNECTIONS))),
        )
