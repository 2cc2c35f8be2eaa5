-- Writing and validating a published copy.

-- name: list_unpublished_tables
-- A table that is published without rows: of evaluation, of loading or, if no recommender has rules, of campaigns.
-- The tables that rules read keep their rows. A NULL among `rule_tables` means every table.
-- Erasures are never published, since a reader could test ids against their hashes.
SELECT DISTINCT '_hiersql.' || table_name AS name
FROM duckdb_columns()
WHERE database_name = current_database()
    AND schema_name = '_hiersql'
    AND (
        (column_name = 'run_id' AND table_name NOT LIKE '%_attributes')
        OR table_name IN ('tunings', 'trials', 'loads', 'rejected_rows')
        OR (table_name LIKE 'campaign%' AND NOT $has_rules)
    )
    AND name NOT IN (SELECT unnest($rule_tables::VARCHAR[]))
UNION
SELECT '_hiersql.erasures';

-- name: attach_copy
-- Opens a file read-only, in whatever format it has.
ATTACH $path AS previous_copy (TYPE duckdb, READ_ONLY);
USE previous_copy;

-- name: is_published
-- Whether the file is a published copy.
SELECT count(*) > 0 FROM _hiersql.publication;

-- name: isolate_copy
-- Leaves the connection with what a reader on another machine has: no other file, and no catalog named `warehouse`.
-- The setting lasts until the instance closes. Detaching the warehouse instead would release its lock.
-- Run it first in its transaction, which keeps every catalog name that it has resolved.
SET enable_external_access = false;
ALTER DATABASE warehouse SET ALIAS TO hiersql_source;

-- name: mark_published
-- Marks the file as a published copy.
DELETE FROM _hiersql.publication;
INSERT INTO _hiersql.publication VALUES (now()::TIMESTAMP);

-- name: get_sample_request
-- The arguments with which `publish` tests each recommender. `recommend` cannot read interactions in external Parquet.
SELECT
    (SELECT arg_min(user_id, user_key) FROM _hiersql.user_keys) AS user_id,
    (SELECT arg_min(item_id, item_key) FROM _hiersql.item_keys) AS item_id,
    NOT EXISTS (FROM _hiersql.outside_logs) AS has_interactions;

-- name: try_recommend
-- One user's list.
FROM recommend($recommender, $user_id::VARCHAR);

-- name: try_recommend_for
-- The list for an anonymous history of one item.
FROM recommend_for($recommender, [$item_id::VARCHAR]);
