-- The relations that several queries of the report read.

-- A metric of each model's best run on a board, in one fold, for all users or one bucket of history length.
CREATE OR REPLACE VIEW _hiersql.best_run_metrics AS
WITH best_runs AS (
    SELECT * FROM _hiersql.report_leaderboard
    QUALIFY row_number() OVER (PARTITION BY board, model, param_map['lists'] ORDER BY rank, run_id) = 1
)
SELECT
    best_runs.board_index, best_runs.rank, best_runs.target, best_runs.split_label,
    coalesce(best_runs.param_map['lists'], best_runs.model) AS model, best_runs.config_label,
    CASE
        WHEN best_runs.baseline IS NOT NULL AND best_runs.beats_baseline IS NULL THEN 'baseline'
        ELSE 'model'
    END AS role,
    metrics.metric, metrics.metric = best_runs.metric AS is_primary_metric, metrics.fold,
    left(best_runs.split ->> format('$.windows[{}][0]', greatest(metrics.fold - 1, 0)), 10) AS cutoff,
    nullif(regexp_extract(metrics.subset, '^history (.*)', 1), '') AS history,
    metrics.value, metrics.low, metrics.high, metrics.users
FROM best_runs
JOIN _hiersql.metrics USING (run_id, top_n)
WHERE metrics.metric IN (best_runs.metric, 'map') AND (metrics.subset = 'all' OR metrics.subset LIKE 'history %');

-- A leaderboard row, with labels for its split and configuration, and its board's position in the report.
-- A target's boards are prioritized by: current data, a comparison with a baseline, the current metric definition,
-- the protocol that is closest to a live service, the most models.
CREATE OR REPLACE VIEW _hiersql.report_leaderboard AS
WITH entries AS MATERIALIZED (
    SELECT
        *,
        map_from_entries([(name, params ->> name) FOR name IN json_keys(params)]) AS param_map,
        protocol <> 'loo' AND (split ->> 'lists') IS NULL AS has_old_definition,
        run_id IN (SELECT run_id FROM _hiersql.tunings) AS is_tuned
    FROM leaderboard
),
param_values AS (
    SELECT board, model, run_id, unnest(map_keys(param_map)) AS name, unnest(map_values(param_map)) AS text
    FROM entries
),
varying_params AS (
    SELECT *
    FROM param_values
    QUALIFY count(DISTINCT coalesce(text, '')) OVER (PARTITION BY board, model, name) > 1
),
config_labels AS (
    SELECT
        board,
        run_id,
        string_agg(name || ' ' || left(regexp_replace(text, '\.0$', ''), 40), ', ' ORDER BY name) AS config_label
    FROM varying_params
    GROUP BY board, run_id
),
boards AS (
    SELECT
        board,
        count(*) AS run_count,
        sum(count(*)) OVER (PARTITION BY target) AS target_run_count,
        row_number() OVER (
            PARTITION BY target
            ORDER BY
                stale,
                any_value(baseline) IS NULL OR (count(DISTINCT model) = 1 AND NOT bool_or(is_tuned)),
                has_old_definition,
                list_position(['replay', 'time', 'given', 'last', 'holdout', 'loo'], protocol),
                count(DISTINCT model) DESC,
                max(run_id) DESC,
                abs(top_n - 10),
                top_n
        ) AS board_priority
    FROM entries
    GROUP BY board, target, protocol, top_n, stale, has_old_definition
)
SELECT
    entries.*,
    boards.board_priority,
    boards.run_count,
    dense_rank() OVER (
        ORDER BY entries.stale, boards.board_priority, boards.target_run_count DESC, entries.target
    ) AS board_index,
    coalesce(config_labels.config_label, '') AS config_label,
    concat_ws(
        ', ',
        CASE entries.protocol
            WHEN 'loo' THEN 'leave-one-out' || coalesce(' hiding ' || (entries.split ->> 'hide'), '')
            WHEN 'time' THEN 'tested from ' || left(entries.split ->> '$.windows[0][0]', 10)
            WHEN 'replay' THEN 'requests replayed from ' || left(entries.split ->> '$.windows[0][0]', 10)
            WHEN 'last' THEN 'last interaction held out'
            WHEN 'given' THEN 'given test set'
            ELSE 'random ' || entries.protocol
        END,
        nullif(json_array_length(entries.split, '$.windows'), 1) || ' folds',
        'top ' || entries.top_n,
        CASE WHEN (entries.split ->> 'recommend_seen') = 'true' THEN 'seen titles allowed' END,
        'min_portion ' || nullif(entries.split ->> 'min_portion', '0.5'),
        CASE WHEN entries.has_old_definition THEN 'scored without the fallback' END,
        CASE WHEN entries.stale THEN 'on earlier data' END
    ) AS split_label
FROM entries
JOIN boards USING (board)
LEFT JOIN config_labels USING (board, run_id);

-- A run's parameters except `names`, as text. Runs with equal text lie on one curve or surface.
CREATE OR REPLACE MACRO _hiersql.format_params_except(param_map, names) AS
list_sort([entry FOR entry IN map_entries(param_map) IF NOT list_contains(names, entry.key)])::VARCHAR;
