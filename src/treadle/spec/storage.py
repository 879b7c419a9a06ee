"""The server's keys for its store."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, FreeForm, NoEffect, Spec, not_yet

MAX_DAYS = 36_500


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
    check_seconds: float = Field(300, ge=0.05, le=86400, description="How often these are applied.")


class StorageSpec(Spec):
    backend: Annotated[Literal["sqlite", "postgres"], ANY_CASE] = Field(
        "sqlite", description="Only `sqlite` in this version."
    )
    sqlite: SqliteSpec = SqliteSpec()
    retention: RetentionSpec = RetentionSpec()
    postgres: Annotated[FreeForm | None, not_yet("PostgreSQL store")] = Field(None, repr=False)
    migration: Annotated[FreeForm | None, NoEffect("migrations always run at start-up")] = None
