-- A trained recommender.
CREATE OR REPLACE VIEW recommenders AS
SELECT
    stored_recommenders.recommender,
    stored_recommenders.target,
    stored_recommenders.model,
    stored_recommenders.params,
    stored_recommenders.seed,
    CASE stored_recommenders.scorer_type
        WHEN 'vectors' THEN 'stored vectors'
        WHEN 'lists' THEN 'stored lists'
        ELSE 'live'
    END AS served,
    stored_recommenders.fingerprint,
    stored_recommenders.version,
    stored_recommenders.trained_at,
    stored_recommenders.duration,
    stored_recommenders.fingerprint IS DISTINCT FROM target_fingerprints.fingerprint
        OR NOT list_has_all(target_fingerprints.inputs, stored_recommenders.inputs) AS stale,
    coalesce(live_models.model, stored_recommenders.model) AS live_model,
    coalesce(outdated_counts.user_count, 0) AS outdated_users
FROM _hiersql.recommenders AS stored_recommenders
LEFT JOIN _hiersql.target_fingerprints USING (target)
LEFT JOIN (FROM _hiersql.auxiliary_models WHERE role = 'live') AS live_models USING (recommender_key)
LEFT JOIN (
    SELECT recommender_key, count(*) AS user_count FROM _hiersql.outdated_users WHERE NOT is_servable GROUP BY recommender_key
) AS outdated_counts USING (recommender_key);

COMMENT ON VIEW recommenders IS
'Trained recommenders. `served` says how SQL scores them, and `stale` that the data changed since training. `outdated_users` counts the users who get `live_model` instead.';
