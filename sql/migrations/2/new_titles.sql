-- Format 2 serves titles without a training rating. `refresh_after_upgrade` derives their rows.
CREATE TABLE _hiersql.new_title_inputs (
    recommender_key INTEGER NOT NULL,
    last_item_key INTEGER NOT NULL,
    fingerprint VARCHAR,
    digest UBIGINT
);

CREATE TABLE _hiersql.served_titles (
    recommender_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    title_index INTEGER NOT NULL,
    popularity DOUBLE NOT NULL,
    user_count INTEGER NOT NULL,
    id VARCHAR NOT NULL
);

CREATE TABLE _hiersql.title_segments (
    recommender_key INTEGER NOT NULL,
    segment_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    is_new BOOLEAN NOT NULL,
    weight FLOAT NOT NULL
);

INSERT INTO _hiersql.new_title_inputs (recommender_key, last_item_key)
SELECT recommender_key, (SELECT coalesce(max(item_key), 0) FROM _hiersql.item_keys) FROM _hiersql.recommenders;
