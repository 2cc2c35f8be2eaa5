-- Planning and storing a search by `tune`.

-- name: count_users
-- One row: the number of known users.
SELECT count(*) FROM _hiersql.user_keys;

-- name: count_test_users
-- One row: the number of users that the run $run_id tested, summed over its folds.
SELECT sum(users)::BIGINT FROM _hiersql.metrics WHERE run_id = $run_id AND subset = 'all' AND metric = 'recall';

-- name: count_workload
-- One row: the numbers of the chosen users with an interaction, of their interactions, and of those before each cutoff.
SELECT
    count(DISTINCT user_key) AS user_count,
    count(*) AS interaction_count,
    count(*) FILTER (time < $validation_cutoff::TIMESTAMP) AS validation_train_count,
    count(*) FILTER (time < coalesce($test_cutoff::TIMESTAMP, 'infinity')) AS test_train_count
FROM {{interactions}}
WHERE user_key IN (SELECT user_key FROM chosen_users);

-- name: insert
-- Stores a search and its trials under the next tuning id. A result row lists the models that are unfinished for
-- one reason.
INSERT INTO _hiersql.tunings
SELECT coalesce(max(tuning_id), 0) + 1, now()::TIMESTAMP, $recommender, $target, $metric, $top_n, $min_coverage,
    $validation, $run_id
FROM _hiersql.tunings;

INSERT INTO _hiersql.trials BY NAME
SELECT (SELECT max(tuning_id) FROM _hiersql.tunings) AS tuning_id, * FROM new_trials;

SELECT string_agg(model, ', ' ORDER BY trial) AS models, status, outcome, note
FROM _hiersql.unfinished_models
WHERE tuning_id = (SELECT max(tuning_id) FROM _hiersql.tunings)
GROUP BY status, outcome, note
ORDER BY min(trial);

-- name: has_user_columns
-- One row: whether the users table has a column besides user_id.
SELECT count(*) > 1 FROM (DESCRIBE _hiersql.user_attributes);
