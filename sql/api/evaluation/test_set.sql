-- A user and a title that is relevant in the window from `cutoff` up to `until`.
CREATE OR REPLACE MACRO test_set(target, cutoff, until := NULL, recommend_seen := false, min_portion := NULL)
AS TABLE
WITH parameters AS MATERIALIZED (
    SELECT
        defaults.target AS target_name,
        defaults.mixed,
        coalesce(min_portion::DOUBLE, defaults.min_portion) AS resolved_min_portion
    FROM _hiersql.target(target) AS defaults
),
train_interactions AS NOT MATERIALIZED (
    FROM _hiersql.filter_window('_hiersql.interactions', NULL, cutoff)
),
test_interactions AS NOT MATERIALIZED (
    FROM _hiersql.filter_window('_hiersql.interactions', cutoff, until)
)
SELECT user_keys.user_id, titles.kind, titles.id, ground_truth.repeated
FROM _hiersql.ground_truth(
    'train_interactions',
    'test_interactions',
    (SELECT target_name FROM parameters),
    (SELECT mixed FROM parameters),
    (SELECT resolved_min_portion FROM parameters)
) AS ground_truth
JOIN _hiersql.user_keys USING (user_key)
JOIN _hiersql.titles USING (title_key)
WHERE recommend_seen OR NOT ground_truth.repeated;

COMMENT ON MACRO TABLE test_set IS
'The relevant titles of a time split: user_id, kind, id, repeated. Its training set is ratings(before := cutoff).';
