-- Defining a hierarchy, and its targets' defaults.

-- name: list_definitions
-- A hierarchy and its stored definition.
SELECT hierarchy, definition::VARCHAR AS definition, cell_format::VARCHAR AS cell_format
FROM _hiersql.hierarchies
ORDER BY hierarchy;

-- name: insert_definition
-- Stores a hierarchy's definition.
INSERT INTO _hiersql.hierarchies VALUES ($name, $definition, $mixed, $ordered, NULL);

-- name: set_cell_format
-- Stores how a hierarchy's cells are read.
UPDATE _hiersql.hierarchies SET cell_format = $cell_format WHERE hierarchy = $name;

-- name: delete_definition
-- Deletes a hierarchy's definition and the stored rows of its file.
DELETE FROM _hiersql.hierarchies WHERE hierarchy = $name;
DELETE FROM _hiersql.hierarchy_rows WHERE hierarchy = $name;

-- name: delete_targets
-- Deletes a hierarchy's targets.
DELETE FROM _hiersql.targets WHERE hierarchy = $name;

-- name: stage_edge_list
-- A row of the source. By default, a child is a segment if it is also a parent, or if a category column attaches the
-- items. A parent is an id, or else a unique label. Returns the one row that counts the roots and the edges.
CREATE OR REPLACE TEMP TABLE known_items AS
SELECT item_id FROM _hiersql.item_keys WHERE listed OR item_key IN (SELECT item_key FROM _hiersql.item_counts);

CREATE OR REPLACE TEMP TABLE staged_edge_list AS
WITH child_by_label AS (
    SELECT _hiersql.to_text(child_label) AS label, min(child) AS child
    FROM source_rows
    WHERE $has_category_column AND _hiersql.to_text(child_label) NOT IN (SELECT child FROM source_rows)
    GROUP BY 1
    HAVING count(DISTINCT child) = 1
),
edges AS MATERIALIZED (
    SELECT source_rows.* REPLACE (
        coalesce(child_by_label.child, _hiersql.to_text(source_rows.parent)) AS parent,
        lower(_hiersql.to_text(source_rows.child_kind)) AS child_kind
    )
    FROM source_rows
    LEFT JOIN child_by_label ON child_by_label.label = source_rows.parent
),
classified_edges AS MATERIALIZED (
    SELECT
        *,
        coalesce(
            child_kind = 'segment',
            $has_category_column OR child IN (SELECT parent FROM edges WHERE parent IS NOT NULL)
        ) AS _is_segment
    FROM edges
),
unlisted_parents AS (
    SELECT parent, regexp_full_match(lower(parent), '(0|-1)(\.0)?|null|none|nil|n/?a|-') AS is_placeholder
    FROM (SELECT parent FROM edges EXCEPT SELECT child FROM classified_edges WHERE _is_segment)
    WHERE parent IS NOT NULL
),
-- Beside other parents without a row, as in a list of clusters, 0 is a segment like them.
root_markers AS (
    SELECT parent FROM unlisted_parents
    WHERE is_placeholder AND ($has_category_column OR NOT EXISTS (FROM unlisted_parents WHERE NOT is_placeholder))
        AND EXISTS (FROM classified_edges WHERE _is_segment)
)
SELECT
    *,
    parent IS NULL OR (_is_segment AND parent = child) OR parent IN (FROM root_markers) AS _is_root,
    parent IN (SELECT parent FROM unlisted_parents) AS _has_unlisted_parent
FROM classified_edges;

SELECT
    count(*) FILTER (_is_root) AS root_count,
    count(*) FILTER (NOT _is_root) AS edge_count,
    (list(DISTINCT parent ORDER BY parent) FILTER (_has_unlisted_parent AND NOT _is_root AND _is_segment))[:5]
        AS unlisted_parents
FROM staged_edge_list;

-- name: get_known_leaf_share
-- The share of the leaves that are known items or declared as items.
SELECT coalesce(avg((child_kind IS NOT NULL OR child IN (FROM known_items))::INTEGER), 1)
FROM staged_edge_list
WHERE NOT _is_segment;

-- name: get_category_share
-- The share of the distinct values of an items column that are children in the edge list.
SELECT coalesce(avg((value IN (SELECT child FROM staged_edge_list))::INTEGER), 0)
FROM (SELECT DISTINCT unnest({{value}}) AS value FROM _hiersql.item_attributes)
WHERE value IS NOT NULL;

-- name: resolve_edge_list
-- A row to store. In an adjacency table, which has a row for each root, a row describes its child rather than an edge.
WITH layout AS (
    SELECT
        $has_category_column OR bool_or(_is_root AND _is_segment) AS _has_labels,
        bool_or(_is_root AND _is_segment AND level IS NOT NULL) AS _has_child_levels
    FROM staged_edge_list
)
SELECT
    edges.* EXCLUDE (_is_segment, _is_root, _has_unlisted_parent) REPLACE (
        CASE WHEN NOT _is_root THEN parent END AS parent,
        CASE
            WHEN child_kind IN ('item', 'segment') THEN child_kind
            WHEN child_kind IS NOT NULL
                THEN error(concat('hiersql: child_kind is item or segment, not ''', child_kind, '''.'))
            WHEN NOT _is_segment THEN 'item'
            WHEN $has_category_column OR child NOT IN (FROM known_items) THEN 'segment'
            ELSE error(concat(
                'hiersql: The child ''', child, ''' is both an item and a parent. ',
                'If every row is a category, pass the items'' category column as ', $attribute_option, '. ',
                'Otherwise, add a column child_kind that says item or segment.'
            ))
        END AS child_kind,
        CASE WHEN NOT _has_child_levels THEN level END AS level,
        CASE WHEN _has_labels THEN child_label END AS child_label
    ),
    CASE WHEN _has_child_levels THEN level END AS child_level
FROM staged_edge_list AS edges, layout
WHERE _is_segment OR NOT _is_root;

-- name: insert_rows
-- Stores the rows of a hierarchy's file, so that the hierarchy can be rebuilt.
INSERT INTO _hiersql.hierarchy_rows
SELECT $name, {{child}}, {{fields}}, {{order_values}} FROM source_rows;

-- name: summarize
-- A target of the hierarchy, with the items and interactions under its segments and outside them.
WITH item_counts AS MATERIALIZED (
    FROM _hiersql.item_counts
),
catalog_items AS MATERIALIZED (
    SELECT item_key, coalesce(item_counts.interactions, 0) AS interactions
    FROM _hiersql.item_keys AS items
    LEFT JOIN item_counts USING (item_key)
    WHERE items.listed OR item_counts.interactions > 0 OR item_key IN (SELECT item_key FROM _hiersql.closure)
),
segment_counts AS MATERIALIZED (
    SELECT
        targets.target,
        targets.level,
        coalesce(sum(levels.segment_count), 0)::BIGINT AS segments
    FROM _hiersql.targets AS targets
    LEFT JOIN (
        SELECT level, top, count(*) AS segment_count FROM _hiersql.segments WHERE hierarchy = $name GROUP BY ALL
    ) AS levels ON if(targets.target = $name, levels.top, levels.level = targets.level)
    WHERE targets.hierarchy = $name
    GROUP BY ALL
),
coverage AS (
    SELECT target, count(item_key) AS items, coalesce(sum(interactions), 0)::BIGINT AS interactions
    FROM segment_counts
    LEFT JOIN (
        SELECT DISTINCT target, item_key FROM _hiersql.members WHERE target IN (SELECT target FROM segment_counts)
    ) USING (target)
    LEFT JOIN catalog_items USING (item_key)
    GROUP BY target
)
SELECT
    target,
    segment_counts.level,
    segment_counts.segments,
    coverage.items,
    coverage.interactions,
    (SELECT count(*) FROM catalog_items) - coverage.items AS items_outside,
    (SELECT coalesce(sum(interactions), 0)::BIGINT FROM item_counts) - coverage.interactions AS interactions_outside
FROM segment_counts
JOIN coverage USING (target)
ORDER BY
    target <> $name,
    list_position($levels::VARCHAR[], segment_counts.level),
    _hiersql.sort_key([segment_counts.level]);

-- name: has_available_items_outside
-- The one row that says whether an item of the catalog is under no segment of the hierarchy's top level.
SELECT count(*) > 0
FROM _hiersql.title_items('items')
WHERE item_key NOT IN (FROM _hiersql.unavailable_titles)
    AND item_key NOT IN (SELECT item_key FROM _hiersql.members WHERE target = $name);

-- name: list_target_names
-- A target's name.
SELECT target FROM _hiersql.targets;

-- name: get_target
-- The one row of a target, with its stored defaults.
SELECT * FROM targets WHERE target = $name;

-- name: set_target_defaults
-- Updates the defaults of a target for which the parameter is not NULL.
UPDATE _hiersql.targets
SET
    aggregation = coalesce($aggregation, aggregation),
    c = coalesce($c, c),
    max_val = coalesce($max_val, max_val),
    min_portion = coalesce($min_portion, min_portion)
WHERE target = $name;
