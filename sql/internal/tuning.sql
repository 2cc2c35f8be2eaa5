-- The outcomes of searches by `tune`.

-- A model that a search could not compare with its winner, or that scored higher but did not fit the budget.
CREATE OR REPLACE VIEW _hiersql.unfinished_models AS
WITH flagged_trials AS (
    SELECT *, bool_or(status = 'completed') OVER (PARTITION BY tuning_id, model) AS has_completed_trial
    FROM _hiersql.trials
)
SELECT tuning_id, model, trial, status, replace(status, '_', ' ') AS outcome, note
FROM flagged_trials
WHERE NOT has_completed_trial OR (status = 'over_budget' AND value IS NOT NULL)
QUALIFY row_number() OVER (PARTITION BY tuning_id, model ORDER BY value DESC NULLS LAST, trial) = 1;
