-- An in-memory catalog whose logs have only the training data. DuckDB resolves the names in a view, also those inside
-- its macros, in the view's own catalog first. So a copy of a view reads these logs, and the warehouse for the rest.

-- name: list_dependencies
-- A view or a log that a query may read: one whose name is a word of the query, or of a view or macro that it may read.
-- `items` and `users` have no times, so their reading the ids of the log does not count.
WITH RECURSIVE definitions AS MATERIALIZED (
    SELECT view_name AS name, schema_name, sql AS text, true AS is_view
    FROM duckdb_views()
    WHERE database_name = current_database()
        AND NOT internal
        AND (schema_name <> '_hiersql' OR view_name NOT IN ('unlisted_items', 'unlisted_users', 'interactions'))
    UNION ALL
    SELECT function_name, schema_name, macro_definition, false
    FROM duckdb_functions()
    WHERE database_name = current_database() AND macro_definition IS NOT NULL
),
dependencies AS (
    SELECT NULL::VARCHAR AS name, NULL::VARCHAR AS schema_name, $query::VARCHAR AS text, false AS is_view
    UNION
    SELECT definitions.*
    FROM (SELECT lower(text) AS text, regexp_extract_all(lower(text), '[\pL\d_]+') AS words FROM dependencies) AS caller
    JOIN definitions ON list_contains(caller.words, lower(definitions.name))
        OR (regexp_matches(definitions.name, '[^\pL\d_]') AND contains(caller.text, lower(definitions.name)))
)
SELECT
    name,
    schema_name,
    CASE WHEN is_view THEN text END AS view_definition,
    regexp_matches(text, '_hiersql"?\."?(interactions|campaign_(sends|assignments|responses))\b') AS reads_log
FROM dependencies
WHERE is_view OR reads_log
ORDER BY schema_name, name;

-- name: get_search_path
-- The one row with all schemas of the warehouse, `main` first.
SELECT string_agg(format('warehouse."{}"', replace(schema_name, '"', '""')), ',' ORDER BY schema_name <> 'main', schema_name)
FROM duckdb_schemas()
WHERE database_name = 'warehouse';

-- name: create_catalog
-- The catalog, with the times at which users' histories end and the items that are hidden from them.
-- A view finds only the schemas of another catalog that are on the search path.
SET search_path = {{search_path}};
ATTACH ':memory:' AS {{catalog}};
CREATE SCHEMA {{catalog}}._hiersql;

CREATE TABLE {{catalog}}._hiersql.history_ends AS
SELECT user_key, least(request_time, CASE WHEN NOT $is_per_user THEN $as_of::TIMESTAMP END) AS history_end FROM requests;

CREATE TABLE {{catalog}}._hiersql.hidden_items AS
SELECT DISTINCT user_key, item_key FROM hidden_titles LEFT JOIN _hiersql.title_items($target) USING (title_key);

-- name: create_logs
-- The logs before `as_of`, if that is not NULL, and without the hidden items. A NULL item stands for all of a user's.
CREATE VIEW {{catalog}}._hiersql.interactions AS
SELECT * EXCLUDE (history_end) {{replace_clause}}
FROM (
    SELECT stored.*, coalesce(history_ends.history_end, {{as_of}}) AS history_end
    FROM warehouse._hiersql.interactions AS stored
    LEFT JOIN {{catalog}}._hiersql.history_ends USING (user_key)
    ANTI JOIN {{catalog}}._hiersql.hidden_items USING (user_key, item_key)
    ANTI JOIN (FROM {{catalog}}._hiersql.hidden_items WHERE item_key IS NULL) AS hidden_users USING (user_key)
)
WHERE history_end IS NULL OR time < history_end;

CREATE VIEW {{catalog}}._hiersql.campaign_sends AS
FROM warehouse._hiersql.campaign_sends WHERE coalesce(time < {{as_of}}, true);

CREATE VIEW {{catalog}}._hiersql.campaign_assignments AS
FROM warehouse._hiersql.campaign_assignments WHERE coalesce(time < {{as_of}}, true);

CREATE VIEW {{catalog}}._hiersql.campaign_responses AS
FROM warehouse._hiersql.campaign_responses WHERE coalesce(time < {{as_of}}, true);

CREATE VIEW {{catalog}}._hiersql.campaigns AS
FROM warehouse._hiersql.campaigns
WHERE campaign IN (
    SELECT campaign FROM {{catalog}}._hiersql.campaign_sends
    UNION
    SELECT campaign FROM {{catalog}}._hiersql.campaign_assignments
);

-- name: undo_later_returns
-- The clause that takes the returns from `history_end` on out of a log of orders.
REPLACE (
    _hiersql.get_portion_as_of(portion, loaded_portion, returns, history_end) AS portion,
    nullif(list_filter(returns, lambda step: coalesce(step['time'] < history_end, true)), []) AS returns
)

-- name: create_view
-- A view of the catalog. `definition` is its column list, if any, and its AS clause.
CREATE SCHEMA IF NOT EXISTS {{catalog}}.{{schema}};
CREATE VIEW IF NOT EXISTS {{catalog}}.{{schema}}.{{name}} {{definition}}

-- name: detach_catalog
-- Removes the catalog, and restores the search path.
USE warehouse;
DETACH DATABASE IF EXISTS {{catalog}};
