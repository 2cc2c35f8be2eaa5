-- A paired t-test of two runs over their users, for one list length and metric. A user's folds are averaged.
CREATE OR REPLACE MACRO compare(run, other_run, part := 'all') AS TABLE
WITH both_runs AS MATERIALIZED (
    SELECT
        count(*) AS run_count,
        count(DISTINCT (stored_runs.target, stored_runs.protocol, stored_runs.split::VARCHAR, stored_runs.fingerprint))
            AS split_count
    FROM _hiersql.runs AS stored_runs, (VALUES (run), (other_run)) AS requested(run_id)
    WHERE stored_runs.run_id = requested.run_id
),
paired_users AS (
    SELECT
        user_metrics.top_n,
        user_metrics.metric,
        avg(user_metrics.value ORDER BY user_metrics.fold) FILTER (user_metrics.run_id = run) AS user_value,
        avg(user_metrics.value ORDER BY user_metrics.fold) FILTER (user_metrics.run_id = other_run) AS other_user_value
    FROM user_metrics
    WHERE user_metrics.run_id IN (run, other_run) AND user_metrics.subset = part
        AND user_metrics.metric <> 'watched_share'
    GROUP BY user_metrics.top_n, user_metrics.metric, user_metrics.user_id
    HAVING user_value + other_user_value IS NOT NULL
),
moments AS (
    SELECT
        top_n,
        metric,
        count(*) AS users,
        sum(_hiersql.to_fixed_point(user_value)) / users / 1e15 AS value,
        sum(_hiersql.to_fixed_point(other_user_value)) / users / 1e15 AS other_value,
        value - other_value AS difference,
        round(stddev_samp(user_value - other_user_value), 12) AS deviation
    FROM paired_users
    GROUP BY top_n, metric
),
t_statistics AS (
    -- Wallace's transformation takes t to a normal deviate; its tail is Abramowitz and Stegun's 26.2.17.
    SELECT
        *,
        difference / nullif(deviation, 0) * sqrt(users) AS t,
        (8 * users - 7) / (8 * users - 5) * sqrt((users - 1) * ln(1 + t * t / (users - 1))) AS z,
        1 / (1 + 0.2316419 * z) AS w
    FROM moments
)
SELECT
    top_n,
    metric,
    value,
    other_value,
    difference,
    difference - _hiersql.confidence_half_width(deviation, users) AS low,
    difference + _hiersql.confidence_half_width(deviation, users) AS high,
    CASE
        WHEN deviation = 0 THEN (difference = 0)::DOUBLE
        ELSE sqrt(2 / pi()) * exp(-z * z / 2)
            * w * (0.319381530 + w * (-0.356563782 + w * (1.781477937 + w * (-1.821255978 + w * 1.330274429))))
    END AS p_value,
    users
FROM both_runs
LEFT JOIN t_statistics ON true
WHERE CASE
    WHEN run_count < 2 THEN error('hiersql: Unknown run. The view `runs` lists them.')
    WHEN split_count > 1 THEN error(
        'hiersql: These runs differ in data, target or split, so their users cannot be paired. '
        || 'Evaluate both in one command.'
    )
    WHEN users IS NULL THEN error('hiersql: These runs share no list length in that subset.')
    ELSE true
END
ORDER BY top_n, metric;

COMMENT ON MACRO TABLE compare IS
'A paired test of two runs over users: the difference in each metric, its 95% interval and its p-value.';
