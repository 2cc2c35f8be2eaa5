-- Storing and reading runs.

-- name: find_stored
-- A configuration digest among $digests that has stored runs, with its latest run.
SELECT config_digest, max(run_id) AS run_id
FROM _hiersql.runs
WHERE config_digest IN (SELECT unnest($digests::VARCHAR[]))
GROUP BY config_digest;

-- name: insert
-- Stores evaluated configurations under the next run ids. A result row is a config_id and its run_id.
CREATE OR REPLACE TEMP TABLE new_run_ids AS
SELECT
    config_id,
    ((SELECT run_id FROM _hiersql.last_run) + row_number() OVER (ORDER BY config_id))::INTEGER AS run_id
FROM new_runs;

UPDATE _hiersql.last_run SET run_id = (SELECT max(run_id) FROM new_run_ids);

INSERT INTO _hiersql.runs BY NAME
SELECT run_id, now()::TIMESTAMP AS created_at, new_runs.* EXCLUDE (config_id)
FROM new_runs JOIN new_run_ids USING (config_id) ORDER BY run_id;

INSERT INTO _hiersql.metrics BY NAME
SELECT run_id, new_metrics.* EXCLUDE (config_id) FROM new_metrics JOIN new_run_ids USING (config_id)
ORDER BY run_id, fold, top_n, subset, metric;

INSERT INTO _hiersql.user_metrics BY NAME
SELECT
    (SELECT list(run_id ORDER BY config_id) FROM new_run_ids)[list_position($config_ids, config_id)] AS run_id,
    * EXCLUDE (config_id)
FROM new_user_metrics;

SELECT config_id, run_id FROM new_run_ids;

-- name: read_metrics
-- A metric of the runs $run_ids, in their order.
SELECT metrics.*
FROM metrics
JOIN (
    SELECT unnest($run_ids::INTEGER[]) AS run_id, generate_subscripts($run_ids::INTEGER[], 1) AS run_index
) USING (run_id)
ORDER BY run_index, fold, top_n, subset <> 'all', subset LIKE 'history %',
    regexp_extract(subset, '^history (\d*)', 1).lpad(3, '0'), subset, metric;

-- name: read_leaderboard
-- A leaderboard row, best first. A NULL $run_ids or $target selects all.
SELECT * FROM leaderboard
WHERE ($run_ids IS NULL OR run_id IN (SELECT unnest($run_ids::INTEGER[]))) AND ($target IS NULL OR target = $target);

-- name: compare
-- A paired test of two runs, for one list length and metric.
SELECT * FROM compare($run, $other_run, part := $subset);

-- name: check_target
-- One row: the target. Raises for an unknown name.
SELECT target FROM _hiersql.target($target);

-- name: insert_diagnostics
-- Stores rows of a model's diagnostics, for a fold of a run or for a recommender.
INSERT INTO _hiersql.{{table}} BY NAME
SELECT $run_id::INTEGER AS run_id, $fold::INTEGER AS fold, $recommender::VARCHAR AS recommender, * FROM new_rows;
