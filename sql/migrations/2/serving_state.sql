-- Format 2 gives every recommender a live model, and records which stored per-user results are out of date.
-- `refresh_after_upgrade` fits the live models and scores the outdated users. The temporary objects are catalog.sql's.
CREATE TABLE _hiersql.auxiliary_models (
    recommender_key INTEGER NOT NULL,
    role VARCHAR NOT NULL,
    scorer_key INTEGER NOT NULL,
    model VARCHAR NOT NULL,
    params JSON NOT NULL,
    scorer_type VARCHAR NOT NULL,
    fields VARCHAR NOT NULL
);

CREATE TABLE _hiersql.outdated_users (
    recommender_key INTEGER NOT NULL, user_key INTEGER NOT NULL, is_servable BOOLEAN NOT NULL
);

CREATE TEMP TABLE stale_recommenders AS
SELECT recommender_key
FROM _hiersql.recommenders
WHERE (target, fingerprint) NOT IN (SELECT (target, new_fingerprint) FROM fingerprint_changes);

CREATE TEMP TABLE format_1_recommendations AS FROM _hiersql.recommendations;

CREATE OR REPLACE TABLE _hiersql.recommendations (
    recommender_key INTEGER NOT NULL,
    user_key INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    score FLOAT NOT NULL,
    tier TINYINT NOT NULL,
    is_stale BOOLEAN NOT NULL
);

INSERT INTO _hiersql.recommendations
SELECT recommender_key, user_key, rank, title_key, score, if(filled, 2, 0), recommender_key IN (FROM stale_recommenders)
FROM format_1_recommendations
ORDER BY recommender_key, user_key, rank;

ALTER TABLE _hiersql.recommenders ADD COLUMN reference_time BIGINT;

UPDATE _hiersql.recommenders
SET scorer_type = 'projection'
WHERE (fields ->> 'fitted') = 'Projection' AND starts_with(fields ->> 'module', 'hiersql.');

UPDATE _hiersql.recommenders
SET
    reference_time = (SELECT epoch_us(latest) FROM _hiersql.log_span WHERE untimed = 0),
    inputs = format_1_inputs(model)
WHERE scorer_type IN ('vectors', 'lists');

INSERT INTO _hiersql.outdated_users
SELECT recommender_key, user_key, false
FROM _hiersql.recommenders, _hiersql.user_keys
WHERE scorer_type IN ('vectors', 'lists')
    AND (
        recommender_key IN (FROM stale_recommenders)
        -- Format 1 kept a title that an event of weight 0 marks as seen among the candidates.
        OR (scorer_type = 'lists' AND EXISTS (FROM _hiersql.event_kinds WHERE weight = 0 AND seen))
        OR recommender_key NOT IN (
            SELECT recommender_key FROM _hiersql.candidates UNION SELECT recommender_key FROM _hiersql.user_vectors
        )
    )
ORDER BY recommender_key, user_key;
