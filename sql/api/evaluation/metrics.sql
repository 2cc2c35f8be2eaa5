-- A metric of a run, for one fold, list length and subset.
CREATE OR REPLACE VIEW metrics AS
SELECT
    run_id, runs.target, runs.protocol, runs.model, runs.params,
    metrics.fold, metrics.top_n, metrics.subset, metrics.metric,
    metrics.value, metrics.low, metrics.high, metrics.users
FROM _hiersql.metrics
JOIN _hiersql.runs USING (run_id);

COMMENT ON VIEW metrics IS 'The means over users of every run, with their 95% intervals from low to high.';
