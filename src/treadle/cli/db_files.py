"""The `treadle db` commands that open the store themselves."""

from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

import click

from treadle.cli import db_postgres
from treadle.cli.confirming import confirm, destructive
from treadle.cli.db_store import Store, with_store
from treadle.cli.json_output import say_json
from treadle.cli.output import CommandError, counted, local_time, note, say_fields
from treadle.store import maintenance, verifying
from treadle.store.connection import size_of, wal_of
from treadle.store.drafts import dated_name, sync
from treadle.store.finding import location_of
from treadle.store.keys import DatabaseKey, read_key_file
from treadle.store.stats import copies_beside, stats_of
from treadle.store.verifying import Findings

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_key_file_option = click.option(
    "--key-file", type=_FILE, help="Holds the backup's key.  [default: the store's key]"
)
_AFTER_DAMAGE = (
    "Stop the server, and put the newest backup that passes `treadle db verify FILE` in place "
    "with `treadle db restore FILE`. That keeps the damaged file."
)
_AFTER_FLAWS = (
    "Restore a backup. A session or an artifact can also be removed, with `treadle sessions "
    "delete --purge` or `treadle artifacts delete --purge`."
)


@click.command()
@click.argument("target", type=click.Path(readable=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace TARGET, once the new backup is whole.")
@with_store
def backup(store: Store, target: Path, force: bool) -> None:
    """Write a checked, encrypted copy of the store. The server may be running.

    If TARGET is a folder, the file in it is named by the time.
    """
    if store.is_postgres:
        raise db_postgres.no_backup()
    file = dated_name(target, "treadle") if target.is_dir() else target
    findings = maintenance.back_up(*store.existing(), file, replace=force)
    store.report(f"Wrote {file}: {_contents(findings)}.", file=str(file), **asdict(findings))
    if not store.key:
        note("Like the store, it is not encrypted.", fg="yellow")
    _warn_of_flaws(findings)


@click.command()
@click.argument("file", type=_FILE, required=False)
@_key_file_option
@with_store
def verify(store: Store, file: Path | None, key_file: Path | None) -> None:
    """Check the store, or the backup FILE, and change nothing. The server may be running."""
    path = file or store.require()
    if file or not store.is_postgres:
        findings = verifying.verify(Path(path), read_key_file(key_file) if key_file else store.key)
    elif key_file:
        raise click.UsageError("--key-file is for a FILE. Set TREADLE_DB_KEY_FILE for the store.")
    else:
        from treadle.store.postgres import checking

        findings = checking.verify(store.settings)
    problems = findings.damage or findings.flaws
    text = "\n".join(problems) or f"{path} is sound: {_contents(findings)}."
    store.report(text, file=str(path), is_sound=not problems, **asdict(findings))
    if findings.damage:
        advice = db_postgres.AFTER_DAMAGE if store.is_postgres else _AFTER_DAMAGE
        advice = "Use another backup." if file else advice
        raise CommandError(f"{path} is damaged. {advice}")
    if findings.flaws:
        raise CommandError(f"{path} has flaws. {_AFTER_FLAWS}")


@click.command()
@click.argument("file", type=_FILE)
@_key_file_option
@destructive
@with_store
def restore(store: Store, file: Path, key_file: Path | None, dry_run: bool, yes: bool) -> None:
    """Put the backup FILE in the store's place, and keep what was there. Stop the server first."""
    if store.is_postgres:
        raise db_postgres.no_restore(str(file))
    path, key = store.path, store.key
    if path.exists() and file.samefile(path):
        raise CommandError(f"{file} is the store itself. Name a backup.")
    backup_key = read_key_file(key_file) if key_file else key
    findings = verifying.verify(file, backup_key)
    if findings.damage:
        raise CommandError(f"{file} is damaged: {findings.damage[0]}. Nothing was changed.")
    _warn_of_flaws(findings)
    what, kept = f"{path} from {file} ({_contents(findings)})", None
    makes_no_folder = dry_run and not path.parent.exists()
    with nullcontext() if makes_no_folder else maintenance.without_server(path.parent):
        if not dry_run:
            confirm(f"Restore {what}?", yes)
            kept = maintenance.restore(path, key, file, backup_key)
    text = f"{'Would restore' if dry_run else 'Restored'} {what}."
    store.report(text, dry_run=dry_run, kept=kept and str(kept), **asdict(findings))
    if kept:
        note(f"The store that was there is now {kept}. Delete it when you no longer need it.")


@click.command()
@click.option(
    "--new-key-file",
    type=_FILE,
    required=True,
    help="Holds the new key. Make one with: openssl rand -hex 32",
)
@destructive
@with_store
def rekey(store: Store, new_key_file: Path, dry_run: bool, yes: bool) -> None:
    """Encrypt the store with another key. On SQLite, stop the server first."""
    if not new_key_file.resolve().is_file():  # a pipe's key would be gone, and the data with it
        raise CommandError(f"{new_key_file} is no ordinary file. Save the new key in one first.")
    (path, key), new_key = store.existing(), read_key_file(new_key_file)
    if key and new_key.value == key.value:
        raise CommandError(f"{new_key_file} holds the key that is set already. Make another.")
    if new_key_file.resolve().is_relative_to(path.parent.resolve()):
        raise CommandError(f"{new_key_file} lies beside the data. Move it out of {path.parent}.")
    location = location_of(store.settings)
    what = f"{location} with the key in {new_key_file}"

    def commit_to_it() -> None:
        confirm(f"Encrypt {what}? Without that key, the data is lost.", yes)
        _sync_key(new_key_file.resolve())

    if store.is_postgres:
        from treadle.store.postgres import visiting

        visiting.try_key(store.settings)
        if not dry_run:
            commit_to_it()
            visiting.rewrap(store.settings, new_key)
    else:
        with maintenance.without_server(path.parent):
            if not dry_run:
                commit_to_it()
                maintenance.rewrite(path, key, new_key)
            elif damage := verifying.verify(path, key).damage:
                raise CommandError(
                    f"{path} is damaged: {damage[0]}. `treadle db verify` says more."
                )
    text = f"{'Would encrypt' if dry_run else 'Encrypted'} {what}."
    store.report(text, dry_run=dry_run, file=location)
    if not dry_run:
        note(db_postgres.AFTER_REKEY if store.is_postgres else _after_rekey(path, key), fg="yellow")


@click.command()
@with_store
def compact(store: Store) -> None:
    """Rewrite the store without its free space, and any scraps in that. Stop the server first."""
    if store.is_postgres:
        raise db_postgres.no_compacting()
    path, key = store.existing()
    with maintenance.without_server(path.parent):
        before = size_of(path) + size_of(wal_of(path))
        maintenance.rewrite(path, key, key)
        after = size_of(path)
    store.report(
        f"{path} took {before:,} bytes, and now takes {after:,}.", before=before, after=after
    )


@click.command()
@with_store
def stats(store: Store) -> None:
    """Show the store's size and what it holds. The server may be running."""
    store.require()
    if store.is_postgres:
        from treadle.store.postgres import checking

        found, free = checking.stats_of(store.settings), ""
    else:
        found = stats_of(store.path, store.key)
        free = f", of which {found.free_bytes:,} are free"
    if store.as_json:
        say_json(asdict(found))
        return
    counts = {name.replace("_", " ").capitalize(): f"{n:,}" for name, n in found.counts.items()}
    say_fields(
        {
            "Store": found.path,
            "Format": found.format,
            "Key": found.key or "none: it is not encrypted",
            "Size": f"{found.file_bytes:,} bytes{free}",
            "WAL": "" if store.is_postgres else f"{found.wal_bytes:,} bytes",
            **counts,
            "Longest idle since": local_time(found.oldest_change),
            "Old copies": ", ".join(found.copies),
        }
    )


def _sync_key(file: Path) -> None:
    """Or a power cut could keep the rekeyed store, and lose a key that was just written."""
    with suppress(OSError):  # as on a read-only mount
        sync(file)
        sync(file.parent)


def _contents(findings: Findings) -> str:
    changed = f", last changed {local_time(findings.last_change)}" if findings.sessions else ""
    return counted(findings.sessions, "session") + changed


def _warn_of_flaws(findings: Findings) -> None:
    for flaw in findings.flaws:
        note(f"Warning: {flaw}", fg="yellow")


def _after_rekey(path: Path, old: DatabaseKey | None) -> str:
    copies = ", ".join(copies_beside(path))
    backups = f"Earlier backups{f', and {copies} beside the store,' if copies else ''}"
    if old is None:
        return (
            "Now remove storage.sqlite.encrypt: false, and set TREADLE_DB_KEY_FILE to the new "
            f"key's file. {backups} are still not encrypted."
        )
    return (
        "Now set TREADLE_DB_KEY_FILE to the new key's file, and unset TREADLE_DB_KEY and "
        f"LOOM_DB_KEY. {backups} keep the old key, from {old.origin}. That is left as it is: "
        "keep it for them, and for any other store that uses it."
    )
