-- Linking the staged variants of an items table to the rows of their products.

-- name: has_unlabelled_rows
-- The one row that says whether a staged item has no label.
SELECT EXISTS (FROM staged WHERE label IS NULL AND coalesce(row_status, 'no item') = 'no item');

-- name: find_by_shared_key
-- A row without a label, with the row of its product: the one row of the same key that has a label.
-- The table is empty unless each key has exactly one such row.
CREATE OR REPLACE TEMP TABLE variants AS
WITH keyed AS (
    SELECT
        rowid AS row_index,
        {{key}} IS NOT NULL AND count(label) OVER same_key = 1 AS has_product,
        min(rowid) FILTER (label IS NOT NULL) OVER same_key AS product_index
    FROM staged
    WHERE coalesce(row_status, 'no item') = 'no item'
    WINDOW same_key AS (PARTITION BY {{key}})
)
SELECT row_index, product_index FROM keyed WHERE row_index <> product_index AND (SELECT bool_and(has_product) FROM keyed);

-- The one row with their number.
SELECT count(*) FROM variants;

-- name: find_by_parent
-- A row that names a top-level row as its parent, by one of that row's keys or as `id:KEY`, with the parent's row.
CREATE OR REPLACE TEMP TABLE variants AS
SELECT staged.rowid AS row_index, min(products.row_index) AS product_index
FROM staged
JOIN (SELECT rowid AS row_index, unnest([{{keys}}]) AS key FROM staged WHERE {{parent}} IS NULL) AS products
    ON products.key = regexp_replace(staged.{{parent}}::VARCHAR, '^id:|\.0$', '')
WHERE staged.row_status IS NULL
GROUP BY staged.rowid;

-- The one row with their number.
SELECT count(*) FROM variants;

-- name: inherit_columns
-- Copies columns from each product's row to its variants.
UPDATE staged
SET {{assignments}}
FROM variants JOIN staged AS products ON products.rowid = variants.product_index
WHERE staged.rowid = variants.row_index;

-- name: mark_continuation_rows
-- Marks as duplicates the variants that are no items of their own: those with their product's id, and those without
-- an id that lack a value which every item has, such as the row of a further image.
UPDATE staged
SET row_status = 'duplicate'
FROM variants JOIN staged AS products ON products.rowid = variants.product_index
WHERE staged.rowid = variants.row_index
    AND products.row_status IS NULL
    AND (staged.item = products.item OR (staged.item IS NULL AND ({{lacks_value}})));
