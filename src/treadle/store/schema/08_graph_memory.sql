-- What one agent remembers of one user. `made` counts its memories, also the erased ones.
CREATE TABLE graphs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    made INTEGER NOT NULL,
    UNIQUE (owner, agent_id)
);

-- number is (graphs.number << 32) + a count, so a search reads one range of the index.
-- session and seq are those of the message that it came from, if any did.
CREATE TABLE memories (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    session INTEGER,
    seq INTEGER NOT NULL,
    is_superseded INTEGER NOT NULL,
    successor INTEGER REFERENCES memories ON DELETE SET NULL,
    merged_into INTEGER REFERENCES memories ON DELETE SET NULL,
    expires_at BIGINT,
    salience REAL NOT NULL,
    recalls INTEGER NOT NULL,
    recalled_at REAL,
    created_at REAL NOT NULL,
    told_at REAL NOT NULL,
    event_date TEXT NOT NULL,
    kind TEXT NOT NULL,
    source TEXT NOT NULL,
    source_id TEXT NOT NULL,
    author TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    summary_tokens INTEGER NOT NULL,
    tags TEXT NOT NULL,
    summary TEXT NOT NULL,
    content TEXT NOT NULL,
    properties TEXT NOT NULL,
    UNIQUE (owner, agent_id, id)
);
CREATE INDEX memories_by_successor ON memories (successor) WHERE successor IS NOT NULL;
CREATE INDEX memories_by_merger ON memories (merged_into) WHERE merged_into IS NOT NULL;
CREATE INDEX memories_by_expiry ON memories (expires_at) WHERE expires_at IS NOT NULL;

-- A memory goes with any of these sessions: its own, and those of what it consolidates.
CREATE TABLE memory_sources (
    memory INTEGER NOT NULL REFERENCES memories ON DELETE CASCADE,
    session INTEGER NOT NULL REFERENCES sessions,
    PRIMARY KEY (memory, session)
) WITHOUT ROWID;
CREATE INDEX memory_sources_by_session ON memory_sources (session);

-- rowid is memories.number.
CREATE VIRTUAL TABLE memory_texts USING fts5(
    text, tokenize = 'porter unicode61 remove_diacritics 2'
);
INSERT INTO memory_texts (memory_texts, rank) VALUES ('secure-delete', 1);
CREATE TABLE memory_texts_signs (
    id INTEGER PRIMARY KEY REFERENCES memories ON DELETE CASCADE,
    signs BLOB NOT NULL
);
CREATE TABLE memory_texts_vectors (
    id INTEGER PRIMARY KEY REFERENCES memory_texts_signs ON DELETE CASCADE,
    vector BLOB NOT NULL
);

-- An entity or a relation is kept if a caller made it. Any other lasts as long as some memory
-- mentions or claims it. folded is the name without its case.
CREATE TABLE entities (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    folded TEXT NOT NULL,
    is_kept INTEGER NOT NULL,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    properties TEXT NOT NULL,
    UNIQUE (owner, agent_id, folded)
);
CREATE TABLE mentions (
    memory INTEGER NOT NULL REFERENCES memories ON DELETE CASCADE,
    entity INTEGER NOT NULL REFERENCES entities ON DELETE CASCADE,
    PRIMARY KEY (memory, entity)
) WITHOUT ROWID;
CREATE INDEX mentions_by_entity ON mentions (entity);

CREATE TABLE relations (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    source INTEGER NOT NULL REFERENCES entities ON DELETE CASCADE,
    target INTEGER NOT NULL REFERENCES entities ON DELETE CASCADE,
    relation TEXT NOT NULL,
    is_kept INTEGER NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    properties TEXT NOT NULL,
    UNIQUE (source, target, relation)
);
CREATE INDEX relations_by_target ON relations (target);
CREATE TABLE claims (
    memory INTEGER NOT NULL REFERENCES memories ON DELETE CASCADE,
    relation INTEGER NOT NULL REFERENCES relations ON DELETE CASCADE,
    PRIMARY KEY (memory, relation)
) WITHOUT ROWID;
CREATE INDEX claims_by_relation ON claims (relation);

-- So that deleting a memory's row is all that it takes to erase it.
CREATE TRIGGER memory_erased AFTER DELETE ON memories BEGIN
    DELETE FROM memory_texts WHERE rowid = old.number;
END;
CREATE TRIGGER mention_erased AFTER DELETE ON mentions BEGIN
    DELETE FROM entities WHERE number = old.entity AND NOT is_kept
        AND NOT EXISTS (SELECT 1 FROM mentions WHERE entity = old.entity);
END;
CREATE TRIGGER claim_erased AFTER DELETE ON claims BEGIN
    DELETE FROM relations WHERE number = old.relation AND NOT is_kept
        AND NOT EXISTS (SELECT 1 FROM claims WHERE relation = old.relation);
END;

CREATE VIEW memories_in_sight AS SELECT * FROM memories m
WHERE (m.expires_at IS NULL OR m.expires_at > CAST(strftime('%s', 'now') AS INTEGER))
AND NOT EXISTS (
    SELECT 1 FROM memory_sources o JOIN sessions s ON s.number = o.session
    WHERE o.memory = m.number AND s.deleted_at IS NOT NULL
);
-- Those that may be recalled. The parts of a consolidation are back while it is out of sight.
CREATE VIEW current_memories AS SELECT * FROM memories_in_sight m WHERE NOT m.is_superseded
AND NOT EXISTS (SELECT 1 FROM memories_in_sight whole WHERE whole.number = m.merged_into);
CREATE VIEW entities_in_sight AS SELECT * FROM entities e WHERE e.is_kept OR EXISTS (
    SELECT 1 FROM mentions n JOIN memories_in_sight m ON m.number = n.memory
    WHERE n.entity = e.number
);
CREATE VIEW current_relations AS SELECT * FROM relations r WHERE r.is_kept OR EXISTS (
    SELECT 1 FROM claims c JOIN current_memories m ON m.number = c.memory
    WHERE c.relation = r.number
);

-- The users' messages that an extractor has yet to read. id is that of the entry, and turn that
-- of its turn. A row is deleted in the commit that stores what was extracted from it.
CREATE TABLE unread_messages (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    turn INTEGER NOT NULL,
    at REAL NOT NULL,
    tool_calls INTEGER NOT NULL,
    tries INTEGER NOT NULL
);

CREATE TABLE profiles (owner TEXT PRIMARY KEY, text TEXT NOT NULL, updated_at REAL NOT NULL);
