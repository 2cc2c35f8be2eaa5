-- The popularity of items that a published copy stores, so that `next_items` does not read all interactions.

-- name: clear
-- Deletes the counts.
DELETE FROM _hiersql.item_user_counts;

-- name: list_min_portions
-- A min_portion with which `next_items` ranks the items of a recommended segment by popularity.
SELECT DISTINCT unnest([targets.min_portion, coalesce((params ->> 'min_portion')::DOUBLE, targets.min_portion)]) AS min_portion
FROM _hiersql.recommenders
JOIN _hiersql.targets USING (target)
JOIN _hiersql.hierarchies USING (hierarchy)
WHERE NOT ordered AND _hiersql.first_item_recommender_key() = 0 AND NOT EXISTS (FROM _hiersql.outside_logs)
ORDER BY min_portion;

-- name: insert
-- Stores the count of every item for $min_portion.
INSERT INTO _hiersql.item_user_counts
WITH rated_interactions AS NOT MATERIALIZED (FROM _hiersql.interactions WHERE portion >= $min_portion),
counts AS (SELECT item_key, count(*) AS user_count FROM _hiersql.deduplicate('rated_interactions', 0) GROUP BY item_key)
SELECT $min_portion, item_key, coalesce(user_count, 0)
FROM _hiersql.item_keys
LEFT JOIN counts USING (item_key)
ORDER BY item_key;
