-- Scoring a fold's lists.

-- name: create_schema
-- Creates the schema for the evaluator's macros in an in-memory session.
CREATE SCHEMA _hiersql;

-- name: load_fold
-- Loads a fold's ground truth into temporary tables, once for all configurations.
CREATE OR REPLACE TEMP TABLE fold_users AS FROM test_users;

-- A title with any rating, in each subset that contains it.
CREATE OR REPLACE TEMP TABLE fold_titles AS
SELECT 'all' AS subset, title_key FROM rated_titles
UNION ALL
SELECT CASE WHEN title_key < 0 THEN 'segment' ELSE 'item' END, title_key
FROM rated_titles
WHERE $is_mixed_target
UNION ALL
SELECT 'cold', title_key FROM cold_titles WHERE 'cold' NOT IN (SELECT subset FROM subsets)
UNION ALL
SELECT DISTINCT subset, title_key FROM subsets SEMI JOIN rated_titles USING (title_key);

-- A user and a relevant title, in each subset that contains it.
CREATE OR REPLACE TEMP TABLE fold_ground_truth AS
SELECT fold_titles.subset, ground_truth.* EXCLUDE (repeated)
FROM ground_truth
JOIN fold_titles USING (title_key)
UNION ALL
SELECT CASE WHEN repeated THEN 'repeat' ELSE 'new' END, * EXCLUDE (repeated)
FROM ground_truth
WHERE $has_repeat_subsets;

-- A user who has a relevant title in a subset.
CREATE OR REPLACE TEMP TABLE subset_users AS
SELECT subset, user_key, count(*) AS relevant_count FROM fold_ground_truth GROUP BY ALL;

-- name: list_subset_users
-- A subset of titles, with the test users who have a title in it.
SELECT subset, list(user_key) AS user_keys FROM subset_users GROUP BY subset ORDER BY subset;

-- name: score_lists
-- Scores one list per user and configuration. Fills `user_scores` and `covered_titles` for `summarize`.
CREATE OR REPLACE TEMP TABLE user_scores AS
WITH segment_counts AS (
    SELECT config_id, cutoffs.top_n, lists.user_key, count(*) AS segment_count
    FROM lists
    JOIN cutoffs USING (config_id)
    WHERE $is_mixed_target AND lists.title_key < 0 AND lists.rank <= cutoffs.top_n
    GROUP BY ALL
)
SELECT
    scores.*,
    fold_users.history,
    CASE WHEN $is_mixed_target AND scores.subset = 'all' THEN fold_users.watched_share END AS watched_share,
    CASE WHEN $is_mixed_target AND scores.subset = 'all'
        THEN coalesce(segment_counts.segment_count, 0) / top_n
    END AS segment_share
FROM _hiersql.score_users('lists', 'fold_ground_truth', 'cutoffs') AS scores
JOIN fold_users USING (user_key)
LEFT JOIN segment_counts USING (config_id, top_n, user_key);

CREATE OR REPLACE TEMP TABLE covered_titles AS
SELECT lists.config_id, subset_users.subset, lists.title_key, min(lists.rank) AS rank
FROM lists
JOIN (FROM subset_users WHERE subset NOT IN ('repeat', 'new')) AS subset_users USING (user_key)
GROUP BY ALL;

-- name: score_leave_one_out
-- Scores leave-one-out from the ranks of the held-out titles. Fills `user_scores` and `covered_titles`.
CREATE OR REPLACE TEMP TABLE user_scores AS
WITH hit_counts AS (
    SELECT config_id, cutoffs.top_n, fold_titles.subset, hits.user_key, count(*) AS hit_count
    FROM hits
    JOIN fold_titles USING (title_key)
    JOIN cutoffs USING (config_id)
    WHERE hits.rank <= cutoffs.top_n
    GROUP BY ALL
)
SELECT
    config_id,
    top_n,
    subset,
    user_key,
    coalesce(hit_counts.hit_count, 0) / subset_users.relevant_count AS recall,
    fold_users.history,
    CASE WHEN $is_mixed_target AND subset = 'all' THEN fold_users.watched_share END AS watched_share,
    CASE WHEN $is_mixed_target AND subset = 'all'
        THEN coalesce(segment_counts.segment_count, 0) / subset_users.relevant_count / top_n
    END AS segment_share
FROM subset_users
JOIN fold_users USING (user_key)
CROSS JOIN cutoffs
LEFT JOIN hit_counts USING (config_id, top_n, subset, user_key)
LEFT JOIN segment_counts USING (config_id, top_n, user_key);

CREATE OR REPLACE TEMP TABLE covered_titles AS FROM first_ranks;

-- name: summarize
-- A metric of one configuration, cutoff and subset. Buckets of history length are additional subsets.
WITH with_history_buckets AS (
    SELECT * FROM user_scores
    UNION ALL
    SELECT * REPLACE (
        'history ' || CASE
            WHEN history = 0 THEN '0'
            WHEN history < 5 THEN '1-4'
            WHEN history < 20 THEN '5-19'
            WHEN history < 100 THEN '20-99'
            ELSE '100+'
        END AS subset
    )
    FROM user_scores
    WHERE subset = 'all'
),
metric_values AS (
    SELECT * EXCLUDE (user_key, history, watched_share), (watched_share - segment_share) ** 2 AS share_mse
    FROM with_history_buckets
),
covered_counts AS (
    SELECT config_id, cutoffs.top_n, subset, count(*) AS title_count
    FROM covered_titles
    SEMI JOIN fold_titles USING (subset, title_key)
    JOIN cutoffs USING (config_id)
    WHERE covered_titles.rank <= cutoffs.top_n
    GROUP BY ALL
)
SELECT * FROM _hiersql.compute_means('metric_values')
UNION ALL
SELECT
    config_id, top_n, subset, 'coverage', coalesce(covered_counts.title_count, 0) / title_counts.title_count,
    NULL, NULL, user_counts.user_count::INTEGER
FROM (SELECT subset, count(*) AS title_count FROM fold_titles GROUP BY subset) AS title_counts
JOIN (SELECT subset, count(*) AS user_count FROM subset_users GROUP BY subset) AS user_counts USING (subset)
CROSS JOIN cutoffs
LEFT JOIN covered_counts USING (config_id, top_n, subset);

-- name: read_user_metrics
-- A user's metrics for one configuration, cutoff and subset, in an order that compresses well.
SELECT user_scores.*, fold_users.unknown_user_id
FROM user_scores
JOIN fold_users USING (user_key)
ORDER BY user_scores.config_id, user_scores.top_n, user_scores.subset, user_key;
