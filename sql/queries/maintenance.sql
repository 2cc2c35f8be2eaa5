-- `info` and `drop`.

-- name: get_info
-- One row per stored object. Runs of one model, target and protocol share a row.
WITH interaction_totals AS (
    SELECT interaction_count, user_count, earliest, latest
    FROM (SELECT coalesce(sum(interactions), 0)::BIGINT AS interaction_count, count(*) AS user_count FROM _hiersql.user_counts)
    CROSS JOIN _hiersql.log_span
),
attributes AS (
    SELECT table_name, 'columns: ' || string_agg(column_name, ', ' ORDER BY column_index) AS column_list
    FROM duckdb_columns()
    WHERE database_name = current_database() AND schema_name = '_hiersql' AND column_index > 1
    GROUP BY table_name
),
list_counts AS (
    SELECT recommenders.recommender, count(*) AS user_count
    FROM _hiersql.recommendations JOIN _hiersql.recommenders USING (recommender_key)
    WHERE rank = 1
    GROUP BY recommenders.recommender
),
objects (sort_order, part, name, count, stale, details) AS (
    SELECT 1, 'data', 'interactions', interaction_count, NULL::BOOLEAN, concat(
        format('by {:,} users', user_count),
        coalesce(', from ' || earliest::DATE || ' to ' || latest::DATE, ', without times')
    )
    FROM interaction_totals
    UNION ALL
    SELECT 2, 'data', 'items', count(*), NULL, (SELECT column_list FROM attributes WHERE table_name = 'item_attributes')
    FROM items
    UNION ALL
    SELECT 3, 'data', 'users', count(*), NULL, (SELECT column_list FROM attributes WHERE table_name = 'user_attributes')
    FROM users
    UNION ALL
    SELECT 4, 'data', 'rejected_rows', count(*), NULL, NULL FROM _hiersql.rejected_rows HAVING count(*) > 0
    UNION ALL
    SELECT 4, 'data', 'erasures', count(*), NULL, 'user ids that loads leave out' FROM _hiersql.erasures HAVING count(*) > 0
    UNION ALL
    SELECT 5, 'event', event, interactions, NULL, concat('weight ', weight, if(seen, '', ', does not count as seen'))
    FROM event_kinds
    UNION ALL
    SELECT 6, 'hierarchy', hierarchy, segments, NULL, concat(
        format('segments over {:,} items, by {}', items, form), if(mixed, ', mixed', ''), if(ordered, ', ordered', '')
    )
    FROM hierarchies
    UNION ALL
    SELECT 7, 'target', target, CASE WHEN hierarchy IS NOT NULL THEN segments END, NULL, concat(
        CASE WHEN hierarchy IS NOT NULL THEN format('aggregation {}, c {:g}, max_val {:g}, ', aggregation, c, max_val) END,
        'min_portion ', min_portion
    )
    FROM targets
    UNION ALL
    SELECT 8, 'runs', model, count(*), stale, concat(
        'on ', target, ', ', protocol, ', ', if(count(*) = 1, 'run ', concat('runs ', min(run_id), ' to ')), max(run_id)
    )
    FROM runs
    GROUP BY model, target, protocol, stale
    UNION ALL
    SELECT 9, 'recommender', recommender, NULL, stale, concat(
        model, ' on ', target, ', trained ', strftime(trained_at, '%Y-%m-%d %H:%M'),
        format(', lists stored for {:,} users', list_counts.user_count),
        format(', {:,} outdated users get {}', nullif(outdated_users, 0), live_model)
    )
    FROM recommenders LEFT JOIN list_counts USING (recommender)
    UNION ALL
    SELECT 10, 'campaign', campaign, users, NULL, 'users in the arms ' || array_to_string(arms, ', ') FROM campaigns
    UNION ALL
    SELECT 11, 'outside', concat_ws(' of ', part, recommender), rows, NULL, 'at ' || location FROM outside_data
)
SELECT * EXCLUDE (sort_order) FROM objects ORDER BY sort_order, name, details;

-- name: get_layout
-- One row: the mean number of row groups (of 122,880 rows) that cover a user key, the unused bytes and the format.
WITH row_groups AS (
    SELECT min(user_key) AS min_key, max(user_key) AS max_key FROM {{table}} GROUP BY rowid // 122880
)
SELECT
    coalesce(sum(max_key - min_key + 1) / (max(max_key) - min(min_key) + 1), 0) AS row_groups_per_user,
    (SELECT free_blocks * block_size FROM pragma_database_size() WHERE database_name = current_database()) AS unused_bytes,
    (SELECT format_version FROM _hiersql.format) AS format_version
FROM row_groups;

-- name: list_runs
-- One row per run, with whether its data has changed since.
SELECT run_id, stale FROM runs;

-- name: delete_trials
-- Deletes the trials of the tunings whose final run is in $run_ids.
DELETE FROM _hiersql.trials
WHERE tuning_id IN (SELECT tuning_id FROM _hiersql.tunings WHERE run_id IN (SELECT unnest($run_ids)));

-- name: find_hierarchy_dependents
-- One row per recommender that uses a target of $hierarchy, as its target or as a parameter value.
SELECT DISTINCT recommenders.recommender
FROM _hiersql.recommenders, _hiersql.targets
WHERE targets.hierarchy = $hierarchy
    AND (
        recommenders.target = targets.target
        OR list_contains(json_extract_string(recommenders.params, '$.*'), targets.target)
        OR contains('+' || (recommenders.params ->> 'cap'), '+' || targets.target || ':')
    )
ORDER BY ALL;

-- name: delete_rows
-- Deletes the rows whose column is in $values. Returns their count.
DELETE FROM {{table}} WHERE {{column}} IN (SELECT unnest($values));
