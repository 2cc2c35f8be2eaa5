-- Staging a source's rows, and setting their status.

-- name: sample_columns
-- One of the first rows of a source, as text. A missing value is NULL. Longer text is no value of any role.
SELECT CASE WHEN NOT is_missing(COLUMNS(*)) THEN left(trim_whitespace(COLUMNS(*)), 80) END AS "\0"
FROM (SELECT {{fields}} FROM {{relation}} AS source ({{source_columns}}) LIMIT $row_count);

-- name: is_constant_per_item
-- The one row that says whether a column varies between the items in a source's first rows, but within none of them.
-- It is NULL if the rows are too few to tell, and the source may have more.
WITH first_rows AS MATERIALIZED (
    SELECT {{user}} AS "user", {{item}} AS item, {{column}}::VARCHAR AS field
    FROM {{relation}} AS source ({{source_columns}})
    LIMIT $row_count
),
item_values AS MATERIALIZED (
    SELECT count(DISTINCT "user") AS user_count, min(field) AS min_value, max(field) AS max_value
    FROM first_rows
    WHERE NOT is_missing(field)
    GROUP BY item
),
value_shares AS (SELECT count(*) / sum(count(*)) OVER () AS share FROM item_values GROUP BY min_value)
SELECT CASE
    WHEN bool_or(min_value <> max_value) THEN false
    WHEN sum(user_count - 1) * (SELECT 1 - sum(share * share) FROM value_shares) >= $min_disagreements THEN true
    WHEN (SELECT count(*) FROM first_rows) < $row_count THEN false
END
FROM item_values;

-- name: stage_rows
-- A row of a source, in source order. This is the only full pass over the source.
-- `row_status` is NULL for a valid row; blank, anonymous, guest, returns, duplicate or erased; or why it is rejected.
DROP TABLE IF EXISTS temp.reject_errors;
DROP TABLE IF EXISTS temp.reject_scans;

CREATE OR REPLACE TEMP TABLE staged AS
WITH parsed AS (
    SELECT
        {{expressions}},
        CASE
            WHEN {{is_repeated_header}} THEN 'blank'
            -- An empty row, or a horizontal rule. The test of one field spares most rows the pattern.
            WHEN {{first_text}} IS NULL OR {{first_text}} < '!' OR ascii({{first_text}}) IN (42, 45, 61, 95, 8211, 8212)
                THEN CASE
                    WHEN regexp_full_match(trim_whitespace(concat({{source_texts}})), '[-=_*–— \x1a]*') THEN 'blank'
                END
        END AS row_status
    FROM {{relation}} AS source ({{source_columns}})
)
SELECT * {{replace_clause}} FROM parsed;

-- name: create_valid_rows_macro
-- A valid staged row, with NULL in the roles that its source lacks.
-- `staged` has no column for those, since storing a NULL costs nearly as much as storing a value.
CREATE OR REPLACE TEMP MACRO valid_rows() AS TABLE
SELECT rowid AS row_index, * FROM staged WHERE row_status IS NULL
UNION ALL BY NAME
SELECT
    NULL::DOUBLE AS portion, NULL::TIMESTAMP AS time, NULL::VARCHAR AS event, NULL::VARCHAR AS label,
    NULL::VARCHAR AS basket, NULL::DOUBLE AS quantity, NULL::DOUBLE AS price
WHERE false;

-- name: normalize_ids
-- Trims ids, and removes the `.0` from a column that was converted to floats, once per distinct id.
-- Any id but a user's, which callers look up verbatim, gets Unicode's composed form, like the attributes.
-- Rejects the rows whose id lost digits in such a conversion.
-- With $skips_plain_ids, the table omits the ids that none of this changes, and that mark no missing value.
CREATE OR REPLACE TEMP TABLE {{id_variants}} AS
WITH raw_ids AS NOT MATERIALIZED (
    SELECT {{role}} AS raw_id, $skips_plain_ids AND is_plain_id({{role}}) AS is_skipped FROM staged WHERE row_status IS NULL
),
trimmed_ids AS (
    SELECT raw_id, nullif(nullif(CASE WHEN $is_untyped THEN trim_whitespace(raw_id) ELSE raw_id END, ''), '\N') AS id
    FROM (SELECT DISTINCT raw_id FROM raw_ids WHERE NOT is_skipped)
),
column_format AS (
    SELECT
        $is_float_type OR (
            bool_and(regexp_full_match(id, '-?\d+\.0+|nan|NaN|NULL|null|None|<NA>|#?N/A')) AND bool_or(id LIKE '%0')
            AND NOT EXISTS (FROM raw_ids WHERE is_skipped)
        ) AS is_float
    FROM trimmed_ids
)
SELECT
    raw_id,
    CASE
        WHEN NOT is_float THEN if($role_name = 'user', id, nfc_normalize(id))
        WHEN lower(id) <> 'nan' THEN regexp_replace(id, '\.0+$', '')
    END AS normalized_id,
    regexp_full_match(id, '\d([.,]\d+)?[eE]\+\d\d')
        OR (is_float AND lower(id) <> 'nan' AND abs(try_cast(id AS DOUBLE)) >= $exact_integer_bound) AS is_rounded
FROM trimmed_ids, column_format;

UPDATE staged
SET
    {{role}} = variants.normalized_id,
    row_status = CASE WHEN variants.is_rounded
        THEN concat('the ', $role_name, ' ''', variants.raw_id, ''' was rounded as a number; export ids as text')
    END
FROM (FROM {{id_variants}} WHERE raw_id IS DISTINCT FROM normalized_id OR is_rounded) AS variants
WHERE staged.{{role}} = variants.raw_id AND staged.row_status IS NULL;

-- name: count_placeholder_users
-- A staged user among $ids or $lowercase_ids, with their number of rows and the totals of the source.
SELECT
    "user" AS user_id,
    count(*) AS row_count,
    (SELECT count(*) FROM staged) AS total_row_count,
    (SELECT count(normalized_id) FROM user_id_variants) AS user_count
FROM staged
SEMI JOIN (
    FROM user_id_variants
    WHERE list_contains($ids, normalized_id) OR list_contains($lowercase_ids::VARCHAR[], lower(normalized_id))
) AS placeholders ON placeholders.normalized_id = staged."user"
GROUP BY user_id
ORDER BY user_id;

-- name: clear_users
-- Removes the user from the rows whose user is one of $ids.
UPDATE staged SET "user" = NULL WHERE list_contains($ids, "user");

-- name: are_labels_consistent
-- The one row that says whether nearly all items with several labeled rows have one label. NULL without such items.
SELECT avg(has_one_label::INTEGER) >= 0.9
FROM (SELECT min(label) = max(label) AS has_one_label FROM staged GROUP BY item HAVING count(label) > 1);

-- name: drop_labels
-- Removes the staged labels.
ALTER TABLE staged DROP COLUMN label;

-- name: mark_totals
-- Rejects the last row above any blank rows and footers if it is labeled as a total.
UPDATE staged
SET row_status = 'a totals line'
WHERE rowid = (SELECT max(rowid) FROM staged WHERE coalesce(row_status, '') NOT IN ('blank', 'a footer'))
    AND regexp_full_match(lower({{role}}), '(grand |sub)?totals?:?|sum:?|summe|gesamt');

-- name: mark_missing
-- Sets the status of the valid rows that have no value for a role.
UPDATE staged SET row_status = $status WHERE {{role}} IS NULL AND row_status IS NULL;

-- name: mark_returns
-- Leaves out the rows with a negative quantity, for a reader that does not store returns.
UPDATE staged SET row_status = 'returns' WHERE quantity < 0 AND row_status IS NULL;

-- name: infer_column_format
-- The one row that says which locale format all values of a staged text column have, with examples of each date order.
WITH fields AS (
    SELECT field, regexp_extract(field, '^(\d\d?)[./-](\d\d?)[./-]\d{4}$', ['part1', 'part2']) AS parts
    FROM (SELECT DISTINCT {{column}} AS field FROM staged WHERE row_status IS NULL)
    WHERE NOT is_missing(field)
),
date_parts AS (SELECT field, try_cast(parts.part1 AS INT) AS part1, try_cast(parts.part2 AS INT) AS part2 FROM fields)
SELECT
    bool_and(coalesce(least(part1, part2) BETWEEN 1 AND 12 AND greatest(part1, part2) <= 31, false)) AS has_numeric_dates,
    bool_and(parse_unambiguous_date(field) IS NOT NULL) AS has_unambiguous_dates,
    min(field) FILTER (part1 > 12) AS day_first_example,
    min(field) FILTER (part2 > 12) AS month_first_example,
    min(field) FILTER (part1 <> part2) AS ambiguous_example,
    bool_and(regexp_full_match(field, '-?(0|[1-9]\d{0,14})(,\d{1,9})?'))
        AND bool_or(regexp_matches(field, ',(\d\d?|\d{4,})$')) AS has_decimal_commas
FROM date_parts;

-- name: normalize_column
-- Rewrites a staged column's dates as ISO 8601, or its decimal commas as points.
-- $source_format is decimal_comma, unambiguous_date or a strptime pattern.
UPDATE staged
SET {{column}} = coalesce(
    CASE $source_format
        WHEN 'decimal_comma' THEN replace({{column}}, ',', '.')
        WHEN 'unambiguous_date' THEN parse_unambiguous_date({{column}})::VARCHAR
        ELSE try_strptime(translate({{column}}, './', '--'), $source_format::VARCHAR)::DATE::VARCHAR
    END,
    {{column}}
);

-- name: count_by_status
-- A row status, with its number of staged rows.
SELECT 'loaded' AS status, count(*) AS row_count FROM staged WHERE row_status IS NULL
UNION ALL
SELECT
    CASE
        WHEN row_status = 'guest' THEN 'anonymous'
        WHEN row_status IN ('blank', 'anonymous', 'returns', 'duplicate', 'erased') THEN row_status
        ELSE 'rejected'
    END AS status,
    count(*)
FROM staged
WHERE row_status IS NOT NULL
GROUP BY 1;

-- name: list_bad_rows
-- A rejected row, with its 0-based index among the staged rows.
SELECT
    rowid - (SELECT min(rowid) FROM staged) AS row_index,
    row_status AS reason,
    concat_ws(',', *COLUMNS(lambda name: name NOT IN ('row_status', 'rowid'))) AS text
FROM (SELECT rowid, COLUMNS(*)::VARCHAR FROM staged)
WHERE row_status NOT IN ('blank', 'anonymous', 'guest', 'returns', 'duplicate', 'erased')
ORDER BY rowid
LIMIT $max_rows;
