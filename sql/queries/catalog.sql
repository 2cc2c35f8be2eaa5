-- Which items can be recommended, and which users are served.

-- name: get_state
-- The one row of the catalog's state, and whether any id lacks a row in a loaded items table.
SELECT
    *,
    EXISTS (FROM _hiersql.item_attributes) AND EXISTS (FROM _hiersql.item_keys WHERE NOT listed) AS has_unlisted
FROM _hiersql.catalog_state;

-- name: set_unlisted_items
-- Stores the load option `unlisted_items`.
UPDATE _hiersql.catalog_settings SET unlisted_items = $unlisted_items;

-- name: count_unlisted
-- The one row that counts the interactions whose item id the items table never had, with the most frequent such ids.
WITH item_counts (item_key, row_count) AS MATERIALIZED (FROM {{item_counts}})
SELECT
    coalesce(sum(row_count), 0)::BIGINT AS row_count,
    count(*) AS item_count,
    list(item_id ORDER BY row_count DESC, item_id)[:5] AS examples,
    coalesce(sum(row_count) / (SELECT sum(row_count) FROM item_counts), 0) AS share
FROM item_counts
JOIN _hiersql.item_keys USING (item_key)
ANTI JOIN _hiersql.delisted_items USING (item_id)
WHERE NOT listed;

-- name: delist_items
-- Records the items that a replacement removed from the items table, with their labels, and counts them.
UPDATE _hiersql.item_keys
SET label = previous_labels.label, labelled_at = 'infinity'
FROM previous_labels
WHERE item_keys.item_key = previous_labels.item_key AND NOT item_keys.listed;

INSERT INTO _hiersql.delisted_items
SELECT item_id, MAP {{attributes}} FROM previous_items ANTI JOIN _hiersql.item_attributes USING (item_id);

-- name: delist_users
-- Records the users that a replacement removed from the users table, and counts them.
INSERT INTO _hiersql.delisted_users
SELECT user_key
FROM previous_users
JOIN _hiersql.user_keys USING (user_id)
ANTI JOIN _hiersql.user_attributes USING (user_id);

-- name: relist_items
-- An item that is in the items table again is no longer delisted.
DELETE FROM _hiersql.delisted_items WHERE item_id IN (SELECT item_id FROM _hiersql.item_attributes);

-- name: relist_users
-- A user who is in the users table again is no longer delisted.
DELETE FROM _hiersql.delisted_users
WHERE user_key IN (SELECT user_key FROM _hiersql.user_keys SEMI JOIN _hiersql.user_attributes USING (user_id));

-- name: refresh
-- Derives the unavailable titles and the catalog's fingerprint from the items table and the hierarchies.
DELETE FROM _hiersql.unavailable_titles;

INSERT INTO _hiersql.unavailable_titles
WITH unavailable_items AS MATERIALIZED (
    SELECT item_key
    FROM _hiersql.item_keys, _hiersql.catalog_state
    WHERE NOT listed AND (excludes_unlisted OR item_id IN (SELECT item_id FROM _hiersql.delisted_items))
)
FROM unavailable_items
UNION ALL
SELECT segment_key
FROM _hiersql.closure
JOIN unavailable_items USING (item_key)
JOIN _hiersql.segments USING (segment_key)
GROUP BY segment_key, size
HAVING count(*) = size
ORDER BY ALL;

DELETE FROM _hiersql.fingerprints WHERE part = 'catalog';

INSERT INTO _hiersql.fingerprints
SELECT 'catalog', concat(bit_xor(md5_number(item_id)), (SELECT excludes_unlisted FROM _hiersql.catalog_state))
FROM _hiersql.item_attributes
HAVING count(*) > 0;

-- name: prune_titles
-- Removes unavailable titles from the stored lists and renumbers the rest. The one row counts the shortened lists.
CREATE OR REPLACE TEMP TABLE shortened_lists AS
SELECT recommender_key, user_key, list(rank) AS removed_ranks
FROM _hiersql.recommendations
SEMI JOIN _hiersql.unavailable_titles USING (title_key)
GROUP BY recommender_key, user_key;

DELETE FROM _hiersql.recommendations WHERE title_key IN (FROM _hiersql.unavailable_titles);

UPDATE _hiersql.recommendations
SET rank = rank - len(list_filter(removed_ranks, lambda removed_rank: removed_rank < rank))
FROM shortened_lists
WHERE recommendations.recommender_key = shortened_lists.recommender_key
    AND recommendations.user_key = shortened_lists.user_key;

SELECT count(*) FROM shortened_lists;

-- name: prune_users
-- Removes the stored lists of users who are not current, and the per-user state of those who have no history either.
CREATE OR REPLACE TEMP TABLE former_users AS
SELECT user_key, user_key IN (SELECT DISTINCT user_key FROM _hiersql.unlisted_users) AS has_history
FROM _hiersql.user_keys
ANTI JOIN _hiersql.current_users USING (user_key);

DELETE FROM _hiersql.recommendations WHERE user_key IN (SELECT user_key FROM former_users);
DELETE FROM _hiersql.candidates WHERE user_key IN (SELECT user_key FROM former_users WHERE NOT has_history);
DELETE FROM _hiersql.user_vectors WHERE user_key IN (SELECT user_key FROM former_users WHERE NOT has_history);

-- name: list_unavailable
-- A title that cannot be recommended.
FROM _hiersql.unavailable_titles;

-- name: list_external_lists
-- A recommender whose lists are Parquet files, and their location.
SELECT recommender, location FROM outside_data WHERE part = 'lists' ORDER BY recommender;
