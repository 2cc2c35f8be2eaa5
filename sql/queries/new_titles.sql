-- Deriving and reading the titles that a recommender has no training rating of.

-- name: get_last_item_key
-- The highest key of an item.
SELECT coalesce(max(item_key), 0) FROM _hiersql.item_keys;

-- name: register
-- Records a newly stored recommender, which is then outdated.
INSERT INTO _hiersql.new_title_inputs (recommender_key, last_item_key) VALUES ($key, $last_item_key);

-- name: list_outdated_recommenders
-- A recommender whose rows were derived from another catalog or other hierarchies. It keeps them if its target is gone.
SELECT recommender_key AS key, target, last_item_key
FROM _hiersql.new_title_inputs
JOIN _hiersql.recommenders USING (recommender_key)
SEMI JOIN _hiersql.targets USING (target)
WHERE new_title_inputs.fingerprint IS DISTINCT FROM (FROM _hiersql.new_title_fingerprint)
ORDER BY recommender_key;

-- name: refresh
-- Derives a recommender's titles and their segments, and marks its batch lists as stale if those have changed.
-- hiersql/ranking/segment_affinity.py defines the weights and their constants.
DELETE FROM _hiersql.served_titles WHERE recommender_key = $key;
DELETE FROM _hiersql.title_segments WHERE recommender_key = $key;

INSERT INTO _hiersql.served_titles
WITH trained_titles AS (
    SELECT title_key, popularity, user_count, id FROM _hiersql.trained_titles WHERE recommender_key = $key
),
-- An item that is only in the interactions counts if it came after training, which left out those without a rating.
offered_items AS (
    SELECT item_key
    FROM _hiersql.item_keys
    WHERE (listed OR item_key > $last_item_key OR item_key IN (SELECT item_key FROM _hiersql.closure))
        AND item_key NOT IN (FROM _hiersql.unavailable_titles)
),
added_titles AS MATERIALIZED (
    SELECT title_key, 0 AS popularity, 0 AS user_count, id
    FROM _hiersql.titles
    SEMI JOIN (FROM _hiersql.title_items($target) SEMI JOIN offered_items USING (item_key)) USING (title_key)
    ANTI JOIN trained_titles USING (title_key)
)
SELECT
    $key, title_key, row_number() OVER (ORDER BY title_key < 0, id, title_key) - 1 AS title_index,
    popularity, user_count, id
FROM (FROM trained_titles WHERE EXISTS (FROM added_titles) UNION ALL FROM added_titles)
ORDER BY title_index;

INSERT INTO _hiersql.title_segments
WITH titles AS MATERIALIZED (FROM _hiersql.recommender_titles WHERE recommender_key = $key),
-- The levels of `data.groups`.
other_members AS (
    SELECT item_key, segment_key FROM _hiersql.members WHERE target IN (SELECT unnest($levels::VARCHAR[]))
),
title_items AS MATERIALIZED (FROM _hiersql.title_items($target) JOIN titles USING (title_key)),
new_segments AS (
    SELECT segment_key FROM other_members SEMI JOIN (FROM title_items WHERE user_count = 0) USING (item_key)
),
memberships AS (
    SELECT DISTINCT segment_key, title_key, title_index, user_count
    FROM other_members
    SEMI JOIN new_segments USING (segment_key)
    JOIN title_items USING (item_key)
)
SELECT
    $key,
    segment_key,
    title_key,
    user_count = 0,
    CASE
        WHEN user_count = 0 THEN scale / count(*) OVER segment
        WHEN row_number() OVER (segment ORDER BY user_count DESC, title_index) <= 100
            THEN scale * user_count / sum(user_count) OVER segment
        ELSE 0
    END
FROM memberships, (SELECT least(4, count(*) / 200) AS scale FROM titles)
WINDOW segment AS (PARTITION BY segment_key)
QUALIFY count(*) OVER segment > 1
ORDER BY segment_key, title_key;

CREATE OR REPLACE TEMP TABLE new_title_digest AS
SELECT bit_xor(md5_number_lower(concat(segment_key, ':', title_key))) AS digest
FROM (
    SELECT segment_key, title_key FROM _hiersql.title_segments WHERE recommender_key = $key
    UNION ALL
    SELECT 0, title_key FROM _hiersql.served_titles WHERE recommender_key = $key
);

UPDATE _hiersql.recommendations
SET is_stale = true
WHERE recommender_key IN (
    SELECT recommender_key
    FROM _hiersql.new_title_inputs
    WHERE recommender_key = $key AND digest IS DISTINCT FROM (FROM new_title_digest)
);

UPDATE _hiersql.new_title_inputs
SET fingerprint = (FROM _hiersql.new_title_fingerprint), digest = (FROM new_title_digest)
WHERE recommender_key = $key;

-- name: read_titles
-- A title that a recommender serves, in tie-break order.
SELECT title_key, user_count FROM _hiersql.recommender_titles WHERE recommender_key = $key ORDER BY title_index;

-- name: read_segments
-- A title of a recommender and one of its segments.
SELECT title_key, segment_key FROM _hiersql.title_segments WHERE recommender_key = $key;
