-- A user and an item, with their largest qualified portion.
CREATE OR REPLACE VIEW deduplicated_interactions AS
WITH all_interactions AS NOT MATERIALIZED (FROM _hiersql.interactions_by_user_id(NULL, NULL))
SELECT deduplicated.user_key AS user_id, item_keys.item_id, deduplicated.portion
FROM _hiersql.deduplicate('all_interactions', (SELECT min_portion FROM _hiersql.target('items'))) AS deduplicated
JOIN _hiersql.item_keys USING (item_key);

COMMENT ON VIEW deduplicated_interactions IS 'One row per user and item, with the largest qualified portion.';
