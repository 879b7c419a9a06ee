"""What `treadle db` says on PostgreSQL, whose own programs look after its files."""

import shlex

from treadle.cli.output import CommandError

DUMP = "PGOPTIONS='-c treadle.user=*' pg_dump --enable-row-security --format=custom --file {} URL"
RESTORE = "pg_restore --single-transaction --no-owner --no-acl --no-comments --dbname URL {}"
AFTER_DAMAGE = "Stop the replicas, and restore a backup into an empty database, with pg_restore."
AFTER_REKEY = (
    "Now give every replica the new key, in TREADLE_DB_KEY_FILE or TREADLE_DB_KEY. Those that run "
    "go on, but cannot start again without it. Earlier dumps keep the old key. The data key stays "
    "the same, so whoever has such a dump and the old key can still read new data."
)


def no_backup() -> CommandError:
    return CommandError(
        f"PostgreSQL is backed up by its own programs. Run: {DUMP.format('treadle.dump')}"
    )


def no_restore(file: str) -> CommandError:
    return CommandError(
        "PostgreSQL is restored by its own programs. A backup of a SQLite store goes into a folder "
        "of its own, and from there by `treadle db copy`. For a dump, make an empty database, and "
        f"run: {RESTORE.format(shlex.quote(file))}"
    )


def no_compacting() -> CommandError:
    return CommandError(
        "PostgreSQL reuses free space by itself. To give it back, and drop what remains of purged "
        "rows, stop the replicas and run: psql URL -c 'VACUUM FULL'"
    )
