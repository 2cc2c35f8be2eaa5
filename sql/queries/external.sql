-- External interactions and lists, which are Parquet files outside the warehouse.

-- name: get_location
-- One row: the location of the first external load, or NULL if the interactions are in the warehouse.
SELECT arg_min(location, load_id) FROM _hiersql.outside_logs;

-- name: list_locations
-- A location of external interactions or lists.
SELECT DISTINCT location FROM outside_data ORDER BY location;

-- name: count_interactions
-- One row: the number of interactions, stored or external.
SELECT coalesce(sum(interactions), 0)::BIGINT FROM _hiersql.user_counts;

-- name: register_interactions
-- Replace the empty interactions table by a view that raises, so that no query silently reads zero rows.
DROP VIEW _hiersql.user_counts;
DROP VIEW _hiersql.item_counts;
DROP VIEW _hiersql.event_counts;
DROP VIEW _hiersql.log_span;
DROP TABLE _hiersql.interactions;

CREATE VIEW _hiersql.interactions AS
WITH error_message AS (
    SELECT concat(
        'hiersql: This needs the interactions, which are not in the warehouse but at ', min(location),
        '. Only evaluate, tune, train and recommend reach them, with --engine spark.'
    ) AS reason
    FROM _hiersql.outside_logs
)
SELECT
    error(reason)::INTEGER AS user_key,
    error(reason)::INTEGER AS item_key,
    error(reason)::DOUBLE AS portion,
    error(reason)::TIMESTAMP AS time,
    error(reason)::VARCHAR AS event
FROM error_message
WHERE error(reason);

CREATE TABLE _hiersql.user_counts (user_key INTEGER NOT NULL, interactions BIGINT NOT NULL);
CREATE TABLE _hiersql.item_counts (item_key INTEGER NOT NULL, interactions BIGINT NOT NULL);
CREATE TABLE _hiersql.event_counts (event VARCHAR NOT NULL, interactions BIGINT NOT NULL);
CREATE TABLE _hiersql.log_span (earliest TIMESTAMP, latest TIMESTAMP, untimed BIGINT NOT NULL);

CREATE OR REPLACE VIEW _hiersql.unlisted_items AS SELECT item_key FROM _hiersql.item_counts;
CREATE OR REPLACE VIEW _hiersql.unlisted_users AS SELECT user_key FROM _hiersql.user_counts;

-- name: unregister_interactions
-- Drop the records of external interactions, so that schema/log.sql can run again. The files are not changed.
DROP TABLE _hiersql.user_counts;
DROP TABLE _hiersql.item_counts;
DROP TABLE _hiersql.event_counts;
DROP TABLE _hiersql.log_span;
DROP VIEW _hiersql.interactions;
DELETE FROM _hiersql.outside_logs;

-- name: list_sources
-- An external load, oldest first, with its count of rows that duplicate those of other files.
SELECT external_loads.source, loads.duplicate
FROM _hiersql.outside_logs AS external_loads
JOIN _hiersql.loads USING (load_id)
ORDER BY load_id;

-- name: record_source
-- Record the latest load as external.
INSERT INTO _hiersql.outside_logs SELECT max(load_id), $location, $source FROM _hiersql.loads;

-- name: get_written_lists
-- One row: the location and row count of the external lists of $recommender.
SELECT recommender, location, rows FROM outside_data WHERE recommender = $recommender;
