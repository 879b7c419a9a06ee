"""The server's keys for its store."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treadle.spec.fields import ANY_CASE, Count, FreeForm, NoEffect, Spec

MAX_DAYS = 36_500
_ON_DEMAND = NoEffect("connections are opened when they are needed, and kept")


class SqliteSpec(Spec):
    encrypt: bool = Field(True, description="`false` stores conversations in plain text.")
    encryption_key: str = Field("", repr=False, description="Better: `TREADLE_DB_KEY`.")
    path: Annotated[str, NoEffect("the database is treadle.db in the --data folder")] = ""
    wal_mode: Annotated[bool, NoEffect("the store always uses WAL")] = True


class RetentionSpec(Spec):
    idle_days: float = Field(
        0, ge=0, le=MAX_DAYS, description="Delete a session unchanged for so long. 0 keeps all."
    )
    keep_deleted_days: float = Field(
        0, ge=0, le=MAX_DAYS, description="How long a deleted session can be restored."
    )
    usage_days: float = Field(
        90, ge=0, le=MAX_DAYS, description="How long each call's usage is kept. Daily sums stay."
    )
    audit_days: float = Field(365, ge=1, le=MAX_DAYS, description="How long the audit log is kept.")
    check_seconds: float = Field(300, ge=0.05, le=86400, description="How often these are applied.")


class PoolSpec(Spec):
    max_connections: Count = Field(8, description="For each replica, which has two more.")
    min_connections: Annotated[int, _ON_DEMAND] = 0
    max_idle_time_seconds: Annotated[int, _ON_DEMAND] = 0
    max_lifetime_seconds: Annotated[int, _ON_DEMAND] = 0
    health_check_interval_seconds: Annotated[int, _ON_DEMAND] = 0


class PostgresSpec(Spec):
    dsn: str = Field("", repr=False, description="A `postgresql://` URL. `--database` sets it.")
    host: str = Field("", description="With the next five, in place of `dsn`.")
    port: int | None = Field(None, ge=1, le=65535, description="Default: 5432.")
    database: str = Field("", description="Its name.")
    user: str = Field("", description="No superuser, whom row-level security would not bind.")
    password: str = Field("", repr=False, description="`PGPASSWORD` and `~/.pgpass` serve too.")
    ssl_mode: str = Field(
        "", description="libpq's `sslmode`. With `host`, the default is `require`."
    )
    schema_: str = Field(
        "public", alias="schema", pattern=r"^[a-z_][a-z0-9_]{0,49}$", description="Made if missing."
    )
    search_indexes: bool = Field(
        False, description="Keep indexes of words and vectors, which the database can read."
    )
    lease_seconds: float = Field(
        5, ge=2, le=600, description="A replica that is silent for so long loses its turns."
    )
    pool: PoolSpec = PoolSpec()
    require_user_id: Annotated[bool, NoEffect("server.auth says who may call")] = False
    default_user_id: Annotated[str, NoEffect("a call with no user is default-user's")] = ""
    soft_delete: Annotated[FreeForm | None, NoEffect("use storage.retention")] = None
    supabase: Annotated[FreeForm | None, NoEffect("give its connection string as dsn")] = Field(
        None, repr=False
    )


class ValkeySpec(Spec):
    url: str = Field(
        "", repr=False, description="A `valkey://` or `redis://` URL; with TLS, `valkeys://`."
    )
    prefix: str = Field(
        "treadle",
        pattern=r"^[A-Za-z0-9_.:-]{1,64}$",
        description="Of its keys. One for each store.",
    )
    shared_memory_seconds: float = Field(
        86_400,
        ge=0,
        le=MAX_DAYS * 86_400,
        description="A value lasts so long after its last write. 0 keeps values in the database.",
    )
    checkpoint_seconds: float = Field(
        3_600, ge=0, le=MAX_DAYS * 86_400, description="How long a checkpoint lasts. 0 writes none."
    )
    checkpoint_bytes: int = Field(
        4 * 1024 * 1024, ge=1024, le=32 * 1024 * 1024, description="The most that one holds."
    )

    @model_validator(mode="after")
    def _names_its_server(self) -> Self:
        if not self.url and self.model_fields_set - {"url"}:
            raise ValueError('has no effect without "url"')
        return self


class StorageSpec(Spec):
    backend: Annotated[Literal["sqlite", "postgres"] | None, ANY_CASE] = Field(
        None, description="Default: `postgres` if that has a `dsn` or a `host`, else `sqlite`."
    )
    sqlite: SqliteSpec = SqliteSpec()
    postgres: PostgresSpec = PostgresSpec()
    valkey: ValkeySpec = ValkeySpec()
    retention: RetentionSpec = RetentionSpec()
    migration: Annotated[FreeForm | None, NoEffect("migrations always run at start-up")] = None

    @property
    def is_postgres(self) -> bool:
        is_named = bool(self.postgres.dsn or self.postgres.host)
        return self.backend == "postgres" or (is_named and self.backend is None)

    @model_validator(mode="after")
    def _names_its_database(self) -> Self:
        if self.is_postgres and not (self.postgres.dsn or self.postgres.host):
            raise ValueError(
                'has "backend: postgres", which needs "postgres.dsn" or "postgres.host"'
            )
        if self.is_postgres and not self.sqlite.encrypt:
            raise ValueError('has "sqlite.encrypt: false", but PostgreSQL is always encrypted')
        if self.valkey.url and not self.sqlite.encrypt:
            raise ValueError('has "sqlite.encrypt: false", but Valkey needs the database key')
        return self
