CREATE SEQUENCE replica_numbers;

-- The key of the advisory lock that a replica holds while it lives. Each schema has its own.
CREATE FUNCTION replica_lock(replica BIGINT) RETURNS BIGINT LANGUAGE sql STABLE
    RETURN ('replica_numbers'::regclass::oid::bigint % 2147483648 << 32) + replica;

-- A restart of the database ends every lock, so the replicas get a moment to come back.
CREATE FUNCTION is_alive(replica BIGINT) RETURNS BOOLEAN LANGUAGE sql
    RETURN now() < pg_postmaster_start_time() + interval '2 seconds'
        OR NOT pg_try_advisory_xact_lock_shared(replica_lock(replica));

CREATE FUNCTION tell_replicas(notice TEXT) RETURNS VOID LANGUAGE sql
    RETURN pg_notify('treadle_' || current_schema(), notice);

-- What store/sessions.py does on SQLite, as one statement: a turn takes fewer round trips, and a
-- replica that is paused holds no row. `bodies` is those of the entries, end to end.
-- Returns the session's number, 0 if the fence has refused it, or -1 if its id is a deleted one's.
CREATE FUNCTION append_entries(scope TEXT, change JSONB, bodies BYTEA) RETURNS BIGINT
LANGUAGE plpgsql AS $$
DECLARE
    new sessions := jsonb_populate_record(NULL::sessions, change -> 'session');
    is_new BOOLEAN := new.number = 0;
    is_followed BOOLEAN := false;
    start INTEGER := 1;
    base BIGINT;
    old sessions;
    e RECORD;
BEGIN
    PERFORM set_config('treadle.user', scope, true);
    IF is_new THEN
        INSERT INTO sessions (
            owner, id, agent_id, created_at, updated_at, name, backend, metadata, last_seq, epoch,
            restore_from, messages, cost, tokens, models, tool_calls, root, holder
        ) VALUES (
            new.owner, new.id, new.agent_id, new.created_at, new.updated_at, new.name, new.backend,
            new.metadata, new.last_seq, new.epoch, new.restore_from, new.messages, new.cost,
            new.tokens, new.models, new.tool_calls, new.root, new.holder
        ) ON CONFLICT DO NOTHING RETURNING number INTO base;
    ELSE
        UPDATE sessions SET
            agent_id = new.agent_id, updated_at = new.updated_at, last_seq = new.last_seq,
            restore_from = new.restore_from, messages = new.messages, cost = new.cost,
            tokens = new.tokens, tool_calls = new.tool_calls, models = new.models, holder = new.holder
        WHERE number = new.number AND last_seq = (change ->> 'before')::bigint AND epoch = new.epoch
        RETURNING number, followed_until > extract(epoch FROM now()) INTO base, is_followed;
    END IF;

    IF base IS NULL THEN -- it may be this very change, sent again as its answer was lost
        SELECT * INTO old FROM sessions WHERE owner = new.owner AND id = new.id;
        base := (old.number << 32) + (change ->> 'before')::bigint + 1;
        RETURN CASE
            WHEN old.created_at = new.created_at AND old.epoch = new.epoch AND (
                (is_new AND new.last_seq = 0) OR EXISTS (
                    SELECT FROM entries WHERE id = base
                        AND body = substring(bodies FOR (change #>> '{entries, 0, size}')::integer))
            ) THEN old.number
            WHEN is_new AND old.deleted_at > 0 THEN -1
            ELSE 0 END;
    END IF;
    new.number := base;
    base := base << 32;

    IF is_new OR (change ->> 'messages')::bigint > 0 THEN
        INSERT INTO participation AS p
        VALUES (new.number, new.agent_id, new.owner, (change ->> 'messages')::bigint)
        ON CONFLICT (session, agent_id) DO UPDATE SET messages = p.messages + excluded.messages;
    END IF;

    FOR e IN SELECT * FROM jsonb_to_recordset(change -> 'entries') AS (
        seq BIGINT, turn BIGINT, at DOUBLE PRECISION, size INTEGER, is_message BOOLEAN,
        mark TEXT, name TEXT, detail TEXT
    ) LOOP
        INSERT INTO entries
        VALUES (base + e.seq, new.owner, e.turn, e.at, e.is_message, substring(bodies, start, e.size));
        start := start + e.size;
        CASE e.mark
        WHEN 'turn' THEN
            IF e.detail IS NOT NULL THEN
                UPDATE turns t SET idempotency_key = NULL
                WHERE t.owner = new.owner AND idempotency_key = e.detail
                    AND (SELECT deleted_at IS NOT NULL FROM sessions WHERE number = t.id_session);
            END IF;
            INSERT INTO turns (id, owner, agent_id, idempotency_key)
            VALUES (base + e.turn, new.owner, e.name, e.detail)
            ON CONFLICT (id) DO UPDATE SET agent_id = excluded.agent_id;
        WHEN 'end' THEN
            UPDATE turns SET outcome = e.name WHERE id = base + e.turn;
        WHEN 'run' THEN
            INSERT INTO runs VALUES (base + e.turn, new.owner, e.name, e.detail, e.at);
        WHEN 'asked' THEN
            INSERT INTO approvals (id, owner, name, at) VALUES (base + e.seq, new.owner, e.name, e.at);
        WHEN 'decided' THEN
            UPDATE approvals SET decision = base + e.seq
            WHERE name = e.name AND id_session = new.number;
        ELSE
        END CASE;
    END LOOP;

    FOR e IN WITH calls AS (
        INSERT INTO usage_calls (
            owner, at, agent_id, purpose, provider, model, failed, input, output, cache_read,
            cache_write, cost
        ) SELECT new.owner, * FROM jsonb_to_recordset(change -> 'charges') AS (
            at DOUBLE PRECISION, agent_id TEXT, purpose TEXT, provider TEXT, model TEXT,
            is_failed BOOLEAN, input BIGINT, output BIGINT, cache_read BIGINT, cache_write BIGINT,
            cost DOUBLE PRECISION
        ) RETURNING *
    ) SELECT * FROM calls -- in one order, or two could deadlock
    ORDER BY floor(at / 86400), purpose, provider, model LOOP
        INSERT INTO usage_days AS d VALUES (
            floor(e.at / 86400), new.owner, e.agent_id, e.purpose, e.provider, e.model, 1,
            e.failed::integer, (e.cost IS NULL)::integer, e.input, e.output, e.cache_read,
            e.cache_write, coalesce(e.cost, 0), pg_backend_pid() % 8
        ) ON CONFLICT ON CONSTRAINT usage_days_pkey DO UPDATE SET
            calls = d.calls + 1, failed = d.failed + excluded.failed,
            unpriced = d.unpriced + excluded.unpriced, input = d.input + excluded.input,
            output = d.output + excluded.output, cache_read = d.cache_read + excluded.cache_read,
            cache_write = d.cache_write + excluded.cache_write, cost = d.cost + excluded.cost;
    END LOOP;

    IF is_followed OR (change ->> 'notifies')::boolean THEN
        PERFORM tell_replicas(concat_ws(' ', change ->> 'replica', 'sessions', new.number));
    END IF;
    RETURN new.number;
END $$;
