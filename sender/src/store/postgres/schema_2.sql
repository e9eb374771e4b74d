-- The scheduled deliveries that an ordering key holds, for an endpoint's backlog.
CREATE INDEX hookproof_deliveries_held ON hookproof_deliveries (lane) WHERE state = 1 AND due IS NULL;

-- The counters replace those in `head`, because a commit advances them without having read them.
-- No transaction can insert a delivery whose id is at most `last_final_delivery`.
ALTER TABLE hookproof_head
    ADD last_delivery bigint,
    ADD last_event bigint,
    ADD last_final_delivery bigint NOT NULL DEFAULT 0,
    ADD commit_count bigint NOT NULL DEFAULT 0;
CREATE SEQUENCE hookproof_delivery_ids;

-- A transaction numbers its events from `log_start`, the end of the log in its snapshot. Its commit
-- moves them by `log_shift`, the number of events that others have committed meanwhile. Readers add
-- that to each position in `progress` that follows `log_start`. Both are null if nothing moved.
-- Likewise, the column `previous` of an event overrides the position in its record.
ALTER TABLE hookproof_deliveries ADD log_start bigint, ADD log_shift bigint;

-- The conflict keys that each of the last 1,024 commits wrote, at its number modulo 1,024.
CREATE TABLE hookproof_commits (slot integer PRIMARY KEY, written_keys bigint[] NOT NULL)
    WITH (fillfactor = 50);
ALTER TABLE hookproof_commits ALTER written_keys SET STORAGE EXTERNAL;

-- Writes the rows of one transaction, unless a commit since its snapshot wrote one of `read_keys`.
-- Returns whether it did. The server has every argument before the function takes the store's lock,
-- so the lock is never held while the server waits for the network. If `payloads` is empty, the
-- caller has inserted the rows of `payload_ids` in the same transaction.
CREATE FUNCTION hookproof_commit(
    expected_format integer, snapshot_commit_count bigint, read_keys bigint[], new_written_keys bigint[],
    new_head bytea, new_last_delivery bigint, snapshot_last_event bigint, new_last_event bigint,
    inserted_ids bigint[], inserted_states integer[], inserted_due_times bigint[], inserted_owners bigint[],
    inserted_progress bytea[], inserted_identities bigint[], inserted_lanes bigint[],
    updated_ids bigint[], updated_states integer[], updated_due_times bigint[], updated_owners bigint[],
    updated_progress bytea[], deleted_ids bigint[],
    spec_ids bigint[], specs bytea[], replaced_spec_ids bigint[], replaced_specs bytea[],
    payload_ids bigint[], payloads bytea[], deleted_payload_ids bigint[],
    event_ids bigint[], previous_event_ids bigint[], events bytea[], deleted_event_ids bigint[],
    record_keys bytea[], record_values bytea[], deleted_record_keys bytea[], notification text
) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    slot_count CONSTANT integer := 1024;
    latest hookproof_head;
    shift bigint;
    stored_start bigint;
BEGIN
    -- These are the largest rows, and no other transaction can have their ids.
    IF cardinality(spec_ids) > 0 THEN
        INSERT INTO hookproof_specs SELECT * FROM unnest(spec_ids, specs);
    END IF;
    IF cardinality(payloads) > 0 THEN
        INSERT INTO hookproof_payloads SELECT * FROM unnest(payload_ids, payloads);
    END IF;

    PERFORM pg_advisory_xact_lock(hashtext('hookproof'), hashtext(current_schema()));
    SELECT * INTO STRICT latest FROM hookproof_head WHERE single FOR UPDATE;
    IF latest.format <> expected_format
        OR latest.commit_count - snapshot_commit_count > slot_count
        OR inserted_ids[1] <= latest.last_final_delivery
    THEN
        RAISE serialization_failure;
    END IF;
    IF latest.commit_count > snapshot_commit_count THEN
        PERFORM FROM (
            SELECT unnest(written_keys) FROM hookproof_commits WHERE slot = ANY (ARRAY(
                SELECT (generate_series(snapshot_commit_count + 1, latest.commit_count) % slot_count)::integer))
            INTERSECT SELECT unnest(read_keys)) conflicts;
        IF FOUND THEN
            RAISE serialization_failure;
        END IF;
    END IF;

    shift := latest.last_event - snapshot_last_event;
    stored_start := CASE WHEN shift > 0 THEN snapshot_last_event END;
    UPDATE hookproof_head SET
        head = coalesce(new_head, head), last_delivery = greatest(last_delivery, new_last_delivery),
        last_event = new_last_event + shift, commit_count = commit_count + 1
    WHERE single;
    INSERT INTO hookproof_commits VALUES ((latest.commit_count + 1) % slot_count, new_written_keys)
    ON CONFLICT (slot) DO UPDATE SET written_keys = excluded.written_keys;

    IF cardinality(inserted_ids) > 0 THEN
        INSERT INTO hookproof_deliveries (id, state, due, owner, progress, identity, lane, log_start, log_shift)
        SELECT *, stored_start, nullif(shift, 0) FROM unnest(
            inserted_ids, inserted_states, inserted_due_times, inserted_owners, inserted_progress,
            inserted_identities, inserted_lanes);
    END IF;
    IF cardinality(updated_ids) > 0 THEN
        UPDATE hookproof_deliveries d SET
            state = n.state, due = n.due, owner = n.owner, progress = n.progress,
            log_start = stored_start, log_shift = nullif(shift, 0)
        FROM unnest(updated_ids, updated_states, updated_due_times, updated_owners, updated_progress)
            n (id, state, due, owner, progress)
        WHERE d.id = n.id;
    END IF;
    IF cardinality(replaced_spec_ids) > 0 THEN
        INSERT INTO hookproof_specs SELECT * FROM unnest(replaced_spec_ids, replaced_specs);
    END IF;
    IF cardinality(deleted_ids) > 0 THEN
        DELETE FROM hookproof_deliveries WHERE id = ANY (deleted_ids);
        DELETE FROM hookproof_specs WHERE id = ANY (deleted_ids);
    END IF;
    IF cardinality(deleted_payload_ids) > 0 THEN
        DELETE FROM hookproof_payloads WHERE id = ANY (deleted_payload_ids);
    END IF;
    IF cardinality(event_ids) > 0 THEN
        INSERT INTO hookproof_events
        SELECT id + shift, previous + CASE WHEN previous > snapshot_last_event THEN shift ELSE 0 END, event
        FROM unnest(event_ids, previous_event_ids, events) n (id, previous, event);
    END IF;
    IF cardinality(deleted_event_ids) > 0 THEN
        DELETE FROM hookproof_events WHERE id = ANY (deleted_event_ids);
    END IF;
    IF cardinality(record_keys) > 0 THEN
        INSERT INTO hookproof_records SELECT * FROM unnest(record_keys, record_values)
        ON CONFLICT (key) DO UPDATE SET value = excluded.value;
    END IF;
    IF cardinality(deleted_record_keys) > 0 THEN
        DELETE FROM hookproof_records WHERE key = ANY (deleted_record_keys);
    END IF;
    IF notification IS NOT NULL THEN
        PERFORM pg_notify('hookproof', notification);
    END IF;
    RETURN true;
EXCEPTION WHEN serialization_failure OR lock_not_available THEN
    IF cardinality(payloads) < cardinality(payload_ids) THEN
        DELETE FROM hookproof_payloads WHERE id = ANY (payload_ids);
    END IF;
    RETURN false;
END
$$;
