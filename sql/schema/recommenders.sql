-- Trained recommenders: the tables that SQL scores from, the serialized scorers, and the stored recommendations.
CREATE TABLE _hiersql.recommenders (
    recommender_key INTEGER NOT NULL,
    recommender VARCHAR NOT NULL,
    target VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    params JSON NOT NULL,
    seed BIGINT NOT NULL,
    scorer_type VARCHAR NOT NULL,  -- names a template of sql/templates/scorers/
    fields VARCHAR NOT NULL,  -- the scorer, as JSON that refers to `model_arrays` by number
    fingerprint VARCHAR NOT NULL,
    version VARCHAR NOT NULL,
    trained_at TIMESTAMP NOT NULL,
    duration DOUBLE NOT NULL,
    rule_overrides JSON NOT NULL,  -- the params that `hiersql rules` set, which persist across training
    inputs VARCHAR[] DEFAULT [],  -- the entries of target_fingerprints.inputs that the model read
    reference_time BIGINT,  -- the `data.now` of a model with per-user state, in microseconds
    scoring_error VARCHAR  -- why the model failed on its outdated users; Python then serves the stored state too
);

-- A model that serves what a recommender's own cannot. The tables below hold its rows under its `scorer_key`.
CREATE TABLE _hiersql.auxiliary_models (
    recommender_key INTEGER NOT NULL,
    role VARCHAR NOT NULL,  -- live, or similarity if neither the model nor its live model has title similarities
    scorer_key INTEGER NOT NULL,  -- negative, unlike the key of a recommender
    model VARCHAR NOT NULL,
    params JSON NOT NULL,  -- without those that it inherits
    scorer_type VARCHAR NOT NULL,
    fields VARCHAR NOT NULL
);

CREATE TABLE _hiersql.model_arrays (recommender_key INTEGER NOT NULL, number INTEGER NOT NULL, npy BLOB NOT NULL);

-- A title at training time. title_index is its column in the rating matrix, and breaks score ties.
CREATE TABLE _hiersql.trained_titles (
    recommender_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    title_index INTEGER NOT NULL,
    popularity DOUBLE NOT NULL,
    user_count INTEGER NOT NULL,
    shared_score FLOAT,  -- the score, if it is the same for all users
    id VARCHAR NOT NULL
);

-- Explicit compression methods, here and in `candidates` and `recommendations`, save a third of the time to store the rows.
CREATE TABLE _hiersql.weights (
    recommender_key INTEGER NOT NULL USING COMPRESSION rle,
    source_key INTEGER NOT NULL USING COMPRESSION rle,
    rank INTEGER NOT NULL USING COMPRESSION bitpacking,
    title_key INTEGER NOT NULL USING COMPRESSION bitpacking,
    weight FLOAT NOT NULL USING COMPRESSION uncompressed
);

CREATE TABLE _hiersql.trained_ratings (
    recommender_key INTEGER NOT NULL,
    user_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    rating FLOAT NOT NULL
);

CREATE TABLE _hiersql.title_vectors (
    recommender_key INTEGER NOT NULL, title_key INTEGER NOT NULL, vector FLOAT[] NOT NULL
);

CREATE TABLE _hiersql.user_vectors (
    recommender_key INTEGER NOT NULL, user_key INTEGER NOT NULL, vector FLOAT[] NOT NULL
);

-- One of a user's top titles under a scorer that SQL cannot compute, after the popularity penalty and before rules.
CREATE TABLE _hiersql.candidates (
    recommender_key INTEGER NOT NULL USING COMPRESSION rle,
    user_key INTEGER NOT NULL USING COMPRESSION rle,
    title_key INTEGER NOT NULL USING COMPRESSION bitpacking,
    score FLOAT NOT NULL USING COMPRESSION uncompressed
);

-- A user whose rows of `candidates` or `user_vectors` are not those of the current data. A write scores such users
-- before it commits, so a row remains only if the model could not be run. SQL then serves the live model.
CREATE TABLE _hiersql.outdated_users (
    recommender_key INTEGER NOT NULL,
    user_key INTEGER NOT NULL,
    is_servable BOOLEAN NOT NULL  -- a candidate left the catalog, and the others are still the user's best
);

CREATE TABLE _hiersql.recommendations (
    recommender_key INTEGER NOT NULL USING COMPRESSION rle,
    user_key INTEGER NOT NULL USING COMPRESSION rle,
    rank INTEGER NOT NULL USING COMPRESSION bitpacking,
    title_key INTEGER NOT NULL USING COMPRESSION bitpacking,
    score FLOAT NOT NULL USING COMPRESSION uncompressed,
    -- 0 for the model, 1 for its live model, 2 for popular titles, 3 for new ones, 4 for pins.
    tier TINYINT NOT NULL USING COMPRESSION rle,
    is_stale BOOLEAN NOT NULL USING COMPRESSION rle  -- the list's inputs have changed since it was computed
);

-- Has a row only in a copy that `publish` wrote, the only kind of file that `publish` overwrites.
CREATE TABLE _hiersql.publication (published_at TIMESTAMP NOT NULL);

-- The schema of the rule views. In `_hiersql`, a rule's `interactions` would resolve to the private table.
CREATE SCHEMA _hiersql_rules;

-- No row: the rules of the key 0, which means no recommender.
CREATE VIEW _hiersql_rules.rules_0 AS
SELECT
    0::BIGINT AS rule, '' AS action, '' AS user_column, '' AS ruled_user, '' AS kind, '' AS id, '' AS hierarchy,
    1::DOUBLE AS boost
WHERE false;

CREATE VIEW _hiersql_rules.user_rules_0 AS FROM _hiersql_rules.rules_0;
