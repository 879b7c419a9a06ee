"""Erasing rows that may be large, a bounded number at a time."""

from treadle.store.database import Database


async def delete_all(database: Database, table: str, where: str, *values: object) -> None:
    """In short commits."""
    query = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} LIMIT 64)"
    while await database.write(lambda db: db.execute(query, values).rowcount):
        pass
