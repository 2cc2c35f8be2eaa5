-- Statements in PostgreSQL's dialect. sqlite.sql has their counterparts.

-- name: begin_read
-- The driver has begun the transaction.
SET TRANSACTION READ ONLY;

-- name: begin_write
-- At a higher level, a writer that waited for the table's lock would not see the rows that it must delete.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;

-- name: list_tables
-- A table or view outside the system schemas.
SELECT nspname::text, relname::text, pg_table_is_visible(pg_class.oid), relkind NOT IN ('r', 'p')
FROM pg_class
JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
ORDER BY NOT pg_table_is_visible(pg_class.oid), nspname, relname;

-- name: describe
-- The columns of a relation, without rows.
SELECT * FROM {{relation}} AS source LIMIT 0

-- name: list_result_types
-- A column of a relation, with its type or that of its elements. The relation is not scanned.
SELECT
    coalesce(elements.typname, types.typname)::text AS type_name,
    elements.oid IS NOT NULL AS is_array,
    coalesce(elements.typcategory, types.typcategory) = 'C'
        OR coalesce(elements.typname, types.typname) = 'record' AS is_record
FROM (VALUES (1)) AS one_row
LEFT JOIN (SELECT * FROM {{relation}} AS source ({{columns}}) LIMIT 0) AS no_rows ON true
CROSS JOIN unnest(ARRAY[{{types}}]::oid[]) WITH ORDINALITY AS columns (type_oid, column_index)
JOIN pg_type AS types ON types.oid = columns.type_oid
LEFT JOIN pg_type AS elements ON elements.typarray = types.oid
ORDER BY columns.column_index;

-- name: read_rows
-- A row of a relation, encoded.
SELECT {{expressions}} FROM {{relation}} AS source ({{columns}})

-- name: encode_text
-- The driver returns enums and the types of extensions as opaque bytes.
{{column}}::text

-- name: encode_money
-- The text of money depends on the locale.
{{column}}::numeric::text

-- name: encode_json
-- A record, or an array of records.
to_json({{column}})::text

-- name: encode_array
-- The driver flattens an array of several dimensions.
to_json({{column}}::text[])::text

-- name: encode_time
-- The driver overflows on infinite values, so these two dates stand for them.
CASE {{column}} WHEN 'infinity' THEN '200000-01-01' WHEN '-infinity' THEN '4713-01-01 BC' ELSE {{column}} END

-- name: lock_table
-- Excludes other writers, and no reader.
LOCK TABLE {{table}} IN EXCLUSIVE MODE;

-- name: list_columns
-- A column of a table, with the cast to its type. That has no length, since an explicit cast truncates silently.
SELECT attname::text, '::' || format_type(atttypid, -1)
FROM pg_attribute
WHERE attrelid = format('%I.%I', $1::text, $2::text)::regclass AND attnum > 0 AND NOT attisdropped;

-- name: delete_rows
-- TRUNCATE would block readers, and show an empty table to those with an older snapshot.
DELETE FROM {{table}};

-- name: insert_rows
-- The uploaded rows, in the table's types.
INSERT INTO {{table}} ({{columns}}) SELECT {{expressions}} FROM pg_temp.hiersql_new_rows;

-- name: drop_table
-- Drops the staging table.
DROP TABLE {{table}};

-- name: create_table
-- The uploaded rows, as a new table.
CREATE TABLE {{table}} AS SELECT {{expressions}} FROM pg_temp.hiersql_new_rows;
