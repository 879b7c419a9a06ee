"""Counting sessions and messages.

SQLite keeps running counts. PostgreSQL counts rows, as all replicas would queue for such a count.
"""

from collections.abc import Mapping
from typing import NamedTuple

from treadle.store.database import Database
from treadle.store.sql import Connection

_DELETED = "SELECT number FROM sessions WHERE deleted_at IS NOT NULL"
_BY_AGENT = f"""
    SELECT agent_id, count(*), sum(messages) FROM participation
    WHERE session NOT IN ({_DELETED}) GROUP BY agent_id
"""
_KEPT_BY_AGENT = f"""
    SELECT agent_id, sum(sessions), sum(messages) FROM (
        SELECT * FROM agent_counts UNION ALL
        SELECT agent_id, -1, -messages FROM participation WHERE session IN ({_DELETED})
    ) GROUP BY agent_id HAVING sum(sessions) > 0
"""


class AgentCounts(NamedTuple):
    sessions: int = 0
    messages: int = 0


def count_by_agent(database: Database, db: Connection) -> dict[str, AgentCounts]:
    rows = db.execute(_BY_AGENT if database.fleet.is_shared else _KEPT_BY_AGENT).fetchall()
    return {agent_id: AgentCounts(*counts) for agent_id, *counts in rows}


def count_sessions(database: Database, terms: Mapping[str, str], db: Connection) -> int:
    """Those that callers began, and whose columns have these values."""
    where, values = "".join(f" AND {term} = ?" for term in terms), list(terms.values())
    if database.fleet.is_shared or terms.keys() - {"owner", "agent_id"}:
        query = f"SELECT count(*) FROM sessions WHERE deleted_at IS NULL AND root = 0{where}"
    else:
        kept = f"SELECT total(sessions) FROM session_counts WHERE true{where}"
        deleted = f"INDEXED BY deleted_sessions WHERE deleted_at IS NOT NULL AND root = 0{where}"
        query, values = f"SELECT ({kept}) - count(*) FROM sessions {deleted}", values * 2
    return int(db.execute(query, values).fetchone()[0])
