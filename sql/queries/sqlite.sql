-- Statements in SQLite's dialect. postgres.sql has their counterparts.

-- name: begin_read
-- The file is opened read-only. A writer's lock is awaited for up to 5 seconds.
PRAGMA busy_timeout = 5000;

-- name: begin_write
-- The driver has begun a deferred transaction, which would fail instead of waiting for another writer.
PRAGMA busy_timeout = 5000;
COMMIT;
BEGIN IMMEDIATE;

-- name: list_tables
-- A table or view, other than SQLite's own.
SELECT 'main', name, true, type = 'view'
FROM sqlite_schema
WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'
ORDER BY name;

-- name: describe
-- The columns of a relation, without rows.
SELECT * FROM {{relation}} LIMIT 0;

-- name: read_rows
-- A row of a relation, as text. The driver infers types from the first batch, so a row of empty texts comes first.
WITH hiersql_source ({{columns}}) AS (SELECT * FROM {{relation}})
SELECT {{empty_texts}}
UNION ALL
SELECT {{expressions}} FROM hiersql_source;

-- name: encode_text
-- A value of any storage class. 7.0 becomes 7, which SQLite holds equal to it. From 2^53 on a float gets an exponent,
-- which marks it as rounded if it is an id.
CASE typeof({{column}})
    WHEN 'real' THEN CASE
        WHEN abs({{column}}) >= 9007199254740992 THEN printf('%!.16e', {{column}})
        WHEN {{column}} = CAST({{column}} AS INTEGER) THEN CAST({{column}} AS INTEGER)
        ELSE quote({{column}})
    END
    WHEN 'blob' THEN lower(hex({{column}}))
    ELSE {{column}}
END

-- name: list_columns
-- A column of a table, with an empty cast, since SQLite converts values by the column's affinity.
SELECT name, '' FROM pragma_table_info(?2, ?1);

-- name: delete_rows
-- Keeps the table's indexes, triggers and views.
DELETE FROM {{table}};

-- name: insert_rows
-- The uploaded rows.
INSERT INTO {{table}} ({{columns}}) SELECT {{expressions}} FROM temp.hiersql_new_rows;

-- name: drop_table
-- Drops the staging table.
DROP TABLE {{table}};

-- name: create_table
-- The uploaded rows, as a new table.
CREATE TABLE {{table}} AS SELECT {{expressions}} FROM temp.hiersql_new_rows;
