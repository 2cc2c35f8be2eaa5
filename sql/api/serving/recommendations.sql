-- A rank in a user's stored recommendations.
CREATE OR REPLACE VIEW recommendations AS
SELECT
    recommenders.recommender,
    user_keys.user_id,
    stored_lists.rank,
    titles.kind,
    titles.id,
    titles.label,
    stored_lists.score,
    CASE stored_lists.tier
        WHEN 4 THEN 'pin'
        WHEN 0 THEN recommenders.model WHEN 1 THEN live_models.model WHEN 2 THEN 'popular' ELSE 'new'
    END AS source,
    stored_lists.is_stale AS stale
FROM _hiersql.recommendations AS stored_lists
JOIN _hiersql.recommenders USING (recommender_key)
LEFT JOIN (FROM _hiersql.auxiliary_models WHERE role = 'live') AS live_models USING (recommender_key)
JOIN _hiersql.user_keys USING (user_key)
JOIN _hiersql.titles USING (title_key);

COMMENT ON VIEW recommendations IS
'The lists of the last `hiersql recommend` for all users, by recommender. `stale` marks a list whose inputs changed since.';
