"""The schema, as numbered steps. A released step never changes: add another."""

HAS_DELETION, HAS_ARTIFACTS = 3, 4  # the first formats that do

MIGRATIONS: tuple[tuple[str, str], ...] = (
    (
        "journal",
        """
        CREATE TABLE migrations (
            version INTEGER PRIMARY KEY, name TEXT NOT NULL, applied_at REAL NOT NULL
        );

        -- Revisions, their files, and what models were sent: each once, under its SHA-256.
        CREATE TABLE blobs (digest TEXT PRIMARY KEY, content BLOB NOT NULL);

        CREATE TABLE agents (
            id TEXT PRIMARY KEY,
            name TEXT NOT NULL UNIQUE,
            stopped INTEGER NOT NULL,
            retired INTEGER NOT NULL,
            revision TEXT NOT NULL REFERENCES blobs,
            source TEXT NOT NULL,
            disk_revision TEXT NOT NULL,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL
        );

        CREATE TABLE deployments (
            number INTEGER PRIMARY KEY,
            agent_id TEXT NOT NULL REFERENCES agents,
            revision TEXT NOT NULL REFERENCES blobs,
            at REAL NOT NULL
        );
        CREATE INDEX deployments_by_agent ON deployments (agent_id);

        CREATE TABLE sessions (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            owner TEXT NOT NULL,
            id TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            name TEXT NOT NULL,
            backend TEXT NOT NULL,
            metadata TEXT NOT NULL,
            last_seq INTEGER NOT NULL,
            epoch INTEGER NOT NULL,
            restore_from INTEGER NOT NULL,
            messages INTEGER NOT NULL,
            cost REAL NOT NULL,
            UNIQUE (owner, id)
        );
        CREATE INDEX sessions_by_owner ON sessions (owner);

        -- In the next two tables, id is (sessions.number << 32) + seq, which keeps a session's
        -- rows together and in order with no second index to write.
        CREATE TABLE entries (
            id INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            turn INTEGER NOT NULL,
            at REAL NOT NULL,
            is_message INTEGER NOT NULL,
            body BLOB NOT NULL
        );

        CREATE TABLE turns (
            id INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            idempotency_key TEXT,
            parent INTEGER,
            outcome TEXT
        );
        CREATE INDEX open_turns ON turns (id) WHERE outcome IS NULL;

        -- A session may have turns with several agents.
        CREATE TABLE participation (
            session INTEGER NOT NULL,
            agent_id TEXT NOT NULL,
            owner TEXT NOT NULL,
            messages INTEGER NOT NULL,
            PRIMARY KEY (session, agent_id)
        ) WITHOUT ROWID;
        """,
    ),
    (
        "search",
        """
        ALTER TABLE sessions ADD COLUMN indexed_seq INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD COLUMN passage_count INTEGER NOT NULL DEFAULT 0;

        -- rowid is (sessions.number << 32) + a count, and the owner is that session's.
        CREATE VIRTUAL TABLE passages USING fts5(
            text, seq UNINDEXED, speaker UNINDEXED, at UNINDEXED,
            tokenize = 'porter unicode61 remove_diacritics 2'
        );
        -- Otherwise a purged session's words would linger in the index until a merge.
        INSERT INTO passages (passages, rank) VALUES ('secure-delete', 1);
        """,
    ),
    (
        "approvals and keys",
        """
        -- An index of the journal's questions to people. id is that of the entry that asked.
        CREATE TABLE approvals (
            id INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            name TEXT NOT NULL,
            at REAL NOT NULL,
            decision INTEGER
        );
        CREATE INDEX approvals_by_name ON approvals (name);
        CREATE INDEX open_approvals ON approvals (owner) WHERE decision IS NULL;

        CREATE UNIQUE INDEX turns_by_key ON turns (owner, idempotency_key)
            WHERE idempotency_key IS NOT NULL;
        ALTER TABLE sessions ADD COLUMN deleted_at REAL;
        CREATE INDEX deleted_sessions ON sessions (deleted_at) WHERE deleted_at IS NOT NULL;
        """,
    ),
    (
        "artifacts",
        """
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
        """,
    ),
    (
        "usage",
        """
        ALTER TABLE sessions ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD COLUMN models TEXT NOT NULL DEFAULT '{}';

        -- Usage outlives its session, or deleting one would refill a budget. An erased user's
        -- rows have the owner ''. cost is null where the price is unknown.
        CREATE TABLE usage_calls (
            number INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            owner TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            purpose TEXT NOT NULL,
            provider TEXT NOT NULL,
            model TEXT NOT NULL,
            failed INTEGER NOT NULL,
            input INTEGER NOT NULL,
            output INTEGER NOT NULL,
            cache_read INTEGER NOT NULL,
            cache_write INTEGER NOT NULL,
            cost REAL
        );

        -- The sums of those rows. day counts UTC days from 1970.
        CREATE TABLE usage_days (
            day INTEGER NOT NULL,
            owner TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            purpose TEXT NOT NULL,
            provider TEXT NOT NULL,
            model TEXT NOT NULL,
            calls INTEGER NOT NULL,
            failed INTEGER NOT NULL,
            unpriced INTEGER NOT NULL,
            input INTEGER NOT NULL,
            output INTEGER NOT NULL,
            cache_read INTEGER NOT NULL,
            cache_write INTEGER NOT NULL,
            cost REAL NOT NULL,
            PRIMARY KEY (day, owner, agent_id, purpose, provider, model)
        ) WITHOUT ROWID;
        """,
    ),
)
