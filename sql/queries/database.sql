-- The format version, the installed objects, and copying a database.

-- name: read_format
-- One row: the file's format version and the digest of its installed views and macros.
SELECT format_version, definitions FROM _hiersql.format;

-- name: write_format
-- Records the format version and the digest of the installed views and macros.
UPDATE _hiersql.format SET format_version = $version, definitions = $definitions;

-- name: stage_public_objects
-- One row per table, view or macro of the main schema whose name is in $views or $macros.
CREATE OR REPLACE TEMP TABLE public_objects AS
WITH objects AS (
    SELECT database_name, schema_name, table_name AS name, 'table' AS kind, comment FROM duckdb_tables()
    UNION ALL
    SELECT database_name, schema_name, view_name, 'view', comment FROM duckdb_views() WHERE NOT internal
    UNION ALL
    SELECT database_name, schema_name, function_name, 'macro', comment FROM duckdb_functions() WHERE $macros <> []
)
SELECT DISTINCT name, kind, comment
FROM objects
WHERE database_name = current_database()
    AND schema_name = 'main'
    AND list_contains(if(kind = 'macro', $macros, $views), lower(name));

-- name: find_name_conflicts
-- One row per object in `public_objects` that hiersql did not install.
SELECT * FROM public_objects EXCEPT SELECT * FROM _hiersql.installed ORDER BY ALL;

-- name: record_installed
-- Records the public objects as installed by hiersql.
DELETE FROM _hiersql.installed WHERE (name, kind) IN (SELECT name, kind FROM public_objects);
INSERT INTO _hiersql.installed SELECT * FROM public_objects;

-- name: list_tables
-- One row per table, with its stored columns and self-referencing foreign keys. Referenced tables come first.
WITH tables AS (
    SELECT table_oid, schema_name AS schema, table_name AS name, list(column_name ORDER BY column_index) AS columns
    FROM duckdb_columns()
    SEMI JOIN duckdb_tables() USING (table_oid)
    WHERE database_name = coalesce($database, current_database()) AND NOT is_generated
    GROUP BY ALL
),
foreign_keys AS (
    SELECT
        table_oid,
        list({'child_columns': constraint_column_names, 'parent_columns': referenced_column_names}) AS self_references
    FROM duckdb_constraints()
    WHERE lower(referenced_table) = lower(table_name)
    GROUP BY table_oid
)
SELECT schema, name, columns, self_references FROM tables LEFT JOIN foreign_keys USING (table_oid) ORDER BY table_oid;

-- name: copy_schema
-- Copies every table, view, macro, type, sequence, index and comment to a new database, without rows.
COPY FROM DATABASE {{source}} TO {{copy}} (SCHEMA);

-- name: list_initialized_tables
-- One row per table that has rows in the attached empty warehouse. Copying the others too takes 15 ms.
SELECT table_name AS name FROM duckdb_tables() WHERE database_name = 'empty' AND estimated_size > 0;

-- name: copy_initial_rows
INSERT INTO _hiersql.{{table}} FROM empty._hiersql.{{table}};

-- name: copy_rows
-- Copies the rows that meet the condition to the same table in another database.
INSERT INTO {{copy}}.{{table}} ({{columns}}) SELECT {{columns}} FROM {{table}} WHERE {{condition}} {{order}};

-- name: copy_missing_rows
-- Copies the rows that meet the condition and are missing from the copy. Returns their count.
INSERT INTO {{copy}}.{{table}} ({{columns}})
SELECT {{columns}} FROM {{table}} WHERE {{condition}} EXCEPT ALL SELECT {{columns}} FROM {{copy}}.{{table}};

-- name: read_scorer_trees
-- One row per recommender: its serialized scorer in format 1.
SELECT recommender_key, fields FROM _hiersql.recommenders;

-- name: write_scorer_tree
-- Stores a converted scorer. It uses the column names of format 2, even if later formats rename them.
UPDATE _hiersql.recommenders SET fields = $fields WHERE recommender_key = $key;

-- name: list_private_macros
-- One row per macro of the schema `_hiersql`.
SELECT DISTINCT function_name AS name, function_type = 'table_macro' AS is_table_macro
FROM duckdb_functions()
WHERE database_name = current_database() AND schema_name = '_hiersql';

-- name: drop_private_macro
DROP {{object_type}} _hiersql.{{name}};
