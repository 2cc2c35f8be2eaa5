-- Opening a source, and reading it as a small table.

-- name: describe
-- A column of a source, with its type.
SELECT column_name AS name, column_type AS type FROM (DESCRIBE SELECT * FROM {{relation}});

-- name: unwrap_json_records
-- An element of the array at `pointer` in one of `documents`. A document without that array is a malformed row.
(
    SELECT unnest(if(json_type(json, {{pointer}}) = 'ARRAY', json_extract(json -> {{pointer}}, '$[*]'), ['null'::JSON])) AS json
    FROM {{documents}}
)

-- name: list_json_keys
-- A key of the objects in a JSON file.
WITH key_lists AS (SELECT DISTINCT json_keys(json) AS names FROM {{objects}})
SELECT name
FROM key_lists, unnest(names) WITH ORDINALITY AS keys (name, key_index)
GROUP BY name
ORDER BY min(key_index), name;

-- name: find_malformed_rows
-- A record of the last staged text file that does not split into its columns, with its byte offset.
SELECT
    min(line_byte_position) AS byte_offset,
    bool_or(rejects.error_type = 'UNQUOTED VALUE') AS has_open_quote,
    min(rejects.error_type::VARCHAR) AS error_type,
    trim(any_value(csv_line), chr(10)) AS text
FROM temp.reject_errors AS rejects
GROUP BY line
ORDER BY line;

-- name: unguard_field
-- A field of delimited text without the apostrophe of the formula guard. The prefix test skips the patterns for most rows.
CASE
    WHEN NOT starts_with({{field}}, '''') THEN {{field}}
    WHEN regexp_matches({{field}}, {{formula_pattern}}) AND NOT regexp_matches({{field}}, {{number_pattern}})
        THEN {{field}}[2:]
    ELSE {{field}}
END

-- name: mark_rounded_ids
-- Rejects the staged rows whose id is one of $ids, which are numbers that lost digits in their source.
UPDATE staged
SET row_status = concat('the ', $role_name, ' ''', {{role}}, ''' was rounded as a number; export ids as text')
WHERE {{role}} IN (SELECT unnest($ids)) AND row_status IS NULL;

-- name: read_valid_rows
-- A valid staged row, in source order.
SELECT {{columns}} FROM staged WHERE row_status IS NULL ORDER BY rowid;

-- name: create_file_table
-- The valid staged rows under the file's name, which a user's query reads instead of the file.
CREATE OR REPLACE TEMP TABLE {{name}} AS
{{union_prefix}}
SELECT {{columns}} FROM staged WHERE row_status IS NULL;

-- name: create_file_view
-- A view under a file's name, which a user's query reads instead of the file.
CREATE OR REPLACE TEMP VIEW {{name}} AS FROM {{relation}};

-- name: infer_text_type
-- The lossless type of a staged text column. 007, 20-digit numbers, and 1.1 together with 1.10 stay VARCHAR.
WITH fields AS (
    SELECT DISTINCT {{column}} AS field FROM staged WHERE row_status IS NULL AND NOT is_missing({{column}})
)
SELECT CASE
    WHEN count(*) = 0 THEN 'VARCHAR'
    WHEN bool_and(regexp_full_match(field, '0|-?[1-9]\d{0,17}')) THEN 'BIGINT'
    WHEN bool_and(regexp_full_match(field, '(0|-?[1-9]\d{0,14})\.0')) THEN 'BIGINT'
    WHEN bool_and(regexp_full_match(field, '-?(0|[1-9]\d{0,14})(\.\d{1,20})?(e-\d+)?'))
        AND count(DISTINCT try_cast(field AS DOUBLE)) = count(DISTINCT regexp_replace(field, '\.0+$', '')) THEN 'DOUBLE'
    WHEN bool_and(regexp_full_match(field, '\d{4}-\d\d-\d\d') AND try_cast(field AS DATE) IS NOT NULL) THEN 'DATE'
    WHEN bool_and(field LIKE '____-__-__%' AND try_parse_time(field) IS NOT NULL) THEN 'TIMESTAMP'
    WHEN bool_and(lower(field) IN ('true', 'false')) THEN 'BOOLEAN'
    ELSE 'VARCHAR'
END
FROM fields;
