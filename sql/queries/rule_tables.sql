-- The tables that SQL serving precomputes for rules, caps and balance. They depend only on tables that hiersql writes.

-- name: list_recommenders
-- A recommender that needs any of the tables, and whose target exists.
SELECT
    recommender_key,
    target,
    params,
    EXISTS (
        FROM _hiersql.installed_rules WHERE installed_rules.recommender_key IN (0, recommenders.recommender_key)
    ) AS has_rules,
    (params ->> 'cap') IS NOT NULL OR coalesce((params ->> 'balance') NOT IN ('kind', 'repeat'), false) AS has_classes
FROM _hiersql.recommenders
WHERE target IN (SELECT target FROM _hiersql.targets) AND (has_rules OR has_classes);

-- name: get_state
-- One row: the stored digest, and whether the tables may be needed.
SELECT
    (SELECT digest FROM _hiersql.rule_table_state) AS digest,
    (SELECT count_if(reads_items) > 0 FROM _hiersql.installed_rules) IS TRUE AS reads_items,
    EXISTS (FROM _hiersql.installed_rules)
        OR EXISTS (FROM _hiersql.recommenders WHERE coalesce(params ->> 'cap', params ->> 'balance') IS NOT NULL)
        AS is_needed;

-- name: compute_digest
-- A digest of the hierarchies and the catalog.
SELECT concat_ws(
    ' ',
    (SELECT sum(hash(item_key, item_id)) FROM _hiersql.item_keys),
    (SELECT sum(hash(target, item_key, segment_key)) FROM _hiersql.members),
    (SELECT sum(hash(segment_key, segment_id)) FROM _hiersql.segments),
    (SELECT sum(hash(target, mixed)) FROM _hiersql.targets),
    (SELECT sum(hash(title_key)) FROM _hiersql.unavailable_titles)
);

-- name: compute_items_digest
-- A digest of the columns and rows of the view `items`.
SELECT concat_ws(
    ' ',
    (SELECT md5(list((column_name, column_type))::VARCHAR) FROM (DESCRIBE main.items)),
    (SELECT sum(hash(hiersql_row)) FROM main.items AS hiersql_row)
);

-- name: clear
-- Deletes all precomputed rows.
DROP TABLE IF EXISTS _hiersql_rules.items;
DELETE FROM _hiersql.rule_title_items;
DELETE FROM _hiersql.title_classes;
DELETE FROM _hiersql.rule_table_state;

-- name: save_digest
-- Records the digest of the data, after `clear`.
INSERT INTO _hiersql.rule_table_state VALUES ($digest);

-- name: copy_items
-- In the views of `_hiersql_rules`, this table shadows the view `items`, whose joins would double the time of a call.
CREATE TABLE _hiersql_rules.items AS FROM main.items;

-- name: add_title_items
-- Stores a target's titles with their available items, unless they are stored.
INSERT INTO _hiersql.rule_title_items
SELECT $target, row_number() OVER (ORDER BY title_key, item_key) AS pair_key, title_key, item_key, item_id
FROM _hiersql.title_items($target)
JOIN _hiersql.item_keys USING (item_key)
WHERE item_key NOT IN (FROM _hiersql.unavailable_titles)
    AND NOT EXISTS (FROM _hiersql.rule_title_items WHERE target = $target)
ORDER BY pair_key;

-- name: delete_classes
-- Deletes the title classes of a recommender.
DELETE FROM _hiersql.title_classes WHERE recommender_key = $key;

-- name: add_classes
-- Stores the classes of a recommender's titles: those of its training, and those that its target has now.
INSERT INTO _hiersql.title_classes
WITH all_titles AS MATERIALIZED (
    SELECT title_key FROM _hiersql.trained_titles WHERE recommender_key = $key
    UNION
    SELECT title_key FROM _hiersql.title_items($target)
),
title_caps AS (
    SELECT title_key, list_sort(list({segment_key: segment_key, max_count: max_count})) AS caps
    FROM (
        FROM _hiersql.capped_titles($target, $capped_groupings::VARCHAR[], $limits::BIGINT[])
        -- A segment with no more titles than its cap removes none.
        QUALIFY count(*) OVER (PARTITION BY segment_key) > max_count
    )
    GROUP BY title_key
),
title_groups AS (
    SELECT title_key, list_sort(list(group_id)) AS group_ids
    FROM _hiersql.title_group_weights('all_titles', $target, $grouping::VARCHAR, $group_ids::VARCHAR[])
    GROUP BY title_key
)
SELECT
    $key,
    row_number() OVER (ORDER BY min(title_key)),
    list_sort(list(title_key)),
    coalesce(list_transform(caps, lambda cap: cap['segment_key']), []),
    coalesce(list_transform(caps, lambda cap: cap['max_count']), []),
    group_ids
FROM title_groups
LEFT JOIN title_caps USING (title_key)
GROUP BY caps, group_ids;
