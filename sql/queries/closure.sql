-- From staged edges to the closure, the segments and the targets.

-- name: assign_keys
-- Assigns a key to each new segment. Then `keyed_edges`: an edge between keys, with its rank by the order columns.
INSERT INTO _hiersql.segment_keys
SELECT
    (SELECT coalesce(min(segment_key), 0) FROM _hiersql.segment_keys) - row_number() OVER (ORDER BY id, skipped),
    $name,
    id,
    skipped
FROM (
    SELECT parent.id, parent.skipped FROM staged_edges
    EXCEPT
    SELECT segment_id, skipped FROM _hiersql.segment_keys WHERE hierarchy = $name
);

CREATE OR REPLACE TEMP TABLE keyed_edges AS
WITH segment_keys_by_id AS (
    SELECT {'id': segment_id, 'skipped': skipped} AS segment, segment_key
    FROM _hiersql.segment_keys
    WHERE hierarchy = $name
),
ranks AS (
    SELECT order_values, dense_rank() OVER (ORDER BY _hiersql.sort_key(order_values))::INTEGER AS rank
    FROM (SELECT DISTINCT order_values FROM staged_edges)
)
SELECT
    items.item_key,
    children.segment_key AS child_key,
    parents.segment_key AS parent_key,
    edges.label,
    edges.level,
    CASE WHEN list_count(edges.order_values) > 0 THEN ranks.rank END AS rank
FROM staged_edges AS edges
JOIN segment_keys_by_id AS parents ON parents.segment = edges.parent
JOIN ranks USING (order_values)
LEFT JOIN segment_keys_by_id AS children ON children.segment = edges.child
LEFT JOIN _hiersql.item_keys AS items USING (item_id);

-- name: stage_ancestors
-- A segment and one of its ancestors, or itself. `distance` is the length of the longest path between them, and
-- `rank_path` the smallest list of edge ranks on a path down. The recursion stops after more than $max_pairs rows.
CREATE OR REPLACE TEMP TABLE staged_ancestors AS
WITH RECURSIVE paths AS (
    SELECT DISTINCT
        parent_key AS segment_key,
        parent_key AS ancestor_key,
        0 AS distance,
        []::INTEGER[] AS rank_path,
        0::BIGINT AS pair_count
    FROM keyed_edges
    UNION ALL
    SELECT
        paths.segment_key,
        edges.parent_key,
        paths.distance + 1,
        min(CASE WHEN edges.rank IS NULL THEN paths.rank_path ELSE [edges.rank] || paths.rank_path END),
        paths.pair_count + count(*) OVER ()
    FROM paths
    JOIN keyed_edges AS edges ON edges.child_key = paths.ancestor_key
    WHERE paths.pair_count <= $max_pairs
    GROUP BY paths.segment_key, edges.parent_key, paths.distance, paths.pair_count
)
SELECT segment_key, ancestor_key, max(distance) AS distance, min(rank_path) AS rank_path, max(pair_count) AS pair_count
FROM paths
GROUP BY segment_key, ancestor_key;

-- The one row with the size of the closure, computed before it is built.
WITH ancestor_counts AS (
    SELECT segment_key AS parent_key, count(*) AS ancestor_count, max(pair_count) AS pair_count
    FROM staged_ancestors
    GROUP BY ALL
),
item_edges AS (
    SELECT DISTINCT item_key, parent_key FROM keyed_edges WHERE item_key IS NOT NULL
)
SELECT
    (SELECT coalesce(max(pair_count), 0) FROM ancestor_counts) AS segment_pair_count,
    (SELECT coalesce(sum(ancestor_count), 0)::BIGINT FROM item_edges JOIN ancestor_counts USING (parent_key))
        AS item_pair_count;

-- name: delete
-- Deletes the derived rows of a hierarchy. Its segment keys are kept, and so are its targets with their defaults.
DELETE FROM _hiersql.members WHERE target IN (SELECT target FROM _hiersql.targets WHERE hierarchy = $name);
DELETE FROM _hiersql.closure WHERE hierarchy = $name;
DELETE FROM _hiersql.segments WHERE hierarchy = $name;
DELETE FROM _hiersql.fingerprints WHERE part = 'hierarchy ' || $name;

-- name: insert_closure
-- An item and one of its ancestor segments, once regardless of the number of paths.
INSERT INTO _hiersql.closure
WITH pairs AS (
    SELECT
        ancestors.ancestor_key AS segment_key,
        edges.item_key,
        min(CASE WHEN {{is_ordered}} THEN ancestors.rank_path || [edges.rank] END) AS rank_path
    FROM keyed_edges AS edges
    JOIN staged_ancestors AS ancestors ON ancestors.segment_key = edges.parent_key
    WHERE edges.item_key IS NOT NULL
    GROUP BY ALL
)
SELECT
    $name,
    pairs.segment_key,
    pairs.item_key,
    CASE WHEN {{is_ordered}} THEN row_number() OVER (
        PARTITION BY pairs.segment_key ORDER BY pairs.rank_path, _hiersql.sort_key([items.item_id]), items.item_id
    ) END
FROM pairs
JOIN _hiersql.item_keys AS items USING (item_key)
ORDER BY pairs.item_key, pairs.segment_key;

-- name: insert_segments
-- A segment that has an item. Without an explicit level, its level is its depth: 1 if it has no parent.
-- The top level is $top_level, or else each level that is below no other.
INSERT INTO _hiersql.segments
WITH depths AS (
    SELECT segment_key, max(distance) + 1 AS depth FROM staged_ancestors GROUP BY segment_key
),
segment_levels AS MATERIALIZED (
    SELECT
        depths.segment_key,
        depths.depth,
        min(edges.label) AS label,
        CASE
            WHEN min(edges.level) <> max(edges.level) THEN error(concat(
                'hiersql: The segment ''', min(edges.label), ''' is at two levels, ''', min(edges.level), ''' and ''',
                max(edges.level), '''. The column level names the level of the parent.'
            ))
            ELSE coalesce(min(edges.level), depths.depth::VARCHAR)
        END AS level
    FROM depths
    JOIN keyed_edges AS edges ON edges.parent_key = depths.segment_key
    GROUP BY depths.segment_key, depths.depth
),
top_levels AS (
    SELECT level FROM segment_levels
    EXCEPT
    SELECT children.level
    FROM keyed_edges AS edges
    JOIN segment_levels AS children ON children.segment_key = edges.child_key
    JOIN segment_levels AS parents ON parents.segment_key = edges.parent_key
    WHERE children.level <> parents.level
),
sizes AS (
    SELECT segment_key, count(*) AS size FROM _hiersql.closure WHERE hierarchy = $name GROUP BY segment_key
)
SELECT
    segment_key,
    $name,
    segment_keys.segment_id,
    segments.label,
    segments.level,
    sizes.size,
    CASE
        WHEN $top_level::VARCHAR IS NOT NULL THEN segments.level = $top_level
        WHEN EXISTS (FROM top_levels) THEN segments.level IN (FROM top_levels)
        ELSE segments.depth = 1
    END
FROM segment_levels AS segments
JOIN sizes USING (segment_key)
JOIN _hiersql.segment_keys AS segment_keys USING (segment_key)
ORDER BY segment_key DESC;

-- name: insert_targets
-- A target for the hierarchy's top and for each level, and their members. An existing target keeps its defaults.
CREATE OR REPLACE TEMP TABLE staged_targets AS
WITH levels AS (
    SELECT unnest($levels::VARCHAR[]) AS level, generate_subscripts($levels::VARCHAR[], 1) = 1 AS top
    UNION
    SELECT level, top FROM _hiersql.segments WHERE hierarchy = $name
),
new_targets AS (
    SELECT $name AS target, CASE WHEN count(*) = 1 THEN min(level) END AS level FROM levels WHERE top
    UNION
    SELECT $name || '.' || level, level FROM levels
)
SELECT
    new_targets.target,
    new_targets.level,
    old_targets.* EXCLUDE (target, hierarchy, level, mixed),
    old_targets.target IS NOT NULL AS existed
FROM new_targets
LEFT JOIN _hiersql.targets AS old_targets USING (target);

DELETE FROM _hiersql.targets WHERE hierarchy = $name;

INSERT INTO _hiersql.targets BY NAME
SELECT * EXCLUDE (existed), $name AS hierarchy, $mixed AS mixed FROM staged_targets WHERE existed;

INSERT INTO _hiersql.targets BY NAME
SELECT target, level, $name AS hierarchy, $mixed AS mixed FROM staged_targets WHERE NOT existed;

INSERT INTO _hiersql.members
WITH titles AS (
    SELECT $name AS target, segment_key, size FROM _hiersql.segments WHERE hierarchy = $name AND top
    UNION ALL
    SELECT $name || '.' || level, segment_key, size FROM _hiersql.segments WHERE hierarchy = $name
)
SELECT titles.target, closure.item_key, segment_key, titles.size
FROM titles
JOIN _hiersql.closure AS closure USING (segment_key)
ORDER BY titles.target, closure.item_key, segment_key;

-- name: insert_fingerprint
-- A digest of a hierarchy's closure, independent of its keys and of row order.
INSERT INTO _hiersql.fingerprints
SELECT
    'hierarchy ' || $name,
    md5(concat($mixed, bit_xor(md5_number(
        json_array(segments.level, segments.top, segments.segment_id, items.item_id, closure.position)::VARCHAR
    ))))
FROM _hiersql.closure AS closure
JOIN _hiersql.segments AS segments USING (segment_key)
JOIN _hiersql.item_keys AS items USING (item_key)
WHERE closure.hierarchy = $name;
