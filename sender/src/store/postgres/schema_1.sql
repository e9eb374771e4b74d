-- Values of type bytea are the records of store/format. Times are microseconds on the
-- store's monotonic clock. Other columns duplicate the fields that an index or a join needs:
-- `lane` is the queue id, `identity` the deduplication key, and `head` the store's metadata.

CREATE TABLE hookproof_head (
    single boolean PRIMARY KEY DEFAULT true CHECK (single),
    format integer NOT NULL,
    head bytea NOT NULL
) WITH (fillfactor = 10);

-- A sender holds its claims for as long as it renews its lease.
CREATE TABLE hookproof_senders (
    owner bigint PRIMARY KEY,
    expires timestamptz NOT NULL,
    backend integer NOT NULL
);

CREATE TABLE hookproof_deliveries (
    id bigint PRIMARY KEY,
    identity bigint NOT NULL,
    lane bigint NOT NULL,
    state integer NOT NULL,
    -- Set while the delivery can be claimed.
    due bigint,
    -- Set while an attempt is in flight.
    owner bigint,
    progress bytea NOT NULL,
    CHECK (due IS NULL OR owner IS NULL)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);
CREATE INDEX hookproof_deliveries_identity ON hookproof_deliveries (identity);
CREATE INDEX hookproof_deliveries_state ON hookproof_deliveries (state, id);
CREATE INDEX hookproof_deliveries_queue ON hookproof_deliveries (lane, due, id) WHERE due IS NOT NULL;
CREATE INDEX hookproof_deliveries_in_flight ON hookproof_deliveries (lane) WHERE owner IS NOT NULL;

CREATE TABLE hookproof_specs (id bigint PRIMARY KEY, spec bytea NOT NULL);
CREATE TABLE hookproof_payloads (id bigint PRIMARY KEY, payload bytea NOT NULL);
CREATE TABLE hookproof_events (id bigint PRIMARY KEY, previous bigint NOT NULL, event bytea NOT NULL);
CREATE TABLE hookproof_records (key bytea PRIMARY KEY, value bytea NOT NULL);
