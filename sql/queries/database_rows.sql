-- Decoding the rows that were downloaded from PostgreSQL. postgres.sql has the encodings.

-- name: decode_time
-- A date or timestamp, with the infinite values restored.
CASE
    WHEN {{column}} > '199999-01-01' THEN 'infinity'
    WHEN {{column}} < '4712-01-01 (BC)' THEN '-infinity'
    ELSE {{column}}
END

-- name: has_nested_arrays
-- Whether a column has an array of several dimensions. Such a column stays JSON.
SELECT bool_or(starts_with({{column}}, '[[')) FROM database_rows;

-- name: decode_array
-- A list from a JSON array of strings.
from_json({{column}}, '["VARCHAR"]')::{{element_type}}[]
