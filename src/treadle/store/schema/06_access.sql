ALTER TABLE sessions ADD COLUMN tool_calls INTEGER NOT NULL DEFAULT 0;

-- No row is ever deleted, as one is enough to keep authentication on. change grows with
-- each write, so that a server can ask for what is new.
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL,
    user TEXT NOT NULL,
    role TEXT NOT NULL,
    name TEXT NOT NULL,
    agents TEXT NOT NULL,
    requests_per_minute INTEGER NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL,
    revoked_at REAL,
    change INTEGER NOT NULL UNIQUE
);

CREATE TABLE audit (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    user TEXT NOT NULL,
    key_id TEXT NOT NULL,
    acting_as TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    outcome TEXT NOT NULL,
    peer TEXT NOT NULL
);
