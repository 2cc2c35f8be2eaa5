-- Format 2 stores the scorer of `markov`.
CREATE TABLE _hiersql.markov_edges (
    recommender_key INTEGER NOT NULL,
    source_index INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    primary_weight FLOAT NOT NULL,
    secondary_weight FLOAT NOT NULL,
    walk_weight FLOAT NOT NULL
);
CREATE TABLE _hiersql.markov_memberships (
    recommender_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    source_index INTEGER NOT NULL,
    segment_key INTEGER NOT NULL,
    membership FLOAT NOT NULL,
    segment_share FLOAT NOT NULL
);
