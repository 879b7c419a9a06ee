-- source is the path of its file, or empty. next_at is null while no slot is to come.
CREATE TABLE schedules (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    source TEXT NOT NULL,
    next_at INTEGER,
    body BLOB NOT NULL
);
CREATE INDEX schedules_by_owner ON schedules (owner, id);
CREATE INDEX schedules_of_files ON schedules (id) WHERE source != '';
CREATE INDEX schedules_by_time ON schedules (next_at) WHERE next_at IS NOT NULL;

-- What became of each slot, event and trigger. The unique cause is what makes it once only.
CREATE TABLE firings (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    schedule TEXT NOT NULL REFERENCES schedules ON DELETE CASCADE,
    owner TEXT NOT NULL,
    cause TEXT NOT NULL,
    is_open INTEGER NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (schedule, cause)
);
CREATE INDEX firings_in_order ON firings (schedule, number);
CREATE INDEX open_firings ON firings (owner) WHERE is_open;
