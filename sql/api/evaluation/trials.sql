-- A configuration that `tune` evaluated on validation data, or could not.
CREATE OR REPLACE VIEW trials AS
SELECT
    tuning_id, tunings.recommender, tunings.target, trials.trial, trials.model, trials.params,
    tunings.metric, tunings.top_n, trials.value, trials.coverage,
    trials.coverage >= tunings.min_coverage AS feasible, trials.chosen,
    CASE WHEN trials.chosen THEN tunings.run_id END AS run_id,
    trials.seconds, trials.note, tunings.validation, tunings.created_at, trials.status
FROM _hiersql.trials
JOIN _hiersql.tunings USING (tuning_id);

COMMENT ON VIEW trials IS
'Every configuration of a search by tune, with its status and validation value. The chosen one has its test run.';
