-- A user and a title of the target, with its rating. An omitted parameter takes the target's default.
CREATE OR REPLACE MACRO ratings(
    target, aggregation := NULL, c := NULL, max_val := NULL, min_portion := NULL, since := NULL, before := NULL
) AS TABLE
WITH parameters AS MATERIALIZED (
    SELECT
        defaults.target AS target_name,
        defaults.mixed,
        coalesce(aggregation, defaults.aggregation) AS resolved_aggregation,
        coalesce(c::DOUBLE, defaults.c) AS resolved_c,
        coalesce(max_val::DOUBLE, defaults.max_val) AS resolved_max_val,
        coalesce(min_portion::DOUBLE, defaults.min_portion) AS resolved_min_portion
    FROM _hiersql.target(target) AS defaults
    WHERE CASE
        WHEN resolved_aggregation = 'spend' AND 'price' NOT IN (FROM _hiersql.order_roles)
            THEN error('hiersql: The aggregation spend needs interactions with the role price or revenue.')
        ELSE true
    END
),
windowed AS NOT MATERIALIZED (FROM _hiersql.interactions_by_user_id(since, before))
SELECT title_ratings.user_key AS user_id, titles.kind, titles.id, title_ratings.rating
FROM _hiersql.rate_interactions(
    'windowed',
    (SELECT target_name FROM parameters),
    (SELECT mixed FROM parameters),
    (SELECT resolved_aggregation FROM parameters),
    (SELECT resolved_c FROM parameters),
    (SELECT resolved_max_val FROM parameters),
    (SELECT resolved_min_portion FROM parameters)
) AS title_ratings
JOIN _hiersql.titles USING (title_key);

COMMENT ON MACRO TABLE ratings IS
'The matrix that the models read, for any target and rating parameters: user_id, kind, id, rating.';
