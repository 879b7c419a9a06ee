-- Documents are the operator's, and have no owner.
-- One replica at a time writes an index: the one that raised `term` last. It tells the others how
-- it is getting on in `report`. `asked`, `forced` and `answered` count requests to look again.
CREATE TABLE document_indexes (
    key plain PRIMARY KEY,
    holder plain NOT NULL,
    used_at DOUBLE PRECISION NOT NULL,
    term BIGINT NOT NULL DEFAULT 0,
    change BIGINT NOT NULL DEFAULT 0,
    asked BIGINT NOT NULL DEFAULT 0,
    forced BIGINT NOT NULL DEFAULT 0,
    answered BIGINT NOT NULL DEFAULT 0,
    report BYTEA
);

CREATE SEQUENCE document_numbers; -- for terms, changes and versions

-- body is all that SQLite has in columns. change is that of the index when the row was written.
CREATE TABLE documents (
    index_key plain NOT NULL REFERENCES document_indexes ON DELETE CASCADE,
    path BYTEA NOT NULL,
    version BIGINT NOT NULL,
    change BIGINT NOT NULL,
    body BYTEA NOT NULL
);
CREATE INDEX documents_by_change ON documents (index_key, change);
CREATE INDEX documents_by_path ON documents USING hash (path); -- a B-tree takes no long path

-- A version that no document names is deleted a while after dropped_at, as other replicas may still
-- be searching it. So is one whose index is gone.
CREATE TABLE document_versions (
    version BIGINT PRIMARY KEY,
    index_key plain REFERENCES document_indexes ON DELETE SET NULL,
    dropped_at TIMESTAMPTZ
);
CREATE INDEX document_versions_by_index ON document_versions (index_key, dropped_at);

CALL make_corpus('chunks');
ALTER TABLE chunks ADD place BYTEA NOT NULL;
CREATE INDEX chunks_by_word ON chunks USING gin (words);
