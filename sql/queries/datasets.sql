-- Reading a target's ratings and side data.

-- name: list_targets
-- A target, with its default rating parameters and its data fingerprints.
SELECT
    targets.*,
    fingerprint,
    inputs,
    erasure_count,
    EXISTS (FROM _hiersql.event_kinds) AS has_event_kinds,
    EXISTS (FROM _hiersql.event_kinds WHERE weight = 0 AND seen) AS has_dismissals,
    (SELECT coalesce(list(role ORDER BY role), []) FROM _hiersql.order_roles) AS order_roles
FROM _hiersql.targets
JOIN _hiersql.target_fingerprints USING (target)
CROSS JOIN _hiersql.counters;

-- name: list_titles
-- A title of the target, in tie-break order, and whether the catalog has it regardless of interactions.
WITH catalog_items AS (
    (SELECT item_key FROM _hiersql.item_keys WHERE listed UNION SELECT item_key FROM _hiersql.closure)
    EXCEPT
    FROM _hiersql.unavailable_titles
),
target_titles AS (
    SELECT title_items.title_key, count(catalog_items.item_key) > 0 AS is_in_catalog
    FROM _hiersql.title_items($target) AS title_items
    LEFT JOIN catalog_items USING (item_key)
    GROUP BY title_items.title_key
)
SELECT target_titles.title_key, target_titles.is_in_catalog
FROM target_titles
JOIN _hiersql.titles USING (title_key)
ORDER BY titles.kind, titles.id;

-- name: list_users
-- A known user, in tie-break order.
SELECT user_key FROM _hiersql.user_keys ORDER BY user_id;

-- name: list_current_users
-- A current user, by id.
SELECT user_id, user_key FROM _hiersql.current_users ORDER BY user_id;

-- name: get_mean_history_length
-- One row: the mean number of interactions per user. The fingerprint starts with the row count, also of an external log.
SELECT coalesce(max(split_part(fingerprint, ':', 1)::BIGINT), 0) / (SELECT count(*) + 1 FROM _hiersql.user_keys)
FROM _hiersql.fingerprints
WHERE part = 'interactions';

-- name: get_time_span
-- One row: the earliest and latest time, and the number of interactions without a time.
SELECT earliest, latest, untimed FROM _hiersql.log_span;

-- name: compute_time_quantile
-- At most one row: the discrete $quantile of the interaction times before $before.
-- Equal to `quantile_disc`, which holds every time in memory. This sorts only the times of one hour.
WITH times AS NOT MATERIALIZED (
    SELECT time, epoch_us(time) // 3600000000 AS hour
    FROM _hiersql.interactions
    WHERE time IS NOT NULL AND ($before IS NULL OR time < $before)
),
hours AS (
    SELECT
        hour,
        sum(count(*)) OVER (ORDER BY hour) - count(*) AS earlier_count,
        sum(count(*)) OVER () AS total_count
    FROM times
    GROUP BY hour
),
quantile_hour AS MATERIALIZED (
    SELECT
        hour,
        greatest(1, total_count - floor(total_count - total_count * $quantile::DOUBLE)) - earlier_count AS rank_in_hour
    FROM hours
    WHERE rank_in_hour > 0
    ORDER BY hour DESC
    LIMIT 1
)
SELECT time
FROM times
JOIN quantile_hour USING (hour)
GROUP BY time, rank_in_hour
QUALIFY sum(count(*)) OVER (ORDER BY time) >= rank_in_hour
ORDER BY time
LIMIT 1;

-- name: select_interactions
-- An interaction of a chosen user with $since <= time < $before. This is the fragment `chosen_interactions` by default.
SELECT * FROM _hiersql.filter_window('{{interactions}}', $since, $before)
WHERE user_key IN (SELECT user_key FROM chosen_users)

-- name: select_interactions_of_key_range
-- The same for users with consecutive keys. Without the join, reading ratings takes a tenth less time.
SELECT * FROM _hiersql.filter_window('{{interactions}}', $since, $before)
WHERE user_key BETWEEN $first_user_key AND $last_user_key

-- name: select_interactions_before_requests
-- `select_interactions`, but strictly before the user's `request_time`, unless that is NULL.
WITH request_histories AS (
    SELECT interactions.* REPLACE (least(chosen_users.request_time, interactions.as_of) AS as_of)
    FROM _hiersql.select_window('{{interactions}}', $since, $before) AS interactions
    JOIN chosen_users USING (user_key)
    WHERE interactions.time < coalesce(chosen_users.request_time, 'infinity')
)
FROM _hiersql.apply_returns('request_histories')

-- name: read_ratings
-- A chosen user and a title, with its rating. Equal to `_hiersql.compute_ratings`, but items skip the grouping by
-- title, which halves the time for the target `items`.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}}),
user_items AS MATERIALIZED (FROM _hiersql.join_segments('chosen_interactions', $target, $min_portion, $has_event_kinds)),
title_totals AS (
    SELECT user_key, segment_key AS title_key, size, _hiersql.sum_fixed_point(portion) AS total, bool_or(seen) AS seen
    FROM user_items
    WHERE segment_key IS NOT NULL
    GROUP BY user_key, segment_key, size
    UNION ALL
    SELECT user_key, item_key, NULL, portion, seen FROM user_items WHERE segment_key IS NULL AND $mixed
)
SELECT user_key, title_key, _hiersql.compute_rating($aggregation, $c, $max_val, total, size)::FLOAT AS rating, seen
FROM title_totals;

-- name: read_weighted_ratings
-- The same, where quantities or prices weigh the ratings.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}})
SELECT user_key, title_key, rating::FLOAT AS rating, seen
FROM _hiersql.compute_weighted_ratings('chosen_interactions', $target, $mixed, $aggregation, $c, $max_val, $min_portion);

-- name: read_events
-- A qualified interaction of a chosen user, under the title that it counts for.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}})
SELECT user_key, title_key, epoch_us(time) AS time, portion::FLOAT AS portion
FROM _hiersql.title_events('chosen_interactions', $target, $mixed, $min_portion);

-- name: read_dismissed
-- A chosen user and a title that an event of weight 0 marks as seen.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}})
FROM _hiersql.dismissed_titles('chosen_interactions', $target, $mixed);

-- name: read_abandoned
-- A chosen user and a title with an item that they started, and abandoned below $min_portion.
WITH abandoned_interactions AS NOT MATERIALIZED (
    SELECT * FROM ({{chosen_interactions}}) WHERE portion < $min_portion
)
SELECT DISTINCT user_key, title_key
FROM _hiersql.title_events(
    'abandoned_interactions', $target, (SELECT mixed FROM _hiersql.targets WHERE target = $target), _hiersql.started_portion()
)
WHERE seen;

-- name: read_user_columns
-- A chosen user's row of the users table, in the order of `chosen_users`.
SELECT user_attributes.*
FROM chosen_users
LEFT JOIN _hiersql.user_keys USING (user_key)
LEFT JOIN _hiersql.user_attributes ON user_attributes.user_id = user_keys.user_id
ORDER BY chosen_users.row_index;

-- name: list_other_levels
-- A hierarchy level other than the target's.
SELECT targets.target
FROM _hiersql.targets, (SELECT * FROM _hiersql.targets WHERE target = $target) AS target_row
WHERE targets.target <> targets.hierarchy
    AND (targets.hierarchy, targets.level) IS DISTINCT FROM (target_row.hierarchy, target_row.level)
ORDER BY targets.target;

-- name: read_groups
-- A title and a segment of the target $grouping that contains any of its items, ordered by segment id.
SELECT title_groups.title_key, title_groups.segment_key
FROM _hiersql.title_groups($target, $grouping) AS title_groups
JOIN _hiersql.segments USING (segment_key)
ORDER BY segments.segment_id;
