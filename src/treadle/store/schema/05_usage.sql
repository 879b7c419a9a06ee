ALTER TABLE sessions ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN models TEXT NOT NULL DEFAULT '{}';

-- Usage outlives its session, or deleting one would refill a budget. An erased user's
-- rows have the owner ''. cost is null where the price is unknown.
CREATE TABLE usage_calls (
    number INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    purpose TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    failed INTEGER NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    cost REAL
);

-- The sums of those rows. day counts UTC days from 1970.
CREATE TABLE usage_days (
    day INTEGER NOT NULL,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    purpose TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    calls INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    unpriced INTEGER NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    cost REAL NOT NULL,
    PRIMARY KEY (day, owner, agent_id, purpose, provider, model)
) WITHOUT ROWID;
