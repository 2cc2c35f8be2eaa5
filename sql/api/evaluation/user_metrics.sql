-- A metric of one test user in a run, for one fold, list length and subset.
CREATE OR REPLACE VIEW user_metrics AS
SELECT
    metric_values.run_id, metric_values.fold, metric_values.top_n, metric_values.subset,
    coalesce(user_keys.user_id, metric_values.unknown_user_id) AS user_id,
    metric_values.history, metric_values.metric, metric_values.value
FROM (SELECT *, (watched_share - segment_share) ** 2 AS share_mse FROM _hiersql.user_metrics) UNPIVOT (
    -- DuckDB 1.5.0 and 1.5.1 cannot read a stored UNPIVOT that lists bare column names.
    value FOR metric IN (COLUMNS([
        'recall', 'precision', 'map', 'map_over_n', 'ndcg', 'mrr', 'hit_rate', 'watched_share', 'segment_share',
        'share_mse', 'revenue'
    ]))
) AS metric_values
LEFT JOIN _hiersql.user_keys USING (user_key);

COMMENT ON VIEW user_metrics IS
'The per-user values of each mean. history: the number of the user''s titles that the model received.';
