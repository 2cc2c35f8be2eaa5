-- Interactions that repeat a title.

-- name: count_repeats
-- A chosen user's held-out interactions, and how many of them repeat a title that the user had at an earlier time.
-- Held out are those in [$since, $until), where NULL is unbounded, and with $is_last_only only the user's latest.
-- The next item of an ordered hierarchy (an episode) is not a repeat; another product of a category is.
WITH chosen_interactions AS (
    SELECT user_key, item_key, portion, time, event FROM {{interactions}}
    WHERE user_key IN (SELECT user_key FROM chosen_users)
    UNION ALL
    SELECT user_key, item_key, portion, $since::TIMESTAMP, event FROM test_interactions
    WHERE user_key IN (SELECT user_key FROM chosen_users)
),
title_interactions AS (
    SELECT
        qualified.user_key,
        qualified.time,
        CASE
            WHEN hierarchies.ordered OR target_row.mixed THEN qualified.item_key
            ELSE members.segment_key
        END AS title_key
    FROM _hiersql.qualify('chosen_interactions', $min_portion) AS qualified
    CROSS JOIN _hiersql.target($target) AS target_row
    LEFT JOIN _hiersql.hierarchies USING (hierarchy)
    LEFT JOIN (SELECT * FROM _hiersql.members WHERE target = $target) AS members USING (item_key)
),
flagged_interactions AS (
    SELECT
        user_key,
        time,
        if(time IS NULL, row_number() OVER by_time, rank() OVER by_time) > 1 AS is_repeat,
        time = max(time) OVER (PARTITION BY user_key) AS is_last
    FROM title_interactions
    WHERE title_key IS NOT NULL
    WINDOW by_time AS (PARTITION BY user_key, title_key ORDER BY time NULLS FIRST)
)
SELECT user_key, count(*) AS interaction_count, count(*) FILTER (is_repeat) AS repeat_count
FROM flagged_interactions
WHERE ($since::TIMESTAMP IS NULL OR time >= $since::TIMESTAMP)
    AND ($until::TIMESTAMP IS NULL OR time < $until::TIMESTAMP)
    AND (is_last OR NOT $is_last_only)
GROUP BY user_key;
