-- The rules for all recommenders, and what SQL serving precomputes for rules, caps and balance.

CREATE TABLE _hiersql.warehouse_rules (number INTEGER NOT NULL, action VARCHAR NOT NULL, query VARCHAR NOT NULL);

-- A rule whose rows are in a view of `_hiersql_rules`. The recommender_key of a warehouse rule is 0.
CREATE TABLE _hiersql.installed_rules (
    recommender_key INTEGER NOT NULL,
    number BIGINT NOT NULL,  -- unique across recommenders
    action VARCHAR NOT NULL,
    user_column VARCHAR NOT NULL,  -- '' for all users, user_id, or a column of the users table
    names_only_items BOOLEAN NOT NULL,
    reads_items BOOLEAN NOT NULL,  -- whether its query mentions the view `items`
    reads_logs BOOLEAN NOT NULL  -- whether it is a rule on user_id that may read the interactions or the campaigns
);

-- A title of a target that has rules, and one of its items in the catalog. Every live call with a rule scans the ids.
CREATE TABLE _hiersql.rule_title_items (
    target VARCHAR NOT NULL,
    pair_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    item_key INTEGER NOT NULL,
    item_id VARCHAR NOT NULL USING COMPRESSION uncompressed
);

-- The titles that a recommender's cap and balance treat alike: they have the same capped segments and groups.
CREATE TABLE _hiersql.title_classes (
    recommender_key INTEGER NOT NULL,
    class_key INTEGER NOT NULL,
    title_keys INTEGER[] NOT NULL,
    segment_keys INTEGER[] NOT NULL,
    max_counts INTEGER[] NOT NULL,  -- the cap of each segment
    group_ids VARCHAR[] NOT NULL
);

-- At most one row: a digest of the data from which the two tables above and `_hiersql_rules.items` were computed.
CREATE TABLE _hiersql.rule_table_state (digest VARCHAR NOT NULL);
