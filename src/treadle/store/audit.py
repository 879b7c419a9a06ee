"""The audit log."""

from msgspec.structs import astuple

from treadle.core.identity import AuditEvent, alias_of
from treadle.store.database import Database

_REFUSED = "outcome IN ('unauthenticated', 'permission_denied', 'rate_limited')"


class AuditStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, event: AuditEvent) -> int:
        query = f"INSERT INTO audit VALUES (NULL{', ?' * 8}) RETURNING number"
        values = astuple(event)[1:]
        return await self._database.write(
            lambda db: int(db.execute(query, values).fetchall()[0][0])
        )

    async def settle(self, event: AuditEvent) -> None:
        query = "UPDATE audit SET outcome = ?, target = ? WHERE number = ?"
        values = event.outcome, event.target, event.number
        await self._database.write(lambda db: db.execute(query, values).rowcount)

    async def page(
        self, user: str, before: int, limit: int, *, only_refused: bool
    ) -> list[AuditEvent]:
        """The newest first. With no user, everyone's."""
        query = (
            "SELECT * FROM audit WHERE number < ? AND ? IN ('', user) "
            f"AND {_REFUSED if only_refused else 'TRUE'} ORDER BY number DESC LIMIT ?"
        )
        values = before or 2**63 - 1, user, limit
        rows = await self._database.read(lambda db: db.execute(query, values).fetchall())
        return [AuditEvent(*row) for row in rows]

    async def disown(self, user: str) -> None:
        """The events stay, under an alias."""
        query = """
            UPDATE audit SET
                user = CASE user WHEN ?1 THEN ?2 ELSE user END,
                acting_as = CASE acting_as WHEN ?1 THEN ?2 ELSE acting_as END,
                target = trim(replace(target || ' ', 'user=' || ?1 || ' ', 'user=' || ?2 || ' '))
            WHERE ?1 IN (user, acting_as) OR instr(target || ' ', 'user=' || ?1 || ' ') > 0
        """
        await self._database.write(lambda db: db.execute(query, (user, alias_of(user))).rowcount)

    async def drop_events(self, before: float) -> None:
        await self._database.drop_older("audit", before)
