-- Format 2 has warehouse rules, and precomputes tables for rules. `refresh_after_upgrade` fills them.
CREATE TABLE _hiersql.warehouse_rules (number INTEGER NOT NULL, action VARCHAR NOT NULL, query VARCHAR NOT NULL);

CREATE TABLE _hiersql.installed_rules (
    recommender_key INTEGER NOT NULL,
    number BIGINT NOT NULL,
    action VARCHAR NOT NULL,
    user_column VARCHAR NOT NULL,
    names_only_items BOOLEAN NOT NULL,
    reads_items BOOLEAN NOT NULL,
    reads_logs BOOLEAN NOT NULL
);

CREATE TABLE _hiersql.rule_title_items (
    target VARCHAR NOT NULL,
    pair_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    item_key INTEGER NOT NULL,
    item_id VARCHAR NOT NULL USING COMPRESSION uncompressed
);

CREATE TABLE _hiersql.title_classes (
    recommender_key INTEGER NOT NULL,
    class_key INTEGER NOT NULL,
    title_keys INTEGER[] NOT NULL,
    segment_keys INTEGER[] NOT NULL,
    max_counts INTEGER[] NOT NULL,
    group_ids VARCHAR[] NOT NULL
);

CREATE TABLE _hiersql.rule_table_state (digest VARCHAR NOT NULL);
