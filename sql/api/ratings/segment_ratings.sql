-- A user and a title of a hierarchy's target, rated with that target's stored defaults.
-- `portion` is made to depend on the user; otherwise DuckDB joins all interactions to the targets before it applies
-- a filter on the user.
CREATE OR REPLACE VIEW segment_ratings AS
WITH all_interactions AS NOT MATERIALIZED (
    SELECT * REPLACE (CASE WHEN user_key IS NOT NULL THEN portion END AS portion)
    FROM _hiersql.interactions_by_user_id(NULL, NULL)
)
SELECT targets.target, title_ratings.user_key AS user_id, titles.kind, titles.id, title_ratings.rating
FROM (SELECT * FROM _hiersql.targets WHERE hierarchy IS NOT NULL) AS targets
CROSS JOIN _hiersql.rate_interactions(
    'all_interactions',
    targets.target, targets.mixed, targets.aggregation, targets.c, targets.max_val, targets.min_portion
) AS title_ratings
JOIN _hiersql.titles USING (title_key);

COMMENT ON VIEW segment_ratings IS
'Ratings of every target of every hierarchy, by its stored defaults. For one target, ratings() is faster.';
