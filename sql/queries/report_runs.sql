-- The data of the report's charts about runs.

-- name: compare_models
-- A metric of each model's best run on a board. Values and interval bounds are averaged over folds.
SELECT
    board_index, target, split_label, metric, model, config_label, role,
    avg(value) AS value, avg(low) AS low, avg(high) AS high
FROM _hiersql.best_run_metrics
WHERE history IS NULL
GROUP BY board_index, target, split_label, metric, is_primary_metric, rank, model, config_label, role
ORDER BY board_index, is_primary_metric DESC, rank, model;

-- name: compare_models_by_fold
-- The primary metric of each model's best run in one fold, for boards with several folds.
SELECT board_index, target, split_label, metric, model, fold, cutoff, value, low, high, users
FROM _hiersql.best_run_metrics
WHERE is_primary_metric AND history IS NULL
QUALIFY count(DISTINCT fold) OVER (PARTITION BY board_index) > 1
ORDER BY board_index, rank, model, fold;

-- name: compare_models_by_history
-- The primary metric of each model's best run in one bucket of history length, averaged over folds.
SELECT
    board_index, target, split_label, metric, model, history,
    regexp_extract(history, '\d+')::INTEGER AS min_history_length,
    avg(value) AS value, avg(low) AS low, avg(high) AS high, sum(users)::BIGINT AS users
FROM _hiersql.best_run_metrics
WHERE is_primary_metric AND history IS NOT NULL
GROUP BY board_index, target, split_label, metric, rank, model, history
HAVING sum(users) >= 10
ORDER BY board_index, rank, model, min_history_length;

-- name: list_trials
-- A tuning trial, with the best feasible value up to that trial. The latest search is first.
SELECT
    tuning_id, recommender, target, metric, top_n, trial, model, value, coverage, chosen,
    feasible AND status = 'completed' AS feasible,
    max(value) FILTER (feasible AND status = 'completed') OVER (PARTITION BY tuning_id ORDER BY trial) AS best_so_far
FROM trials
WHERE value IS NOT NULL
ORDER BY tuning_id DESC, trial;

-- name: read_recall_coverage
-- A configuration of a personalized model on a board.
-- `on_curve`: it is in the largest grid of k and beta whose other parameters are equal.
-- `on_front`: it is on the Pareto front of recall and coverage for its model. Of the others, 200 are sampled.
WITH configs AS (
    SELECT
        *,
        try_cast(param_map['k'] AS BIGINT) AS k,
        try_cast(param_map['beta'] AS DOUBLE) AS beta,
        _hiersql.format_params_except(param_map, ['k', 'beta']) AS grid
    FROM _hiersql.report_leaderboard
    WHERE model NOT IN ('popular', 'demographic')
),
largest_grids AS (
    SELECT board, model, grid AS largest_grid
    FROM configs
    GROUP BY board, model, grid
    HAVING count(DISTINCT (k, beta)) > 1
    QUALIFY row_number() OVER (PARTITION BY board, model ORDER BY count(*) DESC, max(value) DESC, grid) = 1
),
flagged_configs AS (
    SELECT
        *,
        grid = largest_grid AS on_curve,
        recall > coalesce(max(recall) OVER higher_coverage, -1) AS on_front
    FROM configs
    JOIN largest_grids USING (board, model)
    WINDOW higher_coverage AS (
        PARTITION BY board, model ORDER BY coverage DESC, recall DESC, grid <> largest_grid, run_id
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
)
SELECT board, target, split_label, model, run_id, config_label, k, beta, recall, coverage, on_curve, on_front
FROM flagged_configs
QUALIFY on_curve OR on_front
    OR row_number() OVER (PARTITION BY board, model, on_curve OR on_front ORDER BY md5(run_id::VARCHAR)) <= 200
ORDER BY count(*) OVER (PARTITION BY board) < 6, board_index, model, on_front DESC, recall DESC, run_id;

-- name: read_aggregation_curves
-- Recall and coverage at one c, overall or for one kind of title. For each model and aggregation, the other
-- parameters are fixed to the best of the combinations with the most values of c.
WITH configs AS (
    SELECT
        *,
        param_map['aggregation'] AS aggregation,
        try_cast(param_map['c'] AS DOUBLE) AS c,
        _hiersql.format_params_except(param_map, ['c']) AS curve
    FROM _hiersql.report_leaderboard
),
longest_curves AS (
    SELECT board, model, curve
    FROM configs
    GROUP BY board, model, aggregation, curve
    HAVING count(DISTINCT c) > 1
    QUALIFY row_number() OVER (
        PARTITION BY board, model, aggregation ORDER BY count(DISTINCT c) DESC, max(value) DESC, curve
    ) = 1
)
SELECT
    configs.board, configs.target, configs.split_label, configs.model, configs.aggregation,
    configs.param_map['k'] AS k, configs.param_map['beta'] AS beta, configs.c,
    CASE metrics.subset WHEN 'all' THEN 'overall' ELSE metrics.subset || 's' END AS titles,
    avg(metrics.value) FILTER (metrics.metric = 'recall') AS recall,
    avg(metrics.value) FILTER (metrics.metric = 'coverage') AS coverage
FROM configs
SEMI JOIN longest_curves USING (board, model, curve)
JOIN _hiersql.metrics USING (run_id, top_n)
WHERE metrics.subset IN ('all', 'item', 'segment')
GROUP BY
    configs.board_index, configs.board, configs.target, configs.split_label, configs.model, configs.aggregation,
    k, beta, configs.c, metrics.subset
ORDER BY configs.board_index, configs.aggregation DESC, configs.model, metrics.subset, configs.c;

-- name: read_segment_shares
-- The share of segments in the lists at one c, beta and k, and the share in the test users' histories.
-- Only a model's smallest and largest k are included.
WITH configs AS (
    SELECT
        *,
        param_map['aggregation'] AS aggregation,
        try_cast(param_map['c'] AS DOUBLE) AS c,
        try_cast(param_map['beta'] AS DOUBLE) AS beta,
        try_cast(param_map['k'] AS BIGINT) AS k,
        _hiersql.format_params_except(param_map, ['c', 'beta', 'k']) AS grid
    FROM _hiersql.report_leaderboard
    WHERE share_mse IS NOT NULL
    QUALIFY count(DISTINCT c) OVER (PARTITION BY board, model, grid, beta, k) > 1
),
largest_grids AS (
    SELECT board, model, grid, min(k) AS min_k, max(k) AS max_k
    FROM configs
    GROUP BY board, model, aggregation, grid
    QUALIFY row_number() OVER (PARTITION BY board, model, aggregation ORDER BY count(*) DESC, min(run_id)) = 1
),
watched_shares AS (
    SELECT board, avg(user_metrics.watched_share) AS watched_share
    FROM (SELECT board, top_n, min(run_id) AS run_id FROM configs GROUP BY ALL)
    JOIN _hiersql.user_metrics USING (run_id, top_n)
    GROUP BY board
)
SELECT
    configs.board, configs.target, configs.split_label, configs.model, configs.aggregation,
    configs.beta, configs.k, configs.c, watched_shares.watched_share,
    avg(metrics.value) AS segment_share
FROM configs
JOIN largest_grids USING (board, model, grid)
JOIN watched_shares USING (board)
JOIN _hiersql.metrics USING (run_id, top_n)
WHERE metrics.subset = 'all' AND metrics.metric = 'segment_share'
    AND coalesce(configs.k IN (largest_grids.min_k, largest_grids.max_k), true)
GROUP BY
    configs.board_index, configs.board, configs.target, configs.split_label, configs.model, configs.aggregation,
    configs.beta, configs.k, configs.c, watched_shares.watched_share
ORDER BY configs.board_index, configs.aggregation DESC, configs.model, configs.beta, configs.k, configs.c;

-- name: read_balance
-- One of up to 1,000 test users of a run, before or after calibration. Each target has its best calibrated run
-- and the run that differs only in calibration or, if there is no such pair, its best run.
WITH configs AS MATERIALIZED (
    SELECT
        *,
        param_map['balance'] IS NOT NULL AND param_map['balance_strength']::DOUBLE > 0 AS calibrated,
        _hiersql.format_params_except(param_map, [name FOR name IN map_keys(param_map) IF name LIKE 'balance%'])
            AS other_params
    FROM _hiersql.report_leaderboard
    WHERE share_mse IS NOT NULL
),
run_pairs AS (
    SELECT uncalibrated.board, [uncalibrated.run_id, balanced.run_id] AS run_ids
    FROM configs AS uncalibrated
    LEFT JOIN configs AS balanced
        ON balanced.calibrated
        AND (balanced.board, balanced.model, balanced.other_params)
            = (uncalibrated.board, uncalibrated.model, uncalibrated.other_params)
    WHERE NOT uncalibrated.calibrated
    QUALIFY row_number() OVER (
        PARTITION BY uncalibrated.target
        ORDER BY balanced.run_id IS NULL, uncalibrated.board_index, uncalibrated.rank, balanced.share_mse,
            uncalibrated.run_id, balanced.run_id
    ) = 1
)
SELECT
    configs.target, configs.split_label, configs.model, configs.run_id,
    configs.calibrated, configs.share_mse, configs.recall,
    user_metrics.history, user_metrics.watched_share, user_metrics.segment_share AS recommended_share
FROM (SELECT board, unnest(run_ids) AS run_id FROM run_pairs)
JOIN configs USING (board, run_id)
JOIN _hiersql.user_metrics USING (run_id, top_n)
WHERE user_metrics.subset = 'all' AND user_metrics.watched_share IS NOT NULL
QUALIFY row_number() OVER (
    PARTITION BY run_id ORDER BY user_metrics.fold DESC, md5(user_metrics.user_key::VARCHAR)
) <= 1000
ORDER BY
    configs.board_index, configs.calibrated,
    user_metrics.watched_share, user_metrics.segment_share, user_metrics.history;

-- name: read_selector_bounds
-- The NDCG of a member, the selector or the oracle, over the folds of a selector's run or in its training.
WITH latest_period AS (
    SELECT * FROM selector_bounds
    QUALIFY rank() OVER (PARTITION BY run_id, recommender ORDER BY period = 'test' DESC) = 1
),
bounds AS (
    SELECT run_id, recommender, period, role, if(role = 'member', member, NULL) AS member, top_n,
        avg(ndcg) AS ndcg, bool_or(chooses) AS chooses
    FROM latest_period
    GROUP BY ALL
)
SELECT
    coalesce(bounds.recommender, 'run ' || bounds.run_id) AS selector,
    coalesce(runs.target, recommenders.target) AS target,
    bounds.period,
    bounds.role,
    coalesce(bounds.member, if(bounds.role = 'hindsight', 'upper bound', 'selector')) AS candidate,
    bounds.top_n,
    bounds.ndcg,
    bounds.ndcg / nullif(max(bounds.ndcg) FILTER (bounds.role = 'member') OVER (PARTITION BY selector), 0) - 1
        AS over_best_member,
    bounds.chooses
FROM bounds
LEFT JOIN _hiersql.runs USING (run_id)
LEFT JOIN _hiersql.recommenders USING (recommender)
ORDER BY bounds.run_id DESC NULLS LAST, selector, bounds.ndcg DESC, bounds.role DESC, candidate;

-- name: count_selector_choices
-- The number of users in an activity quintile who get one member, in a run's last fold or in training.
WITH choices AS (
    SELECT *
    FROM _hiersql.selector_probabilities
    WHERE chosen
    QUALIFY rank() OVER (PARTITION BY run_id, recommender ORDER BY fold DESC) = 1
),
bucketed AS (
    SELECT
        choices.*,
        coalesce(user_counts.interactions, 0) AS interactions,
        ntile(5) OVER (
            PARTITION BY run_id, recommender ORDER BY user_counts.interactions NULLS FIRST, user_key
        ) AS quintile
    FROM choices
    LEFT JOIN _hiersql.user_counts USING (user_key)
)
SELECT
    coalesce(bucketed.recommender, 'run ' || bucketed.run_id) AS selector,
    coalesce(any_value(runs.target), any_value(recommenders.target)) AS target,
    format('{:,}–{:,}', min(min(interactions)) OVER same_quintile, max(max(interactions)) OVER same_quintile)
        AS interactions,
    bucketed.member,
    count(*) AS users
FROM bucketed
LEFT JOIN _hiersql.runs USING (run_id)
LEFT JOIN _hiersql.recommenders USING (recommender)
GROUP BY bucketed.run_id, bucketed.recommender, bucketed.quintile, bucketed.member
WINDOW same_quintile AS (PARTITION BY bucketed.run_id, bucketed.recommender, bucketed.quintile)
ORDER BY bucketed.run_id DESC NULLS LAST, selector, bucketed.quintile, bucketed.member;
