-- Staging a hierarchy's edges.

-- name: list_item_columns
-- A column of the items table.
SELECT column_name FROM (DESCRIBE _hiersql.item_attributes);

-- name: stage_item_rows
-- An item, listed or delisted, with the values of its level columns and of its order columns.
CREATE OR REPLACE TEMP TABLE staged_hierarchy_rows AS
SELECT item_id AS child, {{fields}} AS fields, {{order_values}} AS order_values
FROM _hiersql.item_attributes
UNION ALL
SELECT
    item_id,
    [attributes[name] FOR name IN $level_keys::VARCHAR[]],
    [attributes[name] FOR name IN $order_keys::VARCHAR[]]
FROM _hiersql.delisted_items;

-- name: stage_file_rows
-- A stored row of a hierarchy's file, with its own order values or those of its item.
-- Beside the rows of an edge list, a row with one cell holds an item's category.
CREATE OR REPLACE TEMP TABLE {{table}} AS
WITH item_order AS (
    SELECT item_id, {{order_values}} AS order_values FROM _hiersql.item_attributes
    UNION ALL
    SELECT item_id, [attributes[name] FOR name IN $order_keys::VARCHAR[]] FROM _hiersql.delisted_items
)
SELECT
    file_rows.child,
    file_rows.cells AS fields,
    file_rows.order_cells || coalesce(item_order.order_values, []) AS order_values
FROM _hiersql.hierarchy_rows AS file_rows
LEFT JOIN item_order
    ON item_order.item_id = file_rows.child AND NOT ($is_edge_list AND file_rows.cells[2] = 'segment')
WHERE file_rows.hierarchy = $name AND (NOT $has_edge_rows OR (len(file_rows.cells) > 1) = $is_edge_list);

-- name: stage_path_edges
-- An edge of a path: from an item to its deepest segment, or from a segment to its parent.
CREATE OR REPLACE TEMP TABLE staged_edges AS
WITH paths AS MATERIALIZED (
    SELECT
        fields,
        list_filter(fields, lambda field: field IS NOT NULL) AS names,
        list_transform(names, lambda name: replace(replace(name, '\', '\\'), '/', '\/')) AS escaped_names,
        list_filter(range(1, len(fields) + 1), lambda depth: fields[depth] IS NOT NULL) AS depths
    FROM (SELECT DISTINCT fields FROM staged_hierarchy_rows)
),
leaves AS (
    SELECT
        fields,
        {'id': array_to_string(escaped_names, '/'), 'skipped': (depths[-1] - len(names))::INTEGER} AS segment,
        array_to_string(names, ' / ') AS label,
        $levels[depths[-1]] AS level
    FROM paths
    WHERE len(names) > 0
),
prefixes AS (
    SELECT DISTINCT names[:length] AS names, escaped_names[:length] AS escaped_names, depths[:length] AS depths
    FROM (SELECT names, escaped_names, depths, unnest(range(2, len(names) + 1)) AS length FROM paths)
)
SELECT child AS item_id, NULL AS child, segment AS parent, label, level, order_values
FROM staged_hierarchy_rows
JOIN leaves USING (fields)
UNION ALL
SELECT
    NULL,
    {'id': array_to_string(escaped_names, '/'), 'skipped': (depths[-1] - len(names))::INTEGER},
    {'id': array_to_string(escaped_names[:-2], '/'), 'skipped': (depths[-2] - len(names) + 1)::INTEGER},
    array_to_string(names[:-2], ' / '),
    $levels[depths[-2]],
    []
FROM prefixes;

-- name: link_parent_items
-- Reads the segments of a one-level path as references to items, by id or SKU. Such an item joins its segment and
-- gives it its label. The references 0 and -1 mean no parent, unless an item has that id.
CREATE OR REPLACE TEMP TABLE parent_items AS
WITH item_references AS (
    SELECT item_id, item_id AS reference, 1 AS priority FROM _hiersql.item_keys WHERE listed
    UNION ALL
    SELECT item_id, item_id, 1 FROM _hiersql.delisted_items
    UNION ALL
    SELECT item_id, 'id:' || item_id, 2 FROM _hiersql.item_keys
    UNION ALL
    SELECT item_id, unnest({{skus}}), 3 FROM _hiersql.item_attributes
)
SELECT segments.parent, segments.level, items.item_id, coalesce(items.label, segments.label) AS label
FROM (SELECT DISTINCT parent, label, level FROM staged_edges) AS segments
JOIN item_references ON item_references.reference = segments.label
JOIN _hiersql.item_keys AS items USING (item_id)
QUALIFY row_number() OVER (PARTITION BY segments.parent ORDER BY priority, items.item_id) = 1;

DELETE FROM staged_edges WHERE label IN ('0', '-1') AND parent NOT IN (SELECT parent FROM parent_items);

UPDATE staged_edges SET label = parent_items.label FROM parent_items WHERE staged_edges.parent = parent_items.parent;

INSERT INTO staged_edges
SELECT item_id, NULL, parent, label, level, []
FROM parent_items
ANTI JOIN staged_edges USING (item_id);

-- name: stage_attribute_edges
-- An edge from an item to one value of its attribute.
CREATE OR REPLACE TEMP TABLE staged_edges AS
SELECT
    child AS item_id,
    NULL::STRUCT(id VARCHAR, skipped INTEGER) AS child,
    {'id': value, 'skipped': 0} AS parent,
    value AS label,
    $level AS level,
    order_values
FROM staged_item_values;

-- name: stage_explicit_edges
-- An edge of an edge list. `fields` is [parent, child_kind, level, child_label, child_level].
CREATE OR REPLACE TEMP TABLE listed_segments AS
SELECT child AS segment_id, min(fields[4]) AS label, min(fields[5]) AS level
FROM staged_edge_rows
WHERE fields[2] = 'segment'
GROUP BY child;

CREATE OR REPLACE TEMP TABLE staged_edges AS
SELECT
    CASE WHEN edges.fields[2] = 'item' THEN edges.child END AS item_id,
    CASE WHEN edges.fields[2] = 'segment' THEN {'id': edges.child, 'skipped': 0} END AS child,
    {'id': edges.fields[1], 'skipped': 0} AS parent,
    coalesce(parents.label, edges.fields[1]) AS label,
    coalesce(parents.level, edges.fields[3]) AS level,
    edges.order_values
FROM staged_edge_rows AS edges
LEFT JOIN listed_segments AS parents ON parents.segment_id = edges.fields[1]
WHERE edges.fields[1] IS NOT NULL;

-- name: attach_items
-- An edge from an item to a segment that its category column names: by id, or else by a label that is unique.
CREATE OR REPLACE TEMP TABLE segment_references AS
WITH segments AS MATERIALIZED (
    FROM listed_segments
    UNION ALL
    SELECT DISTINCT parent.id, parent.id, NULL
    FROM staged_edges
    WHERE parent.id NOT IN (SELECT segment_id FROM listed_segments)
)
SELECT segment_id AS value, * FROM segments
UNION ALL
SELECT label, * FROM segments
WHERE label NOT IN (SELECT segment_id FROM segments)
QUALIFY count(*) OVER (PARTITION BY label) = 1;

INSERT INTO staged_edges
SELECT child, NULL, {'id': segment_id, 'skipped': 0}, coalesce(label, segment_id), level, order_values
FROM staged_item_values
JOIN segment_references USING (value);

-- name: count_unknown_categories
-- The one row that counts the items with a category that the edge list lacks.
SELECT
    count(DISTINCT child) AS item_count,
    count(*) / (SELECT count(*) FROM staged_item_values) AS share,
    list(DISTINCT value ORDER BY value)[:3] AS examples
FROM staged_item_values
ANTI JOIN segment_references USING (value);

-- name: list_segment_edges
-- An edge between two segments.
SELECT DISTINCT child.id AS child, parent.id AS parent FROM staged_edges WHERE child IS NOT NULL ORDER BY ALL;
