-- From interactions to ratings.

-- A date, time or text as a UTC timestamp, independent of the client's time zone. No offset means UTC.
CREATE OR REPLACE MACRO _hiersql.to_utc(raw_time) AS
CASE WHEN regexp_matches(raw_time::VARCHAR, ':\d\d(\.\d+)? ?(Z|[+-]\d\d(:?\d\d)?)$')
    THEN make_timestamp(epoch_us(raw_time::VARCHAR::TIMESTAMPTZ))
    ELSE raw_time::VARCHAR::TIMESTAMP
END;

-- One row: the target with its default rating parameters. Raises for an unknown name.
CREATE OR REPLACE MACRO _hiersql.target(name) AS TABLE
SELECT targets.*
FROM (SELECT name::VARCHAR AS requested_name) AS requested
LEFT JOIN _hiersql.targets ON targets.target = requested.requested_name
WHERE CASE
    WHEN targets.target IS NULL
        THEN error(concat('hiersql: Unknown target ''', requested.requested_name, '''. The view `targets` lists them.'))
    ELSE true
END;

-- A stored row with since <= time < before, and `before` as the column `as_of`. A NULL bound is open.
CREATE OR REPLACE MACRO _hiersql.select_window(interactions_table, since, before) AS TABLE
SELECT *, _hiersql.to_utc(before) AS as_of
FROM query_table(interactions_table) AS interactions
WHERE (since IS NULL OR interactions.time >= _hiersql.to_utc(since))
    AND (before IS NULL OR interactions.time < _hiersql.to_utc(before));

-- An interaction of that window. The returns from `before` on have not happened yet.
CREATE OR REPLACE MACRO _hiersql.filter_window(interactions_table, since, before) AS TABLE
WITH window_rows AS (FROM _hiersql.select_window(interactions_table, since, before))
FROM _hiersql.apply_returns('window_rows');

-- An interaction inside a window, with the user's id in the column `user_key`.
-- A caller's filter on the id is then pushed through every GROUP BY, and only that user's rows are read.
CREATE OR REPLACE MACRO _hiersql.interactions_by_user_id(since, before) AS TABLE
SELECT user_keys.user_id AS user_key, interactions.* EXCLUDE (user_key)
FROM _hiersql.filter_window('_hiersql.interactions', since, before) AS interactions
JOIN _hiersql.user_keys USING (user_key);

-- One row: the time from which ages are measured. It is the latest time, apart from a few isolated rows.
CREATE OR REPLACE VIEW _hiersql.reference_time AS
SELECT least(latest, (SELECT max_time FROM _hiersql.time_limit)) AS time FROM _hiersql.log_span;

-- An interaction with a portion of at least `min_portion`, unless a low rating of its item followed or may have.
-- The event weight applies after the filter, so that a small weight does not filter out an event.
-- An anti join would be slower, and clients before DuckDB 2.0 cannot run one inside `segment_ratings`.
CREATE OR REPLACE MACRO _hiersql.qualify(interactions_table, min_portion) AS TABLE
SELECT
    interactions.* REPLACE (interactions.portion * coalesce(event_kinds.weight, 1) AS portion),
    coalesce(event_kinds.seen, true) AS seen
FROM query_table(interactions_table) AS interactions
LEFT JOIN _hiersql.event_kinds ON event_kinds.event = interactions.event
LEFT JOIN (
    SELECT rated.user_key, rated.item_key, max(coalesce(rated.time, 'infinity')) AS time
    FROM query_table(interactions_table) AS rated
    JOIN _hiersql.event_kinds AS rated_kinds ON rated_kinds.event = rated.event AND rated_kinds.weight = 0
    WHERE rated.event = 'low_rating'
    GROUP BY rated.user_key, rated.item_key
) AS dislikes ON dislikes.user_key = interactions.user_key AND dislikes.item_key = interactions.item_key
WHERE interactions.portion > 0 AND interactions.portion >= min_portion AND coalesce(event_kinds.weight, 1) > 0
    AND (dislikes.time IS NULL OR interactions.time > dislikes.time);

-- A user and an item, with the largest portion among their qualified interactions.
-- If `_hiersql.event_kinds` is empty, `has_event_kinds := false` gives the same rows without planning its joins.
CREATE OR REPLACE MACRO _hiersql.deduplicate(interactions_table, min_portion, has_event_kinds := true) AS TABLE
WITH weighted_rows AS NOT MATERIALIZED (FROM _hiersql.qualify(interactions_table, min_portion)),
unweighted_rows AS NOT MATERIALIZED (
    SELECT interactions.*, true AS seen
    FROM query_table(interactions_table) AS interactions
    WHERE interactions.portion > 0 AND interactions.portion >= min_portion
)
SELECT qualified.user_key, qualified.item_key, max(qualified.portion) AS portion, bool_or(qualified.seen) AS seen
FROM query_table(CASE WHEN has_event_kinds THEN 'weighted_rows' ELSE 'unweighted_rows' END) AS qualified
GROUP BY qualified.user_key, qualified.item_key;

-- A user and an item, once per segment of the target that contains the item. Without one, segment_key is NULL.
CREATE OR REPLACE MACRO _hiersql.join_segments(interactions_table, target_name, min_portion, has_event_kinds := true) AS TABLE
SELECT
    deduplicated.user_key, deduplicated.item_key, deduplicated.portion, deduplicated.seen,
    members.segment_key, members.size
FROM _hiersql.deduplicate(interactions_table, min_portion, has_event_kinds) AS deduplicated
LEFT JOIN (SELECT * FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key);

-- The sum of portions in fixed point, so that it does not depend on the order of summation.
CREATE OR REPLACE MACRO _hiersql.sum_fixed_point(portion) AS sum(trunc(portion * 1e9 + 0.5)::BIGINT)::BIGINT / 1e9;

-- The rating of a segment of `size` items whose portions sum to `total`. With a NULL size, an item's rating.
CREATE OR REPLACE MACRO _hiersql.compute_rating(aggregation, c, max_val, total, size) AS
CASE
    WHEN aggregation = 'constant' THEN 1
    WHEN aggregation IS NULL OR aggregation NOT IN ('sum', 'mean', 'log', 'spend')
        THEN error('hiersql: Unknown aggregation. Choose from: constant, sum, mean, log, spend.')
    WHEN size IS NULL THEN total
    WHEN aggregation = 'sum' THEN least(c * total, max_val::DOUBLE)
    WHEN aggregation = 'mean' THEN c * total / size
    ELSE c * log2(1 + total)
END::DOUBLE;

-- A user and a title of the target, with its rating, regardless of quantities and prices. All parameters are required.
-- `datasets/read_ratings` is a faster form for batches. It needs a materialized CTE, through which clients before
-- DuckDB 2.0 do not push a caller's filter on the user; inlining that CTE slows the binding of every live call.
CREATE OR REPLACE MACRO _hiersql.compute_ratings(
    interactions_table, target_name, mixed, aggregation, c, max_val, min_portion, has_event_kinds := true
) AS TABLE
WITH title_totals AS (
    SELECT
        user_items.user_key,
        coalesce(user_items.segment_key, user_items.item_key) AS title_key,
        user_items.size,
        CASE
            WHEN user_items.size IS NULL THEN max(user_items.portion)
            ELSE _hiersql.sum_fixed_point(user_items.portion)
        END AS total,
        bool_or(user_items.seen) AS seen
    FROM _hiersql.join_segments(interactions_table, target_name, min_portion, has_event_kinds) AS user_items
    WHERE user_items.segment_key IS NOT NULL OR mixed
    GROUP BY 1, 2, 3
)
SELECT
    title_totals.user_key,
    title_totals.title_key,
    _hiersql.compute_rating(aggregation, c, max_val, title_totals.total, title_totals.size) AS rating,
    title_totals.seen
FROM title_totals;

-- `compute_ratings` for rows of `apply_returns`. Under `log`, an item's amount is its quantity, and under `spend` its
-- revenue. An item without an amount counts as its largest portion. A free item still gets a positive rating.
CREATE OR REPLACE MACRO _hiersql.compute_weighted_ratings(
    interactions_table, target_name, mixed, aggregation, c, max_val, min_portion
) AS TABLE
WITH weighted_items AS (
    SELECT
        qualified.user_key,
        qualified.item_key,
        max(qualified.portion) AS portion,
        bool_or(qualified.seen) AS seen,
        _hiersql.sum_amounts(qualified.portion * CASE
            WHEN aggregation = 'log' THEN nullif(qualified.quantity, 0)
            WHEN aggregation = 'spend' THEN _hiersql.compute_revenue(qualified.event, qualified.quantity, qualified.price)
        END) AS amount
    FROM _hiersql.qualify(interactions_table, min_portion) AS qualified
    GROUP BY qualified.user_key, qualified.item_key
),
title_amounts AS (
    SELECT
        weighted_items.user_key,
        coalesce(members.segment_key, weighted_items.item_key) AS title_key,
        members.size,
        _hiersql.sum_amounts(CASE WHEN weighted_items.amount < 0.001 THEN 0.001 ELSE weighted_items.amount END) AS amount,
        max(weighted_items.portion) AS max_portion,
        _hiersql.sum_fixed_point(CASE WHEN weighted_items.amount IS NULL THEN weighted_items.portion ELSE 0 END) AS portion_sum,
        bool_or(weighted_items.seen) AS seen
    FROM weighted_items
    LEFT JOIN (SELECT * FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key)
    WHERE members.segment_key IS NOT NULL OR mixed
    GROUP BY 1, 2, 3
),
title_totals AS (
    SELECT
        title_amounts.*,
        CASE
            WHEN title_amounts.size IS NULL THEN coalesce(log2(1 + title_amounts.amount), title_amounts.max_portion)
            ELSE coalesce(title_amounts.amount, 0) + title_amounts.portion_sum
        END AS total
    FROM title_amounts
)
SELECT
    title_totals.user_key,
    title_totals.title_key,
    _hiersql.compute_rating(aggregation, c, max_val, title_totals.total, title_totals.size) AS rating,
    title_totals.seen
FROM title_totals;

-- The same for stored rows, net of all returns.
CREATE OR REPLACE MACRO _hiersql.compute_net_ratings(
    interactions_table, target_name, mixed, aggregation, c, max_val, min_portion
) AS TABLE
WITH net_interactions AS (FROM _hiersql.filter_window(interactions_table, NULL, NULL))
FROM _hiersql.compute_weighted_ratings('net_interactions', target_name, mixed, aggregation, c, max_val, min_portion);

-- A qualified interaction, once for each title of the target that it counts for. Repeats are kept.
CREATE OR REPLACE MACRO _hiersql.title_events(interactions_table, target_name, mixed, min_portion) AS TABLE
SELECT
    qualified.user_key,
    coalesce(members.segment_key, qualified.item_key) AS title_key,
    qualified.portion,
    qualified.time,
    qualified.seen
FROM _hiersql.qualify(interactions_table, min_portion) AS qualified
LEFT JOIN (SELECT * FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key)
WHERE members.segment_key IS NOT NULL OR mixed;

-- A user and a title of the target that an event of weight 0 marks as seen, without adding a rating.
CREATE OR REPLACE MACRO _hiersql.dismissed_titles(interactions_table, target_name, mixed) AS TABLE
SELECT DISTINCT interactions.user_key, coalesce(members.segment_key, interactions.item_key) AS title_key
FROM query_table(interactions_table) AS interactions
JOIN _hiersql.event_kinds ON event_kinds.event = interactions.event AND event_kinds.weight = 0 AND event_kinds.seen
LEFT JOIN (FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key)
WHERE members.segment_key IS NOT NULL OR mixed;
