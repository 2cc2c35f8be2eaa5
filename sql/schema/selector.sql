-- Selector diagnostics. A row belongs either to a fold of a run or to a recommender.
CREATE TABLE _hiersql.selector_labels (
    run_id INTEGER,
    fold INTEGER,
    recommender VARCHAR,
    user_key INTEGER NOT NULL,
    member VARCHAR,  -- NULL where all members are equal
    gain DOUBLE NOT NULL,
    held_out BOOLEAN NOT NULL
);

CREATE TABLE _hiersql.selector_probabilities (
    run_id INTEGER,
    fold INTEGER,
    recommender VARCHAR,
    user_key INTEGER NOT NULL,
    member VARCHAR NOT NULL,
    probability FLOAT NOT NULL,
    chosen BOOLEAN NOT NULL
);

CREATE TABLE _hiersql.selector_importances (
    run_id INTEGER,
    fold INTEGER,
    recommender VARCHAR,
    feature VARCHAR NOT NULL,
    importance DOUBLE NOT NULL
);

CREATE TABLE _hiersql.selector_bounds (
    run_id INTEGER,
    fold INTEGER,
    recommender VARCHAR,
    period VARCHAR NOT NULL,  -- validation (the second period's held-out users) or test
    role VARCHAR NOT NULL,  -- member, selector or hindsight (the oracle)
    member VARCHAR,
    top_n INTEGER NOT NULL,
    ndcg DOUBLE NOT NULL,
    users INTEGER NOT NULL,
    chooses BOOLEAN NOT NULL
);
