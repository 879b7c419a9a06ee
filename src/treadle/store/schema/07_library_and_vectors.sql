-- What each skill or pattern file held when it last had no error.
CREATE TABLE good_files (path TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE pattern_uses (
    agent_id TEXT NOT NULL,
    pattern TEXT NOT NULL,
    uses INTEGER NOT NULL,
    successes INTEGER NOT NULL,
    PRIMARY KEY (pattern, agent_id)
) WITHOUT ROWID;
-- Which embedding model made the vectors of each full-text table.
CREATE TABLE vector_spaces (corpus TEXT PRIMARY KEY, model TEXT NOT NULL);
-- id is a rowid of passages. A search scans the signs, a bit for each dimension, and then reads
-- the vectors of the nearest few.
CREATE TABLE passages_signs (id INTEGER PRIMARY KEY, signs BLOB NOT NULL);
CREATE TABLE passages_vectors (
    id INTEGER PRIMARY KEY REFERENCES passages_signs ON DELETE CASCADE,
    vector BLOB NOT NULL
);
