-- A user's counters, so that no id is used twice and none tells of other users.
CREATE TABLE task_counters (
    owner TEXT PRIMARY KEY, last_task INTEGER NOT NULL, last_change INTEGER NOT NULL
);

CREATE TABLE task_boards (
    owner TEXT NOT NULL, id TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (owner, id)
);

-- status is what someone set, and waits is worked out anew in each write. session is a
-- sessions.number, which is never used again: the claim holds while that session is in sight.
-- priority, category, assignee and words repeat parts of details, for filters.
CREATE TABLE tasks (
    owner TEXT NOT NULL,
    number INTEGER NOT NULL,
    board TEXT NOT NULL,
    parent INTEGER NOT NULL DEFAULT 0,
    status TEXT NOT NULL DEFAULT 'open',
    waits INTEGER NOT NULL DEFAULT 0,
    session INTEGER NOT NULL DEFAULT 0,
    claimer TEXT NOT NULL DEFAULT '',
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    claimed_at REAL NOT NULL DEFAULT 0,
    closed_at REAL NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL,
    category TEXT NOT NULL,
    assignee TEXT NOT NULL,
    reason TEXT NOT NULL DEFAULT '',
    words TEXT NOT NULL,
    details BLOB NOT NULL,
    PRIMARY KEY (owner, number)
);
CREATE INDEX tasks_by_board ON tasks (owner, board, number);
CREATE INDEX tasks_by_parent ON tasks (owner, parent, number);

CREATE TABLE task_links (
    owner TEXT NOT NULL,
    task INTEGER NOT NULL,
    other INTEGER NOT NULL,
    board TEXT NOT NULL,
    kind TEXT NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (owner, task, other)
);
CREATE INDEX task_links_by_other ON task_links (owner, other, task);
CREATE INDEX task_links_by_board ON task_links (owner, board);

-- A user's latest changes, which streams read by cursor.
CREATE TABLE task_changes (
    owner TEXT NOT NULL,
    number INTEGER NOT NULL,
    board TEXT NOT NULL,
    task INTEGER NOT NULL,
    action TEXT NOT NULL,
    agent TEXT NOT NULL,
    at REAL NOT NULL,
    PRIMARY KEY (owner, number)
);

-- The tasks that a tool call or a skill made or changed, so that it does not do so twice.
CREATE TABLE task_receipts (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    key TEXT NOT NULL,
    owner TEXT NOT NULL,
    tasks BLOB NOT NULL,
    PRIMARY KEY (session, key)
);
