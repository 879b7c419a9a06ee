-- Documents are the operator's, and have no owner. An index is a folder with the settings that
-- decide its passages; holder says where those are: sqlite or lancedb.
CREATE TABLE document_indexes (
    key TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    used_at DOUBLE PRECISION NOT NULL
);
-- signature, problem and line are of the file as last seen, and the rest of its last good version.
CREATE TABLE documents (
    index_key TEXT NOT NULL,
    path TEXT NOT NULL,
    signature TEXT NOT NULL,
    problem TEXT NOT NULL,
    line INTEGER NOT NULL,
    digest TEXT NOT NULL,
    version BIGINT NOT NULL,
    passages INTEGER NOT NULL,
    note TEXT NOT NULL,
    metadata TEXT NOT NULL,
    PRIMARY KEY (index_key, path)
);
-- rowid is (documents.version << 20) + a count. A version that no document names is waste.
CREATE VIRTUAL TABLE chunks USING fts5(
    text, place UNINDEXED,
    tokenize = 'porter unicode61 remove_diacritics 2'
);
CREATE TABLE chunks_signs (id INTEGER PRIMARY KEY, signs BLOB NOT NULL);
CREATE TABLE chunks_vectors (
    id INTEGER PRIMARY KEY REFERENCES chunks_signs ON DELETE CASCADE,
    vector BLOB NOT NULL
);
