-- Storing, compiling and validating rules.

-- name: list_warehouse_rules
-- A rule for all recommenders.
SELECT action, query FROM _hiersql.warehouse_rules ORDER BY number;

-- name: replace_warehouse_rules
-- Replaces the rules for all recommenders.
DELETE FROM _hiersql.warehouse_rules;
INSERT INTO _hiersql.warehouse_rules
SELECT generate_subscripts($actions::VARCHAR[], 1), unnest($actions::VARCHAR[]), unnest($queries::VARCHAR[]);

-- name: list_installed
-- A rule of the warehouse or of the recommender that has a view, those of the warehouse first.
SELECT * FROM _hiersql.installed_rules WHERE recommender_key IN (0, $key) ORDER BY number;

-- name: list_uninstalled_recommenders
-- A recommender with rules whose views are those of format 1.
SELECT recommender_key, recommender, params
FROM _hiersql.recommenders
WHERE recommender_key NOT IN (SELECT recommender_key FROM _hiersql.installed_rules)
    AND coalesce(params ->> '$.allow[0]', params ->> '$.deny[0]', params ->> '$.boost[0]') IS NOT NULL;

-- name: install
-- Records a rule whose view exists.
INSERT INTO _hiersql.installed_rules VALUES ($key, $number, $action, $user_column, $names_only_items, $reads_items, $reads_logs);

-- name: uninstall
-- Deletes the records of a recommender's rules, and returns their numbers.
DELETE FROM _hiersql.installed_rules WHERE recommender_key = $key RETURNING number;

-- name: create_view
-- Stores rule rows as a view, so that a CTE in a caller's query cannot shadow a rule's table.
CREATE OR REPLACE VIEW _hiersql_rules.{{view}} AS {{rows}};

-- name: drop_view
-- Drops a view of rule rows.
DROP VIEW IF EXISTS _hiersql_rules.{{view}};

-- name: mark_all_users
-- Marks the stored candidates of all users of a recommender as out of date.
INSERT INTO _hiersql.outdated_users
SELECT $key, user_key, true
FROM (SELECT DISTINCT user_key FROM _hiersql.candidates WHERE recommender_key = $key)
WHERE user_key NOT IN (SELECT user_key FROM _hiersql.outdated_users WHERE recommender_key = $key)
ORDER BY user_key;

-- name: find_unnamed_groups
-- One row: the number of users whose value in `column` an allow rule does not name, and one such value.
SELECT count(*) AS user_count, min(user_attributes.{{column}}::VARCHAR) AS example_value
FROM _hiersql.user_attributes
ANTI JOIN ({{rows}}) AS rule_rows ON rule_rows.ruled_user = _hiersql.to_attribute_text(user_attributes.{{column}})
WHERE user_attributes.{{column}} IS NOT NULL;

-- name: describe_query
-- A column of a rule's query. `query` accepts only a single SELECT.
DESCRIBE SELECT * FROM query({{query}});

-- name: describe_users
-- A column of the users table.
DESCRIBE _hiersql.user_attributes;

-- name: normalize_rows
-- A rule row: a title, and the users whose user_column equals ruled_user. user_column is '' for all users, 'user_id',
-- or a column of the users table. `value` is its boost or rank.
SELECT
    {{number}}::BIGINT AS rule,
    {{action}} AS action,
    {{user_column}} AS user_column,
    {{user_value}}::VARCHAR AS ruled_user,
    {{kind}}::VARCHAR AS kind,
    {{id}}::VARCHAR AS id,
    {{hierarchy}}::VARCHAR AS hierarchy,
    CASE WHEN {{value}} IS NOT NULL THEN coalesce(
        try_cast({{value}} AS DOUBLE),
        error(concat(
            'hiersql: For id ''', {{id}}, ''' and user value ''' || nullif({{user_value}}::VARCHAR, ''),
            ''', a rule gives the ', {{value_name}}, ' ''', {{value}}, '''. Make that column a number.'
        ))
    ) END::DOUBLE AS value
FROM {{rows}}

-- name: find_invalid_row
-- The number of a rule's rows with an invalid boost or rank, and the first of them.
SELECT
    count(*) FILTER (NOT _hiersql.is_valid_rule_value(action, value)) AS invalid_count,
    min({id: id, user_value: ruled_user, value: value})
        FILTER (NOT _hiersql.is_valid_rule_value(action, value)) AS first_row,
    -- Evaluates every column of every row, which raises any error that a request could raise.
    max(hash(ruled_user, kind, id, hierarchy)) AS checksum
FROM ({{rows}});

-- name: count_unmatched_ids
-- One row: the number of distinct ids in a rule's first 100,000 rows, and of those that match no item or segment.
WITH hiersql_ids AS (
    SELECT DISTINCT kind, id FROM (FROM ({{rows}}) LIMIT 100000) WHERE id IS NOT NULL
),
hiersql_unmatched AS (
    SELECT hiersql_ids.id
    FROM hiersql_ids
    ANTI JOIN _hiersql.titles ON titles.id = hiersql_ids.id AND titles.kind = coalesce(hiersql_ids.kind, titles.kind)
)
SELECT (SELECT count(*) FROM hiersql_ids) AS id_count, count(*) AS unmatched_count, min(id) AS example_id
FROM hiersql_unmatched;

-- name: list_required_extensions
-- An extension, other than the built-in ones, that provides a function or a type in a rule's plan.
-- Binding the rule has loaded it, and disabling external access does not unload it.
WITH provided AS (
    SELECT lower(function_name) AS name, extension_name FROM duckdb_functions()
    UNION
    SELECT lower(type_name), extension_name FROM duckdb_types()
),
optional AS (
    SELECT name, min(extension_name) AS extension_name
    FROM provided
    GROUP BY name
    HAVING bool_and(extension_name IS NOT NULL AND NOT list_contains($built_in, extension_name))
)
SELECT DISTINCT optional.extension_name
FROM json_tree(json_serialize_plan($query::VARCHAR, optimize := false)) AS node
JOIN optional ON optional.name = lower(node.value ->> '$')
WHERE node.key = 'name' OR node.path LIKE '%.qname.path' OR node.fullkey LIKE '%.type_info.alias'
ORDER BY optional.extension_name;

-- name: list_scanned_tables
-- A table that a rule reads, directly or through views and macros. The plan is not optimized, so no scan is pruned.
-- The name is NULL if DuckDB cannot serialize the plan.
WITH serialized AS (SELECT json_serialize_plan($query::VARCHAR, optimize := false) AS plan)
SELECT concat(node.value ->> 'schema', '.', node.value ->> 'table') AS name
FROM serialized, json_tree(serialized.plan) AS node
WHERE node.key = 'function_data' AND (node.value ->> 'table') IS NOT NULL
UNION
SELECT NULL FROM serialized WHERE (plan ->> 'error')::BOOLEAN;

-- name: calls_volatile_function
-- Whether a query's text, or that of a view or macro that it mentions, reads the clock or calls a function such as
-- random(). The plan cannot tell, since binding replaces now() by its value.
WITH RECURSIVE definitions AS (
    SELECT lower(view_name) AS name, lower(sql) AS text FROM duckdb_views() WHERE NOT internal
    UNION ALL
    SELECT lower(function_name), lower(macro_definition) FROM duckdb_functions() WHERE macro_definition IS NOT NULL
),
texts AS (
    SELECT lower($query::VARCHAR) AS text
    UNION
    SELECT definitions.text
    FROM (SELECT DISTINCT unnest(regexp_extract_all(text, '[\pL\d_]+')) AS word FROM texts) AS words
    JOIN definitions ON definitions.name = words.word
)
SELECT count(*) > 0
FROM texts
WHERE regexp_matches(text, '\b(current_|local)(date|time|timestamp)\b')
    OR list_has_any(
        regexp_extract_all(text, '(\w+)"?\s*\(', 1),
        (SELECT list(function_name) FROM duckdb_functions() WHERE stability <> 'CONSISTENT' AND function_name <> 'error')
    );

-- name: get_bind_error
-- The message with which a query fails to bind, or NULL. A failed statement would abort the transaction.
SELECT plan ->> 'error_message'
FROM (SELECT json_serialize_plan($query::VARCHAR, optimize := false) AS plan)
WHERE (plan ->> 'error_type') IN ('catalog', 'binder', 'io');
