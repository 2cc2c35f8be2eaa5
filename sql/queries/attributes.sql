-- Merging staged rows into the items and users tables.

-- name: mark_footers
-- Rejects the last rows if they have only a phrase or a caption where all earlier rows have a plain id.
UPDATE staged
SET row_status = 'a footer'
WHERE row_status IS NULL AND rowid IN (
    WITH valid AS (
        SELECT
            rowid AS row_index,
            regexp_matches({{role}}, '\s|^#|:$') AS is_phrase,
            suffix({{role}}, ':') OR coalesce({{columns}}) IS NULL AS is_bare
        FROM staged
        WHERE row_status IS NULL
    )
    SELECT row_index
    FROM valid
    WHERE is_phrase
        AND is_bare
        AND (SELECT max(row_index) FILTER (NOT is_phrase) < min(row_index) FILTER (is_phrase) FROM valid)
);

-- name: mark_duplicate_ids
-- Marks each later row of an id: as a duplicate if it equals the first, and as rejected otherwise.
UPDATE staged
SET row_status = if(
    repeats.is_equal, 'duplicate', concat('the ', $role_name, ' ''', repeats.id, ''' is listed before with other values')
)
FROM (
    SELECT
        rowid AS row_index,
        {{role}} AS id,
        row({{columns}}) IS NOT DISTINCT FROM first(row({{columns}})) OVER same_id AS is_equal
    FROM staged
    WHERE row_status IS NULL AND {{role}} IN (SELECT {{role}} FROM staged GROUP BY ALL HAVING count(*) > 1)
    WINDOW same_id AS (PARTITION BY {{role}} ORDER BY rowid)
    QUALIFY row_number() OVER same_id > 1
) AS repeats
WHERE staged.rowid = repeats.row_index;

-- name: mark_listed_items
-- Marks the staged items as listed. Their labels override those from interactions.
-- The rows are ordered for the reason in `loads/update_labels`.
UPDATE _hiersql.item_keys AS items
SET
    listed = true,
    label = coalesce(incoming.label, items.label),
    labelled_at = if(incoming.label IS NULL, items.labelled_at, 'infinity')
FROM (SELECT item, nfc_normalize(label) AS label, row_status FROM staged ORDER BY item) AS incoming
WHERE incoming.item = items.item_id
    AND incoming.row_status IS NULL
    AND (
        NOT items.listed
        OR (
            incoming.label IS NOT NULL
            AND (incoming.label, 'infinity'::TIMESTAMP) IS DISTINCT FROM (items.label, items.labelled_at)
        )
    );

-- name: count_values
-- The one row with the number of non-NULL values in each column of a table.
SELECT count(COLUMNS(*)) FROM {{table}};

-- name: merge
-- A stored or staged row, joined by id. Columns that the source lacks keep their stored values.
CREATE OR REPLACE TEMP TABLE merged_attributes AS
SELECT coalesce(incoming.{{role}}, stored.{{id_column}}) AS {{id_column}} {{columns}}
FROM {{table}} AS stored
FULL JOIN (SELECT *, true AS is_present FROM staged WHERE row_status IS NULL) AS incoming
    ON incoming.{{role}} = stored.{{id_column}};

-- name: replace_table
-- Replaces the stored table with the merged rows.
CREATE OR REPLACE TABLE {{table}} AS SELECT * FROM merged_attributes ORDER BY 1;
