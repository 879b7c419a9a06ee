-- id is null until all the content is written. session is null for an upload.
CREATE TABLE artifacts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE,
    owner TEXT NOT NULL,
    session INTEGER REFERENCES sessions (number) ON DELETE CASCADE,
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    agent TEXT NOT NULL,
    purpose TEXT NOT NULL,
    content_type TEXT NOT NULL,
    is_text INTEGER NOT NULL,
    size INTEGER NOT NULL,
    checksum TEXT NOT NULL,
    tags TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    accessed_at REAL NOT NULL DEFAULT 0,
    access_count INTEGER NOT NULL DEFAULT 0,
    deleted_at REAL
);
CREATE INDEX artifacts_by_name ON artifacts (owner, name, size);
CREATE INDEX artifacts_by_session ON artifacts (session, owner, name);

CREATE TABLE artifact_chunks (
    artifact INTEGER NOT NULL REFERENCES artifacts ON DELETE CASCADE,
    position INTEGER NOT NULL,
    owner TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (artifact, position)
);

-- rowid is artifacts.number, and the owner is that artifact's.
CREATE VIRTUAL TABLE artifact_terms USING fts5(
    about, text, tokenize = 'porter unicode61 remove_diacritics 2'
);
INSERT INTO artifact_terms (artifact_terms, rank) VALUES ('secure-delete', 1);
CREATE TRIGGER artifact_purged AFTER DELETE ON artifacts BEGIN
    DELETE FROM artifact_terms WHERE rowid = old.number;
END;
