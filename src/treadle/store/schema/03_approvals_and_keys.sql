-- An index of the journal's questions to people. id is that of the entry that asked.
CREATE TABLE approvals (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    at REAL NOT NULL,
    decision INTEGER
);
CREATE INDEX approvals_by_name ON approvals (name);
CREATE INDEX open_approvals ON approvals (owner) WHERE decision IS NULL;

CREATE UNIQUE INDEX turns_by_key ON turns (owner, idempotency_key)
    WHERE idempotency_key IS NOT NULL;
ALTER TABLE sessions ADD COLUMN deleted_at REAL;
CREATE INDEX deleted_sessions ON sessions (deleted_at) WHERE deleted_at IS NOT NULL;
