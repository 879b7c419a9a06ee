CREATE TABLE migrations (
    version INTEGER PRIMARY KEY, name TEXT NOT NULL, applied_at REAL NOT NULL
);

-- Revisions, their files, and what models were sent: each once, under its SHA-256.
CREATE TABLE blobs (digest TEXT PRIMARY KEY, content BLOB NOT NULL);

CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    stopped INTEGER NOT NULL,
    retired INTEGER NOT NULL,
    revision TEXT NOT NULL REFERENCES blobs,
    source TEXT NOT NULL,
    disk_revision TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL
);

CREATE TABLE deployments (
    number INTEGER PRIMARY KEY,
    agent_id TEXT NOT NULL REFERENCES agents,
    revision TEXT NOT NULL REFERENCES blobs,
    at REAL NOT NULL
);
CREATE INDEX deployments_by_agent ON deployments (agent_id);

CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    name TEXT NOT NULL,
    backend TEXT NOT NULL,
    metadata TEXT NOT NULL,
    last_seq INTEGER NOT NULL,
    epoch INTEGER NOT NULL,
    restore_from INTEGER NOT NULL,
    messages INTEGER NOT NULL,
    cost REAL NOT NULL,
    UNIQUE (owner, id)
);
CREATE INDEX sessions_by_owner ON sessions (owner);

-- In the next two tables, id is (sessions.number << 32) + seq, which keeps a session's
-- rows together and in order with no second index to write.
CREATE TABLE entries (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    turn INTEGER NOT NULL,
    at REAL NOT NULL,
    is_message INTEGER NOT NULL,
    body BLOB NOT NULL
);

CREATE TABLE turns (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    idempotency_key TEXT,
    parent INTEGER,
    outcome TEXT
);
CREATE INDEX open_turns ON turns (id) WHERE outcome IS NULL;

-- A session may have turns with several agents.
CREATE TABLE participation (
    session INTEGER NOT NULL,
    agent_id TEXT NOT NULL,
    owner TEXT NOT NULL,
    messages INTEGER NOT NULL,
    PRIMARY KEY (session, agent_id)
) WITHOUT ROWID;
