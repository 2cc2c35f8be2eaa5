-- The report's summary and examples.

-- name: list_best_runs
-- The best run of a board, and the 95% confidence interval of its lift over the board's best baseline.
-- `unfinished` lists the models that a search on that board did not compare.
-- The interval uses the delta method for a ratio of means, paired by user, with a user's folds as one cluster.
WITH best_runs AS MATERIALIZED (
    SELECT
        leaderboard.*,
        count(*) FILTER (beats_baseline IS NOT NULL) OVER (PARTITION BY board) AS model_run_count,
        bool_or(is_tuned) OVER (PARTITION BY board) AS has_tuning,
        max(runs.repeat_share) OVER (PARTITION BY board) AS repeat_share
    FROM _hiersql.report_leaderboard AS leaderboard
    JOIN _hiersql.runs USING (run_id)
    QUALIFY row_number() OVER (
        PARTITION BY board ORDER BY rank, beats_baseline IS NOT NULL, NOT is_tuned, run_id
    ) = 1
),
paired_scores AS MATERIALIZED (
    SELECT
        best_runs.board,
        user_metrics.fold,
        user_metrics.user_key,
        max(if(best_runs.metric = 'recall', user_metrics.recall, user_metrics.ndcg))
            FILTER (user_metrics.run_id = best_runs.run_id) AS best_value,
        max(if(best_runs.metric = 'recall', user_metrics.recall, user_metrics.ndcg))
            FILTER (user_metrics.run_id = best_runs.baseline_run) AS baseline_value,
        count(*) OVER (PARTITION BY best_runs.board, user_metrics.fold) AS fold_user_count
    FROM (
        SELECT board, metric, top_n, run_id, baseline_run, unnest([run_id, baseline_run]) AS paired_run FROM best_runs
    ) AS best_runs
    JOIN _hiersql.user_metrics
        ON user_metrics.run_id = best_runs.paired_run
        AND user_metrics.top_n = best_runs.top_n
        AND user_metrics.subset = 'all'
    GROUP BY best_runs.board, user_metrics.fold, user_metrics.user_key
),
residuals AS (
    SELECT
        board,
        sum((best_value - (1 + best_runs.lift) * baseline_value) / fold_user_count) AS residual,
        sum(baseline_value / fold_user_count) AS baseline_weight
    FROM paired_scores
    JOIN best_runs USING (board)
    GROUP BY board, user_key
),
intervals AS (
    SELECT
        board,
        count(*) AS users,
        _hiersql.confidence_half_width(stddev_samp(residual) / nullif(avg(baseline_weight), 0), count(*))
            AS half_width
    FROM residuals
    GROUP BY board
),
tuned_boards AS (
    SELECT leaderboard.board, tunings.tuning_id, run_id FROM leaderboard JOIN _hiersql.tunings USING (run_id, top_n)
),
-- A model is compared once another search has finished it, or once it has a run that no search made.
unfinished_models AS (
    SELECT tuned_boards.board, unfinished.*
    FROM _hiersql.unfinished_models AS unfinished
    JOIN tuned_boards USING (tuning_id)
    ANTI JOIN (
        SELECT board, model FROM _hiersql.trials JOIN tuned_boards USING (tuning_id)
        ANTI JOIN _hiersql.unfinished_models USING (tuning_id, model)
        UNION ALL
        SELECT board, model FROM leaderboard ANTI JOIN tuned_boards USING (run_id)
    ) AS compared_models USING (board, model)
    QUALIFY row_number() OVER (PARTITION BY board, model ORDER BY tuning_id DESC) = 1
),
unfinished_groups AS (
    SELECT board, string_agg(model, ', ' ORDER BY trial) AS models, outcome, note, min(trial) AS first_trial
    FROM unfinished_models
    GROUP BY board, outcome, note
)
SELECT
    best_runs.target, best_runs.board_priority, best_runs.split_label, best_runs.top_n, best_runs.stale,
    best_runs.run_count, intervals.users, best_runs.run_id, best_runs.model,
    best_runs.config_label, best_runs.params,
    best_runs.metric, best_runs.value, best_runs.coverage, best_runs.baseline,
    best_runs.baseline IS NOT NULL AND best_runs.beats_baseline IS NULL AS is_baseline,
    best_runs.model_run_count, best_runs.has_tuning, best_runs.repeat_share,
    (
        SELECT coalesce(list(struct_pack(models, outcome, note) ORDER BY first_trial, models), [])
        FROM unfinished_groups
        WHERE unfinished_groups.board = best_runs.board
    ) AS unfinished,
    best_runs.lift,
    best_runs.lift - intervals.half_width AS lift_low,
    best_runs.lift + intervals.half_width AS lift_high,
    (
        SELECT min(recommenders.recommender) FROM recommenders
        WHERE recommenders.target = best_runs.target AND recommenders.model = best_runs.model
            AND recommenders.params::VARCHAR = best_runs.params::VARCHAR
    ) AS recommender
FROM best_runs
LEFT JOIN intervals USING (board)
ORDER BY best_runs.board_index;

-- name: list_example_users
-- A light, a typical and a heavy user, by their count of qualified interactions.
WITH activity AS (
    SELECT
        user_key,
        row_number() OVER (ORDER BY count(*), user_key) AS activity_rank,
        count(*) OVER () AS user_count
    FROM _hiersql.qualify('_hiersql.interactions', (SELECT min_portion FROM _hiersql.target('items')))
    GROUP BY user_key
)
SELECT user_keys.user_id, arg_min(quantiles.name, abs(quantiles.quantile - 0.5)) AS name
FROM (VALUES ('A light user', 0.1), ('A typical user', 0.5), ('A heavy user', 0.9)) AS quantiles(name, quantile)
JOIN activity ON activity.activity_rank = ceil(quantiles.quantile * activity.user_count)
JOIN _hiersql.user_keys USING (user_key)
GROUP BY user_keys.user_id
ORDER BY min(quantiles.quantile);

-- name: list_example_recommenders
-- One recommender per target: a personalized one before `popular`, then the latest.
SELECT
    recommenders.recommender, recommenders.target, recommenders.model,
    recommenders.served <> 'stored lists' AS has_reasons, targets.mixed,
    coalesce((recommenders.params ->> 'min_portion')::DOUBLE, targets.min_portion) AS min_portion
FROM recommenders
JOIN _hiersql.targets USING (target)
QUALIFY row_number() OVER (
    PARTITION BY target ORDER BY recommenders.model = 'popular', recommenders.trained_at DESC, recommenders.recommender
) = 1
ORDER BY targets.mixed DESC, recommenders.target
LIMIT 4;

-- name: read_example_history
-- One of a user's latest titles, with their total title count.
WITH user_interactions AS (
    SELECT * FROM _hiersql.interactions
    WHERE user_key = (SELECT user_key FROM _hiersql.user_keys WHERE user_id = $user)
)
SELECT titles.label, count(*) OVER () AS title_count
FROM _hiersql.title_events('user_interactions', $target, $mixed, $min_portion) AS title_events
JOIN _hiersql.titles USING (title_key)
GROUP BY title_key, titles.label
ORDER BY max(title_events.time) DESC NULLS LAST, count(*) DESC, title_key
LIMIT 5;

-- name: read_example_recommendations
-- An entry of a user's recommendations.
SELECT kind, id, label, source FROM recommend($recommender, $user, n := 5) ORDER BY rank;

-- name: read_example_explanation
-- The title of a user's history with the largest contribution to a recommended title's score.
SELECT kind, id, label
FROM because($recommender, $user, $title, kind := $kind)
WHERE contribution > 0
ORDER BY rank
LIMIT 1;
