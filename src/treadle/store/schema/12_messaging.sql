-- Messages between the members of a team. home is the coordinator's session, exchange its user's
-- turn, and cause the key of the message whose turn sent this one. The body is dropped once the
-- recipient's turn has ended, as that turn's journal has it; the row stays to be counted.
CREATE TABLE letters (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    key TEXT NOT NULL UNIQUE,
    home INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    exchange INTEGER NOT NULL,
    cause TEXT NOT NULL,
    body BLOB
);
CREATE INDEX letters_by_exchange ON letters (home, exchange, cause);
CREATE INDEX open_letters ON letters (number) WHERE body IS NOT NULL;

-- Shared memory. run is (session << 32) + turn, or 0 for what outlasts runs. Each write makes a
-- new row, so number says what has changed since a watcher last looked.
CREATE TABLE shared_values (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    run INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    agent TEXT NOT NULL,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    size INTEGER NOT NULL,
    key TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_by TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_by TEXT NOT NULL,
    updated_at REAL NOT NULL,
    metadata TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (owner, run, namespace, agent, key)
);
CREATE INDEX shared_changes ON shared_values (owner, run, namespace, agent, number, size);
CREATE INDEX shared_by_session ON shared_values (session) WHERE session IS NOT NULL;

-- So that a tool call that is run again after a crash writes nothing twice.
CREATE TABLE shared_receipts (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    key TEXT NOT NULL,
    owner TEXT NOT NULL,
    version INTEGER NOT NULL,
    PRIMARY KEY (session, key)
) WITHOUT ROWID;

-- What was published to a user's topics. seq has no gaps, so a reader can tell what it has missed.
-- upto is the bytes of all the user's messages so far.
CREATE TABLE topic_messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    seq INTEGER NOT NULL,
    upto INTEGER NOT NULL,
    at REAL NOT NULL,
    id TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (owner, seq),
    UNIQUE (owner, id)
);
CREATE TABLE topic_counters (owner TEXT PRIMARY KEY, seq INTEGER NOT NULL, upto INTEGER NOT NULL);
CREATE TABLE topics (
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    published INTEGER NOT NULL,
    created_at REAL NOT NULL,
    published_at REAL NOT NULL,
    PRIMARY KEY (owner, name)
);
