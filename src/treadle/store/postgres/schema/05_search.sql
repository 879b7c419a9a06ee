CREATE TABLE vector_spaces (corpus plain PRIMARY KEY, model plain NOT NULL);

-- A corpus T. Deleting a row of T deletes all that belongs to it.
-- T.words and T.size are the index of its words, and T_signs.signs and T_vectors that of its
-- meaning. They stay null or empty without search_indexes. A row that wants a vector has a row in
-- T_signs from the start. Vectors are arrays, so that the schema needs no pgvector.
-- No statistics are kept of these columns, as they would outlive the rows.
CREATE PROCEDURE make_corpus(name TEXT) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format($tables$
        CREATE TABLE %1$s (
            rowid BIGINT PRIMARY KEY,
            owner plain NOT NULL,
            size BIGINT NOT NULL,
            words TSVECTOR,
            text BYTEA NOT NULL
        );
        ALTER TABLE %1$s ALTER text SET STORAGE EXTERNAL,
            ALTER words SET STORAGE MAIN, ALTER words SET STATISTICS 0;
        CREATE INDEX %1$s_without_words ON %1$s (rowid) WHERE words IS NULL;
        CREATE INDEX %1$s_with_words ON %1$s (rowid) WHERE words IS NOT NULL;
        CREATE TABLE %1$s_signs (
            id BIGINT PRIMARY KEY REFERENCES %1$s ON DELETE CASCADE,
            owner plain NOT NULL,
            signs BIT VARYING
        );
        ALTER TABLE %1$s_signs ALTER signs SET STATISTICS 0;
        CREATE INDEX %1$s_without_vectors ON %1$s_signs (id) WHERE signs IS NULL;
        CREATE TABLE %1$s_vectors (
            id BIGINT PRIMARY KEY REFERENCES %1$s_signs ON DELETE CASCADE,
            owner plain NOT NULL,
            vector REAL[] NOT NULL
        );
        ALTER TABLE %1$s_vectors ALTER vector SET STATISTICS 0;
    $tables$, name);
END $$;

-- Under row-level security no index serves @@, so a search reads the words of one user's rows.
CALL make_corpus('passages');
ALTER TABLE passages ADD seq BIGINT NOT NULL, ADD speaker BYTEA NOT NULL,
    ADD at DOUBLE PRECISION NOT NULL;
CREATE INDEX passages_by_owner ON passages (owner, rowid);
CREATE INDEX passages_signs_by_owner ON passages_signs (owner, id);

-- Up to which entry a session is in `passages`, how many passages that makes, and how many there
-- are with those of the next entries. It is apart from `sessions`, whose rows turns must not wait for.
CREATE TABLE indexed_sessions (
    session BIGINT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    owner plain NOT NULL,
    seq BIGINT NOT NULL,
    passages BIGINT NOT NULL,
    written BIGINT NOT NULL
);

-- The replicas that have search_indexes on.
CREATE TABLE index_users (replica BIGINT PRIMARY KEY);

-- rowid is memories.number. The step that makes `memories` must add:
--   ALTER TABLE memory_texts ADD FOREIGN KEY (rowid) REFERENCES memories ON DELETE CASCADE;
CALL make_corpus('memory_texts');

CALL keep_users_apart(
    'indexed_sessions', 'passages', 'passages_signs', 'passages_vectors',
    'memory_texts', 'memory_texts_signs', 'memory_texts_vectors'
);
