-- Running counts, so that a list takes no longer in a large store. They include deleted sessions
-- until those are purged.
CREATE TABLE session_counts (
    owner TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    sessions INTEGER NOT NULL, -- that a caller began, and whose agent this is now
    PRIMARY KEY (owner, agent_id)
) WITHOUT ROWID;
INSERT INTO session_counts SELECT owner, agent_id, count(*) FROM sessions WHERE root = 0 GROUP BY 1, 2;

CREATE TRIGGER session_counted AFTER INSERT ON sessions WHEN new.root = 0 BEGIN
    INSERT INTO session_counts VALUES (new.owner, new.agent_id, 1)
    ON CONFLICT DO UPDATE SET sessions = sessions + 1;
END;
CREATE TRIGGER session_uncounted AFTER DELETE ON sessions WHEN old.root = 0 BEGIN
    UPDATE session_counts SET sessions = sessions - 1 WHERE owner = old.owner AND agent_id = old.agent_id;
    DELETE FROM session_counts WHERE owner = old.owner AND sessions = 0;
END;
CREATE TRIGGER session_recounted AFTER UPDATE OF owner, agent_id, root ON sessions
WHEN (old.owner, old.agent_id, old.root) != (new.owner, new.agent_id, new.root) BEGIN
    INSERT INTO session_counts SELECT new.owner, new.agent_id, 1 WHERE new.root = 0
    ON CONFLICT DO UPDATE SET sessions = sessions + 1;
    UPDATE session_counts SET sessions = sessions - 1
    WHERE owner = old.owner AND agent_id = old.agent_id AND old.root = 0;
    DELETE FROM session_counts WHERE owner = old.owner AND sessions = 0;
END;

CREATE TABLE agent_counts (
    agent_id TEXT PRIMARY KEY,
    sessions INTEGER NOT NULL, -- in which it has taken part
    messages INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO agent_counts SELECT agent_id, count(*), sum(messages) FROM participation GROUP BY 1;

CREATE TRIGGER agent_counted AFTER INSERT ON participation BEGIN
    INSERT INTO agent_counts VALUES (new.agent_id, 1, new.messages)
    ON CONFLICT DO UPDATE SET sessions = sessions + 1, messages = messages + new.messages;
END;
CREATE TRIGGER agent_uncounted AFTER DELETE ON participation BEGIN
    UPDATE agent_counts SET sessions = sessions - 1, messages = messages - old.messages
    WHERE agent_id = old.agent_id;
END;
CREATE TRIGGER agent_recounted AFTER UPDATE OF messages ON participation BEGIN
    UPDATE agent_counts SET messages = messages + new.messages - old.messages WHERE agent_id = new.agent_id;
END;
