ALTER TABLE sessions ADD COLUMN indexed_seq INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN passage_count INTEGER NOT NULL DEFAULT 0;

-- rowid is (sessions.number << 32) + a count, and the owner is that session's.
CREATE VIRTUAL TABLE passages USING fts5(
    text, seq UNINDEXED, speaker UNINDEXED, at UNINDEXED,
    tokenize = 'porter unicode61 remove_diacritics 2'
);
-- Otherwise a purged session's words would linger in the index until a merge.
INSERT INTO passages (passages, rank) VALUES ('secure-delete', 1);
