-- Ranking users for one title. A list model's scores are not comparable between users, so these come from the log.

-- A user of `interactions_table`, scored for the title whose items are in `items_table`. The score is a sum of:
--   activity: the log of the number of items that the user first bought lately,
--   segments: the log of how much more than expected they buy in the segments that contain the title,
--   co-purchase: how much more than expected the title's buyers have the user's items,
--   repeats: their own recent purchases of the title.
-- The weights were chosen on validation periods of three logs. docs/campaigns.md has the formula.
CREATE OR REPLACE MACRO _hiersql.score_audience(interactions_table, items_table, min_portion) AS TABLE
WITH selected_items AS MATERIALIZED (SELECT DISTINCT input_items.item_key FROM query_table(items_table) AS input_items),
timed_pairs AS MATERIALIZED (
    SELECT
        qualified.user_key,
        qualified.item_key,
        count(*) AS purchase_count,
        bool_or(non_purchase_kinds.event IS NULL) AS is_bought,
        epoch(min(qualified.time)) / 86400 AS first_day,
        epoch(max(qualified.time)) / 86400 AS last_day
    FROM _hiersql.qualify(interactions_table, min_portion) AS qualified
    LEFT JOIN _hiersql.non_purchase_kinds ON non_purchase_kinds.event = qualified.event
    GROUP BY qualified.user_key, qualified.item_key
),
-- Weights are rounded to multiples of 2^-20, so that their sums do not depend on the order of summation.
pairs AS MATERIALIZED (
    SELECT
        timed_pairs.user_key,
        timed_pairs.item_key,
        timed_pairs.purchase_count,
        timed_pairs.is_bought,
        selected_items.item_key IS NOT NULL AS is_selected,
        _hiersql.quantize(pow(0.5, coalesce(greatest(log_end.day - timed_pairs.first_day, 0), 0) / 30)) AS novelty,
        _hiersql.quantize(pow(0.5, coalesce(greatest(log_end.day - timed_pairs.last_day, 0), 0) / 90)) AS weight
    FROM timed_pairs
    LEFT JOIN selected_items ON selected_items.item_key = timed_pairs.item_key
    CROSS JOIN (
        SELECT least(max(timed_pairs.last_day), (SELECT epoch(max_time) / 86400 FROM _hiersql.time_limit)) AS day
        FROM timed_pairs
    ) AS log_end
),
profiles AS MATERIALIZED (
    SELECT
        pairs.user_key,
        count(*) AS item_count,
        sum(pairs.purchase_count)::BIGINT AS purchase_count,
        sum(pairs.novelty) AS activity,
        sum(pairs.weight) AS weight,
        bool_or(pairs.is_selected) AS is_buyer,
        bool_or(pairs.is_selected AND pairs.is_bought) AS has_title,
        sum(CASE WHEN pairs.is_selected THEN pairs.weight * pairs.purchase_count ELSE 0 END) AS title_weight
    FROM pairs
    GROUP BY pairs.user_key
),
totals AS MATERIALIZED (
    SELECT
        sum(profiles.weight) AS weight,
        sum(CASE WHEN profiles.is_buyer THEN profiles.item_count ELSE 0 END) / sum(profiles.item_count) AS buyer_share
    FROM profiles
),
item_lifts AS (
    SELECT
        pairs.item_key,
        (count(*) FILTER (WHERE profiles.is_buyer) + 2) / (count(*) * any_value(totals.buyer_share) + 2) AS lift
    FROM pairs
    JOIN profiles ON profiles.user_key = pairs.user_key
    CROSS JOIN totals
    GROUP BY pairs.item_key
),
user_lifts AS MATERIALIZED (
    SELECT
        pairs.user_key,
        _hiersql.quantize(
            ln((sum(_hiersql.quantize(pairs.weight * item_lifts.lift)) + 5) / (sum(pairs.weight) + 5))
        ) AS log_lift
    FROM pairs
    JOIN item_lifts ON item_lifts.item_key = pairs.item_key
    GROUP BY pairs.user_key
),
-- The spread of the lifts depends on the log's density, so they are standardized among the non-buyers.
lift_moments AS (
    SELECT avg(user_lifts.log_lift) AS mean, nullif(stddev_pop(user_lifts.log_lift)::FLOAT, 0) AS deviation
    FROM user_lifts
    JOIN profiles ON profiles.user_key = user_lifts.user_key
    WHERE NOT profiles.is_buyer
),
-- A segment that has all of the title's items, and others.
parent_segments AS (
    SELECT closure.segment_key
    FROM _hiersql.closure
    JOIN selected_items ON selected_items.item_key = closure.item_key
    JOIN _hiersql.segments ON segments.segment_key = closure.segment_key
    GROUP BY closure.segment_key, segments.size
    HAVING count(*) = (SELECT count(*) FROM selected_items) AND segments.size > count(*)
),
user_segments AS MATERIALIZED (
    SELECT pairs.user_key, closure.segment_key, sum(pairs.weight) AS weight
    FROM parent_segments
    JOIN _hiersql.closure ON closure.segment_key = parent_segments.segment_key
    JOIN pairs ON pairs.item_key = closure.item_key
    GROUP BY pairs.user_key, closure.segment_key
),
-- A narrower segment weighs more, and many segments together weigh as much as three.
segment_weights AS (
    SELECT
        shares.segment_key,
        shares.share,
        0.38 * least(count(*) OVER (), 3) * ln(shares.share) / sum(ln(shares.share)) OVER () AS weight
    FROM (
        SELECT user_segments.segment_key, sum(user_segments.weight) / any_value(totals.weight) AS share
        FROM user_segments, totals
        GROUP BY user_segments.segment_key
    ) AS shares
    WHERE shares.share > 0 AND shares.share < 1
),
segment_scores AS (
    SELECT
        profiles.user_key,
        sum(_hiersql.quantize(
            segment_weights.weight
                * ln((coalesce(user_segments.weight, 0) + 1) / (profiles.weight * segment_weights.share + 1))
        )) AS score
    FROM profiles
    CROSS JOIN segment_weights
    LEFT JOIN user_segments
        ON user_segments.user_key = profiles.user_key AND user_segments.segment_key = segment_weights.segment_key
    GROUP BY profiles.user_key
)
SELECT
    profiles.user_key,
    profiles.purchase_count,
    profiles.has_title,
    (
        0.8 * ln(profiles.activity + 0.1)
            + coalesce(segment_scores.score, 0)
            + 0.7 * asinh(coalesce((user_lifts.log_lift - lift_moments.mean) / lift_moments.deviation, 0))
            + 1.5 * ln(1 + 4 * profiles.title_weight)
    )::FLOAT AS score
FROM profiles
JOIN user_lifts ON user_lifts.user_key = profiles.user_key
LEFT JOIN segment_scores ON segment_scores.user_key = profiles.user_key
CROSS JOIN lift_moments;

-- `number`, rounded to a multiple of 2^-20.
CREATE OR REPLACE MACRO _hiersql.quantize(number) AS trunc(number::DOUBLE * 1048576) / 1048576;

-- An item of the title that the request's arg_id and arg_kind name.
CREATE OR REPLACE MACRO _hiersql.resolve_title_items(request_table, target_name) AS TABLE
WITH query_title AS MATERIALIZED (FROM _hiersql.resolve_title(request_table, target_name, false))
SELECT query_title.title_key AS item_key FROM query_title WHERE query_title.title_key > 0
UNION ALL
SELECT closure.item_key FROM query_title JOIN _hiersql.closure ON closure.segment_key = query_title.title_key;

-- One row: the parameters of a recommender that its audiences follow.
CREATE OR REPLACE MACRO _hiersql.get_audience_parameters(requested_key) AS TABLE
SELECT
    (stored.params ->> 'min_portion')::DOUBLE AS min_portion,
    (stored.params ->> 'recommend_seen')::BOOLEAN AS recommend_seen
FROM _hiersql.recommenders AS stored
WHERE stored.recommender_key = requested_key;

-- A current user to whom the recommender may offer the title of `items_table`, scored on `interactions_table`.
CREATE OR REPLACE MACRO _hiersql.audience_candidates(recommender_name, interactions_table, items_table, is_backtest) AS TABLE
WITH audience_parameters AS MATERIALIZED (
    FROM _hiersql.get_audience_parameters(_hiersql.get_recommender_key(recommender_name))
),
title_interactions AS (
    SELECT all_interactions.*
    FROM query_table(interactions_table) AS all_interactions
    WHERE all_interactions.item_key IN (SELECT title_items.item_key FROM query_table(items_table) AS title_items)
)
SELECT current_users.user_id, scores.user_key, scores.purchase_count, scores.score
FROM _hiersql.score_audience(
    interactions_table, items_table, (SELECT audience_parameters.min_portion FROM audience_parameters)
) AS scores
JOIN _hiersql.current_users ON current_users.user_key = scores.user_key
JOIN _hiersql.list_allowed_users(recommender_name, items_table, is_backtest) AS allowed_users
    ON allowed_users.user_key = scores.user_key
CROSS JOIN audience_parameters
WHERE audience_parameters.recommend_seen OR (
    NOT scores.has_title
    AND scores.user_key NOT IN (
        SELECT dismissed.user_key FROM _hiersql.dismissed_titles('title_interactions', 'items', true) AS dismissed
    )
);

-- The time `day_count` days before the end of the log, or an error unless interactions precede it.
CREATE OR REPLACE MACRO _hiersql.get_backtest_cutoff(day_count) AS (
    SELECT CASE
        WHEN log_span.untimed > 0 OR log_span.earliest IS NULL
            THEN error('hiersql: A backtest needs a time for every interaction. Load them with a time column.')
        WHEN day_count > 0 AND day_count * 86400 < epoch(reference_time.time) - epoch(log_span.earliest)
            THEN reference_time.time - to_microseconds((day_count * 86400e6)::BIGINT)
        ELSE error(concat(
            'hiersql: The window of a backtest must be above 0 and below the log''s ',
            round((epoch(reference_time.time) - epoch(log_span.earliest)) / 86400, 1), ' days, not ', day_count, '.'
        ))
    END
    FROM _hiersql.log_span, _hiersql.reference_time
);

-- A user to whom the rules of the warehouse and of the recommender allow an item of `items_table`.
CREATE OR REPLACE MACRO _hiersql.list_allowed_users(recommender_name, items_table, is_backtest) AS TABLE
WITH hiersql_rule_rows (rule, action, user_column, ruled_user, kind, id, hierarchy, value) AS (
    FROM _hiersql_rules.user_rules_0
    UNION ALL
    FROM query('FROM _hiersql_rules.user_rules_' || _hiersql.get_recommender_key(recommender_name))
),
hiersql_rule_items AS NOT MATERIALIZED (FROM query_table(items_table))
FROM query(concat(
    'FROM _hiersql.allowed_users_', _hiersql.get_recommender_key(recommender_name),
    '(''hiersql_rule_rows'', ''hiersql_rule_items'', ', is_backtest, ')'
));
