"""The PostgreSQL server, and the store in it. It blocks."""

from collections.abc import Iterator

from treadle.core.errors import StartupError
from treadle.doctor.findings import Finding, from_message
from treadle.spec.server import ServerSpec
from treadle.spec.settings import Settings
from treadle.store.postgres.address import address_of
from treadle.store.postgres.examining import Facts, examine
from treadle.store.postgres.migrating import MIGRATIONS
from treadle.store.postgres.visiting import try_key

_MOST_SKEW_SECONDS = 1
_BESIDE_POOL = 2  # connections of a replica


def check_postgres(settings: Settings) -> Iterator[Finding]:
    try:
        address = address_of(settings.spec.storage.postgres)
        facts = examine(address)
    except StartupError as error:
        yield from_message("database", "error", str(error), "Check its address.")
        return
    yield Finding("database", "ok", f"PostgreSQL {facts.version} answers at {address}.")
    yield from judge(facts, settings.spec)
    if facts.format:
        yield _check_store(settings, facts)
    elif facts.may_create:
        yield Finding("store", "ok", f"There is none yet. The first start makes it in {address}.")
    else:
        fix = f"Give the user CREATE on the schema {address.schema}, or make it the owner."
        yield Finding("store", "error", "There is none yet, and the user may not make it.", fix)


def judge(facts: Facts, spec: ServerSpec) -> Iterator[Finding]:
    if facts.is_standby:
        yield Finding("database", "error", "It is read-only.", "Name the primary, not a standby.")
    if facts.is_unbound:
        message = "Row-level security does not bind this user, who is a superuser or has BYPASSRLS."
        yield Finding("database", "warning", message, "Use an ordinary one, who owns the database.")
    if not facts.syncs:
        message = "Its fsync is off, so a power cut can lose what was acknowledged."
        yield Finding("database", "warning", message, "Set fsync = on in postgresql.conf.")
    if facts.is_remote and not (facts.has_tls and facts.checks_certificate):
        message = "Metadata crosses the network in the clear."
        if facts.has_tls:
            message = "The connection has TLS, but the database's certificate is not checked."
        yield Finding("database", "warning", message, "Add sslmode=verify-full to its URL.")
    if abs(facts.clock_lead) > _MOST_SKEW_SECONDS:
        way = "ahead of" if facts.clock_lead > 0 else "behind"
        message = f"Its clock is {abs(facts.clock_lead):,.0f} s {way} this machine's."
        fix = "Run NTP on both, as schedules and expiry go by each one's own."
        yield Finding("database", "warning", message, fix)
    yield _check_connections(facts, spec.storage.postgres.pool.max_connections + _BESIDE_POOL)
    yield _check_vector(facts, spec)


def _check_connections(facts: Facts, each: int) -> Finding:
    message = f"It has room for {facts.free_connections} more connections; a replica takes {each}."
    if facts.free_connections >= each:
        return Finding("database", "ok", message)
    fix = (
        "Raise max_connections, or the CONNECTION LIMIT of the user or the database, or lower "
        "storage.postgres.pool.max_connections."
    )
    return Finding("database", "warning", message, fix)


def _check_vector(facts: Facts, spec: ServerSpec) -> Finding:
    if facts.has_vector:
        return Finding("database", "ok", "pgvector is installed.")
    if not (spec.embedding.is_on and spec.storage.postgres.search_indexes):
        return Finding("database", "ok", "pgvector is not installed, and not needed.")
    if facts.has_vector is False and facts.is_unbound:
        return Finding("database", "ok", "The first start installs pgvector.")
    first = "Install it on the database's host. " * (facts.has_vector is None)
    fix = f"{first}Have a superuser run CREATE EXTENSION vector in this database."
    return Finding("database", "error", "embedding needs pgvector, which is not installed.", fix)


def _check_store(settings: Settings, facts: Facts) -> Finding:
    try:
        try_key(settings)
    except StartupError as error:
        return from_message("store", "error", str(error), "Set TREADLE_DB_KEY.")
    upgrade = f", which the next start makes {len(MIGRATIONS)}" * (facts.format < len(MIGRATIONS))
    state = f"Its format is {facts.format}{upgrade}. Live replicas: {facts.replicas}."
    return Finding("store", "ok", f"The key opens it. {state}")
