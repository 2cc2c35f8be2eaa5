-- Test users and ground truth.

-- name: shuffle_users
-- A user with an interaction, in a pseudo-random order that depends only on $seed and the id.
WITH active_users AS (
    SELECT user_key, user_id FROM _hiersql.user_keys SEMI JOIN _hiersql.user_counts USING (user_key)
)
SELECT user_key FROM active_users ORDER BY md5_number_lower($seed || ' ' || user_id), user_id;

-- name: find_listed_users
-- A user of `listed_users` who is in the warehouse.
SELECT user_key FROM _hiersql.user_keys SEMI JOIN listed_users USING (user_id) ORDER BY user_id;

-- name: key_test_interactions
-- A row of a given test set, with keys for its ids. An unknown user gets a negative key, and an unknown item a
-- key above the largest.
WITH matched_pairs AS (
    SELECT
        pairs."user" AS user_id, pairs.item AS item_id, pairs.portion, pairs.event,
        user_keys.user_key, item_keys.item_key
    FROM pairs
    LEFT JOIN _hiersql.user_keys ON user_keys.user_id = pairs."user"
    LEFT JOIN _hiersql.item_keys ON item_keys.item_id = pairs.item
)
SELECT
    coalesce(user_key, -dense_rank() OVER (PARTITION BY user_key IS NULL ORDER BY user_id))::INTEGER AS user_key,
    coalesce(
        item_key,
        (SELECT max(item_key) FROM _hiersql.item_keys)
        + dense_rank() OVER (PARTITION BY item_key IS NULL ORDER BY item_id)
    )::INTEGER AS item_key,
    portion::DOUBLE AS portion,
    NULL::TIMESTAMP AS time,
    event::VARCHAR AS event,
    CASE WHEN matched_pairs.user_key IS NULL THEN user_id END AS unknown_user_id,
    matched_pairs.item_key IS NULL AS is_unknown_item,
    md5_number_lower(concat_ws(chr(31), user_id, item_id, portion, event)) AS digest
FROM matched_pairs;

-- name: read_relevant_titles
-- A chosen user and a title with a rating from $since to $before, and whether they had dismissed it earlier.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}}),
earlier_interactions AS NOT MATERIALIZED (
    FROM _hiersql.filter_window('{{interactions}}', NULL, $since) WHERE user_key IN (SELECT user_key FROM chosen_users)
)
SELECT relevant.*, dismissed.user_key IS NOT NULL AS is_dismissed
FROM _hiersql.find_relevant_titles('chosen_interactions', $target, $mixed, $min_portion) AS relevant
LEFT JOIN _hiersql.dismissed_titles('earlier_interactions', $target, $mixed) AS dismissed USING (user_key, title_key);

-- name: read_given_ground_truth
-- A chosen user and a title with a rating in `test_interactions`.
WITH train_interactions AS NOT MATERIALIZED (
    SELECT * FROM {{interactions}} WHERE user_key IN (SELECT user_key FROM chosen_users)
),
chosen_test_interactions AS NOT MATERIALIZED (
    SELECT * FROM test_interactions WHERE user_key IN (SELECT user_key FROM chosen_users)
)
SELECT * FROM _hiersql.ground_truth('train_interactions', 'chosen_test_interactions', $target, $mixed, $min_portion);

-- name: draw_requests
-- A chosen user, with one of their event times from $since to $before. It depends only on those times, $seed and the id.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}}),
user_times AS (
    SELECT user_key, list_sort(list(time)) AS times
    FROM _hiersql.event_times('chosen_interactions', $target, $mixed, $min_portion)
    GROUP BY user_key
)
SELECT
    user_key,
    times[1 + (md5_number_lower('request ' || $seed || ' ' || user_id) % len(times)::UBIGINT)::BIGINT] AS request_time,
    $before::TIMESTAMP AS until
FROM user_times
JOIN _hiersql.user_keys USING (user_key);

-- name: find_last_requests
-- A chosen user, with their event time at $position from the end, and the following one as `until`.
-- A user with fewer times gets an empty window at their first, so that all of those stay held out.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}}),
user_times AS (
    SELECT user_key, max(time, $position) AS latest_times
    FROM _hiersql.event_times('chosen_interactions', $target, $mixed, $min_portion)
    GROUP BY user_key
)
SELECT
    user_key,
    latest_times[-1] AS request_time,
    CASE WHEN len(latest_times) < $position THEN latest_times[-1] ELSE latest_times[-2] END AS until
FROM user_times;

-- name: read_request_ground_truth
-- A chosen user and a title with a rating from their `request_time` up to their `until`.
WITH history AS NOT MATERIALIZED ({{chosen_interactions}}),
request_window AS NOT MATERIALIZED (
    SELECT interactions.*, chosen_users.until AS as_of
    FROM {{interactions}} AS interactions
    JOIN chosen_users USING (user_key)
    WHERE interactions.time >= chosen_users.request_time AND interactions.time < coalesce(chosen_users.until, 'infinity')
),
test_window AS NOT MATERIALIZED (FROM _hiersql.apply_returns('request_window'))
SELECT * FROM _hiersql.ground_truth('history', 'test_window', $target, $mixed, $min_portion);

-- name: get_latest_time
-- One row: the time of the chosen users' latest interaction. It is at most the reference time.
SELECT if(latest.time > reference_time.time, reference_time.time, latest.time) AS time
FROM (SELECT max(time) AS time FROM ({{chosen_interactions}})) AS latest
CROSS JOIN _hiersql.reference_time;

-- name: list_known_users
-- A chosen user whom the warehouse would know from the chosen interactions, the users table or a send before $as_of.
SELECT user_key FROM ({{chosen_interactions}})
UNION
SELECT user_key
FROM chosen_users
JOIN _hiersql.user_keys USING (user_key)
WHERE user_id IN (SELECT user_id FROM _hiersql.user_attributes)
    OR user_key IN (SELECT user_key FROM _hiersql.campaign_sends WHERE time < $as_of);

-- name: resolve_titles
-- A requested id and a title that it matches. With $include_segments_of_items, an item id also matches the
-- segments that contain the item.
WITH title_items AS MATERIALIZED (
    SELECT * FROM _hiersql.title_items($target)
),
title_ids AS (
    SELECT titles.kind, titles.id, title_key FROM _hiersql.titles SEMI JOIN title_items USING (title_key)
    UNION
    SELECT 'item', item_keys.item_id, title_items.title_key
    FROM title_items
    JOIN _hiersql.item_keys USING (item_key)
    WHERE $include_segments_of_items
)
SELECT
    requested.kind,
    requested.id,
    title_ids.title_key,
    count(DISTINCT title_ids.kind) OVER (PARTITION BY requested.kind, requested.id) > 1 AS is_ambiguous
FROM (SELECT DISTINCT kind, id FROM requested_titles) AS requested
JOIN title_ids ON title_ids.id = requested.id AND title_ids.kind = coalesce(requested.kind, title_ids.kind)
ORDER BY requested.id;

-- name: key_external_lists
-- An entry of an external list. A duplicate title counts once, and an unknown title keeps its rank.
WITH users AS (
    SELECT user_key, user_id FROM _hiersql.user_keys
    UNION ALL
    SELECT user_key, unknown_user_id FROM unknown_users
),
distinct_titles AS (
    SELECT
        lists.fold, lists."user" AS user_id, lists.kind, lists.id, titles.title_key,
        min(lists.sort_key) AS sort_key
    FROM lists
    LEFT JOIN titles ON titles.id = lists.id AND titles.kind IS NOT DISTINCT FROM lists.kind
    GROUP BY ALL
)
SELECT
    distinct_titles.fold,
    users.user_key,
    distinct_titles.title_key,
    row_number() OVER (
        PARTITION BY distinct_titles.fold, users.user_key
        ORDER BY distinct_titles.sort_key, distinct_titles.kind, distinct_titles.id
    )::INTEGER AS rank
FROM distinct_titles
JOIN users USING (user_id);
