-- A run at one list length, ranked among the runs with the same data, target, split and length.
-- Over several folds, metrics and interval bounds are averaged, which gives a conservative interval.
CREATE OR REPLACE VIEW leaderboard AS
WITH fold_means AS (
    SELECT
        run_id,
        metrics.top_n,
        primary_metric,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = primary_metric) AS value,
        avg(metrics.low ORDER BY metrics.fold) FILTER (metrics.metric = primary_metric) AS low,
        avg(metrics.high ORDER BY metrics.fold) FILTER (metrics.metric = primary_metric) AS high,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'recall') AS recall,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'map') AS map,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'ndcg') AS ndcg,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'coverage') AS coverage,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'share_mse') AS share_mse,
        avg(metrics.value ORDER BY metrics.fold) FILTER (metrics.metric = 'revenue') AS revenue
    FROM _hiersql.metrics
    JOIN (
        SELECT run_id, CASE protocol WHEN 'loo' THEN 'recall' ELSE 'ndcg' END AS primary_metric
        FROM _hiersql.runs
    ) USING (run_id)
    WHERE metrics.subset = 'all'
    GROUP BY run_id, metrics.top_n, primary_metric
),
board_runs AS (
    SELECT
        *,
        dense_rank() OVER (ORDER BY stale, target, protocol, split::VARCHAR, fingerprint, top_n) AS board,
        model IN ('popular', 'demographic', 'repeat') AS is_baseline
    FROM runs
    JOIN fold_means USING (run_id)
),
baselines AS (
    SELECT board, run_id, model, value
    FROM board_runs
    WHERE is_baseline
    QUALIFY row_number() OVER (PARTITION BY board ORDER BY value DESC, run_id) = 1
)
SELECT
    board,
    board_runs.target,
    board_runs.protocol,
    board_runs.top_n,
    rank() OVER (PARTITION BY board ORDER BY board_runs.value DESC) AS rank,
    board_runs.run_id,
    board_runs.model,
    board_runs.primary_metric AS metric,
    board_runs.value,
    board_runs.low,
    board_runs.high,
    board_runs.recall,
    board_runs.map,
    board_runs.ndcg,
    board_runs.coverage,
    board_runs.share_mse,
    baselines.model AS baseline,
    baselines.run_id AS baseline_run,
    board_runs.value / nullif(baselines.value, 0) - 1 AS lift,
    CASE WHEN NOT board_runs.is_baseline THEN board_runs.value > baselines.value END AS beats_baseline,
    board_runs.stale,
    board_runs.params,
    board_runs.split,
    board_runs.revenue
FROM board_runs
LEFT JOIN baselines USING (board)
ORDER BY board, rank, board_runs.run_id;

COMMENT ON VIEW leaderboard IS
'Runs ranked within each board of comparable ones, by recall (loo) or NDCG, against the best baseline evaluated there.';
