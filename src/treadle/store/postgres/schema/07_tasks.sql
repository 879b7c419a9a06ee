-- Every change of a user's tasks updates this row, so changes commit in the order of their numbers.
CREATE TABLE task_counters (
    owner plain PRIMARY KEY, last_task BIGINT NOT NULL, last_change BIGINT NOT NULL
);

CREATE TABLE task_boards (
    owner plain NOT NULL, id plain NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (owner, id)
);

CREATE TABLE tasks (
    owner plain NOT NULL,
    number BIGINT NOT NULL,
    board plain NOT NULL,
    parent BIGINT NOT NULL DEFAULT 0,
    status plain NOT NULL DEFAULT 'open',
    waits BOOLEAN NOT NULL DEFAULT false,
    session BIGINT NOT NULL DEFAULT 0,
    claimer plain NOT NULL DEFAULT '',
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    claimed_at DOUBLE PRECISION NOT NULL DEFAULT 0,
    closed_at DOUBLE PRECISION NOT NULL DEFAULT 0,
    priority BIGINT NOT NULL,
    category plain NOT NULL,
    assignee plain NOT NULL,
    reason BYTEA NOT NULL,
    words BYTEA NOT NULL,
    details BYTEA NOT NULL,
    PRIMARY KEY (owner, number)
);
CREATE INDEX tasks_by_board ON tasks (owner, board, number);
CREATE INDEX tasks_by_parent ON tasks (owner, parent, number);

CREATE TABLE task_links (
    owner plain NOT NULL,
    task BIGINT NOT NULL,
    other BIGINT NOT NULL,
    board plain NOT NULL,
    kind plain NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (owner, task, other)
);
CREATE INDEX task_links_by_other ON task_links (owner, other, task);
CREATE INDEX task_links_by_board ON task_links (owner, board);

CREATE TABLE task_changes (
    owner plain NOT NULL,
    number BIGINT NOT NULL,
    board plain NOT NULL,
    task BIGINT NOT NULL,
    action plain NOT NULL,
    agent plain NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (owner, number)
);

CREATE TABLE task_receipts (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    key plain NOT NULL,
    owner plain NOT NULL,
    tasks BYTEA NOT NULL,
    PRIMARY KEY (session, key)
);

CALL keep_users_apart(
    'task_counters', 'task_boards', 'tasks', 'task_links', 'task_changes', 'task_receipts'
);
