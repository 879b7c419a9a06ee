-- An agent has no live revision until one has passed its checks, so both tables are made anew.
CREATE TABLE agents_with_candidates (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    stopped INTEGER NOT NULL,
    retired INTEGER NOT NULL,
    revision TEXT NOT NULL,
    source TEXT NOT NULL,
    disk_revision TEXT NOT NULL,
    candidate TEXT NOT NULL DEFAULT '',
    stage TEXT NOT NULL DEFAULT '',
    staged_at REAL NOT NULL DEFAULT 0,
    note TEXT NOT NULL DEFAULT ''
);
INSERT INTO agents_with_candidates
    (id, name, created_at, updated_at, stopped, retired, revision, source, disk_revision)
    SELECT id, name, created_at, updated_at, stopped, retired, revision, source, disk_revision
    FROM agents;

CREATE TABLE revision_events (
    number INTEGER PRIMARY KEY,
    agent_id TEXT NOT NULL,
    revision TEXT NOT NULL REFERENCES blobs,
    kind TEXT NOT NULL,
    at REAL NOT NULL,
    author TEXT NOT NULL,
    note TEXT NOT NULL
);
INSERT INTO revision_events SELECT number, agent_id, revision, 'live', at, '', '' FROM deployments;

DROP TABLE deployments;
DROP TABLE agents;
ALTER TABLE agents_with_candidates RENAME TO agents;
ALTER TABLE revision_events RENAME TO deployments;
CREATE INDEX deployments_by_agent ON deployments (agent_id);

-- position is that of the case in the revision's checks.
CREATE TABLE verdicts (
    revision TEXT NOT NULL,
    grounds TEXT NOT NULL,
    position INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (revision, grounds, position)
);

-- The latest turns of the agents that have a canary.
CREATE TABLE turn_samples (
    number INTEGER PRIMARY KEY,
    agent_id TEXT NOT NULL,
    revision TEXT NOT NULL,
    outcome TEXT NOT NULL,
    cost REAL,
    seconds REAL
);
CREATE INDEX turn_samples_by_revision ON turn_samples (agent_id, revision, number);
