-- Evaluations. A run is one configuration of one model under one protocol, with all its folds and list lengths.
CREATE TABLE _hiersql.runs (
    run_id INTEGER NOT NULL,
    created_at TIMESTAMP NOT NULL,
    target VARCHAR NOT NULL,
    protocol VARCHAR NOT NULL,
    split JSON NOT NULL,  -- the protocol's resolved parameters; runs are comparable only if these are equal
    model VARCHAR NOT NULL,
    params JSON NOT NULL,
    seed BIGINT NOT NULL,
    fingerprint VARCHAR NOT NULL,
    version VARCHAR NOT NULL,
    duration DOUBLE NOT NULL,
    config_digest VARCHAR NOT NULL,  -- a hash of all inputs of the result; an equal evaluation reuses the run
    inputs VARCHAR[] DEFAULT [],  -- the entries of target_fingerprints.inputs that the model read
    repeat_share DOUBLE  -- of the held-out interactions, if it is large and recommend_seen was not set
);

-- Run ids are never reused, even after a run is dropped.
CREATE TABLE _hiersql.last_run (run_id INTEGER NOT NULL);
INSERT INTO _hiersql.last_run VALUES (0);

CREATE TABLE _hiersql.metrics (
    run_id INTEGER NOT NULL,
    fold INTEGER NOT NULL,
    top_n INTEGER NOT NULL,
    subset VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    value DOUBLE,
    low DOUBLE,
    high DOUBLE,
    users INTEGER NOT NULL
);

-- A protocol fills the columns that it measures.
CREATE TABLE _hiersql.user_metrics (
    run_id INTEGER NOT NULL,
    fold INTEGER NOT NULL,
    top_n INTEGER NOT NULL,
    subset VARCHAR NOT NULL,
    user_key INTEGER NOT NULL,
    unknown_user_id VARCHAR,  -- a user who is only in a given test set has this, and a negative key
    history INTEGER NOT NULL,  -- the number of the user's titles that the model received
    recall DOUBLE,
    precision DOUBLE,
    map DOUBLE,
    map_over_n DOUBLE,
    ndcg DOUBLE,
    mrr DOUBLE,
    hit_rate DOUBLE,
    watched_share DOUBLE,
    segment_share DOUBLE,
    revenue DOUBLE
);

-- A search by `tune`. `run_id` is the best trial's run on the test data.
CREATE TABLE _hiersql.tunings (
    tuning_id INTEGER NOT NULL,
    created_at TIMESTAMP NOT NULL,
    recommender VARCHAR NOT NULL,
    target VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    top_n INTEGER NOT NULL,
    min_coverage DOUBLE NOT NULL,
    validation JSON NOT NULL,
    run_id INTEGER NOT NULL
);

-- A configuration evaluated on validation data. An unfinished trial has its reason in `note`, and no value.
CREATE TABLE _hiersql.trials (
    tuning_id INTEGER NOT NULL,
    trial INTEGER NOT NULL,
    model VARCHAR NOT NULL,
    params JSON NOT NULL,
    value DOUBLE,
    coverage DOUBLE,
    seconds DOUBLE NOT NULL,  -- elapsed since the start of the command
    chosen BOOLEAN NOT NULL,
    note VARCHAR,
    status VARCHAR  -- a value of TrialStatus
);
