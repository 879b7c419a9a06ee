-- The replica that runs the session's open turns. A server that is alone with its store is 0.
ALTER TABLE sessions ADD COLUMN holder INTEGER NOT NULL DEFAULT 0;
