"""Looking into a server's store, on either database."""

from support import open_store

from treadle.spec.settings import load_settings
from treadle.store import verifying
from treadle.store.keys import DatabaseKey


def on_postgres(server):
    return "TREADLE_DATABASE" in server.env


def _settings(server):
    return load_settings(server.root, server.data, environ=server.env)


def sql(server, statement, *values):
    """In the store's own dialect. What is encrypted comes back decrypted."""
    if not on_postgres(server):
        with open_store(server) as database:
            return database.execute(statement, values).fetchall()
    from treadle.store.postgres import address, migrating, visiting

    settings = _settings(server)
    with visiting.transaction(where := address.address_of(settings.spec.storage.postgres)) as db:
        db.sealer = migrating.unlocked(db.raw, where, visiting.key_of(settings))
        return db.execute(statement, values).fetchall()


def every_row(server):
    """Of a store in PostgreSQL, decrypted."""
    from treadle.store.postgres.catalogue import tables_in
    from treadle.store.postgres.visiting import snapshot

    with snapshot(_settings(server)) as db:
        rows = []
        for table, columns in tables_in(db).items():
            shown = (name + "::text" * (each.type != "bytea") for name, each in columns.items())
            rows += db.execute(f"SELECT {', '.join(shown)} FROM {table}")
    return repr(rows).encode()


def is_sound(server):
    if on_postgres(server):
        from treadle.store.postgres import checking

        findings = checking.verify(_settings(server))
    else:
        key = DatabaseKey(server.env["TREADLE_DB_KEY"], "")
        findings = verifying.verify(server.data / "treadle.db", key)
    assert findings.damage + findings.flaws == []
    return True
