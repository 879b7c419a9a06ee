-- Of a session that another began, the number of the outermost one, with which it is deleted.
ALTER TABLE sessions ADD COLUMN root INTEGER NOT NULL DEFAULT 0;
CREATE INDEX sessions_by_root ON sessions (root) WHERE root > 0;
-- An index of the turns that are runs of workflows.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY REFERENCES turns ON DELETE CASCADE,
    owner TEXT NOT NULL,
    workflow TEXT NOT NULL,
    type TEXT NOT NULL,
    at REAL NOT NULL
);
CREATE INDEX runs_by_owner ON runs (owner, at);
