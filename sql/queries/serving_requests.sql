-- Requests from Python: macro calls, recent items, and what a recommender in memory reads.

-- name: call_macro
-- A row of a public serving macro.
FROM {{macro}}({{arguments}});

-- name: resolve_recent
-- An item that $recent names, and the position of that name.
WITH request AS (SELECT $recent::VARCHAR[] AS arg_item_ids)
FROM _hiersql.resolve_item_ids('request');

-- name: append_recent
-- The fragment `selection` on one user's stored interactions and the recent ones, which follow 1 microsecond apart.
WITH extended_interactions AS (
    SELECT * EXCLUDE (position) REPLACE (
        coalesce(greatest($recent_start_time::TIMESTAMP, max(time) OVER ()) + to_microseconds(position), time) AS time
    )
    FROM (
        FROM {{interactions}} WHERE user_key = $recent_user_key
        UNION ALL BY NAME
        SELECT
            $recent_user_key::INTEGER AS user_key,
            unnest($recent_item_keys::INTEGER[]) AS item_key,
            1::DOUBLE AS portion,
            unnest($recent_positions::BIGINT[]) AS position
    )
)
{{selection}}

-- name: select_extended_interactions
-- The `selection` of `append_recent` without time bounds, which `datasets/select_interactions` takes longer to plan.
FROM (
    WITH current_interactions AS (SELECT *, NULL::TIMESTAMP AS as_of FROM extended_interactions)
    FROM _hiersql.apply_returns('current_interactions')
)

-- name: digest_histories
-- A user and a hash of their interactions, of the selected titles that those count for, and of the event kinds.
WITH item_hashes AS (
    SELECT
        item_key,
        bit_xor(hash(
            coalesce(segment_key, item_key),
            CASE WHEN $reads_sizes THEN size END,
            (SELECT list(event_kinds ORDER BY event) FROM _hiersql.event_kinds)
        )) AS item_hash
    FROM _hiersql.item_keys
    LEFT JOIN (FROM _hiersql.members WHERE target = $target) USING (item_key)
    WHERE coalesce(segment_key, item_key) IN (FROM selected_titles)
        AND (segment_key IS NOT NULL OR (SELECT mixed FROM _hiersql.target($target)))
    GROUP BY item_key
)
SELECT user_key, (sum((hash(*COLUMNS(* EXCLUDE (user_key))) >> 1)::BIGINT) & 9223372036854775807)::BIGINT AS digest
FROM _hiersql.interactions
JOIN item_hashes USING (item_key)
GROUP BY user_key;

-- name: get_new_title_version
-- One row: the state of the catalog from which a recommender's new titles were derived.
SELECT fingerprint FROM _hiersql.new_title_inputs WHERE recommender_key = $key;

-- name: list_items
-- A known item.
SELECT item_id, item_key FROM _hiersql.item_keys;

-- name: list_users
-- A known user, in the order of the interactions.
SELECT user_id, user_key FROM _hiersql.user_keys ORDER BY user_key;

-- name: get_publication_time
-- One row: the UTC time at which the copy was published.
SELECT published_at FROM _hiersql.publication;

-- name: attach_copy
-- Opens a published copy for a long time. Without a spill directory, a killed process leaves no file behind.
SET temp_directory = '';
ATTACH $path AS warehouse (TYPE duckdb, READ_ONLY);
USE warehouse;

-- name: detach_copy
-- Closes it.
USE memory;
DETACH warehouse;

-- name: use_one_thread
-- Runs each statement of the instance on its calling thread.
SET threads = 1;
