-- A method of selecting n users before the last `days` of the log, and the share of them who then bought the title.
CREATE OR REPLACE MACRO audience_backtest(recommender, id, n := 500, kind := NULL, days := 28) AS TABLE
WITH hiersql_request AS MATERIALIZED (
    SELECT
        id::VARCHAR AS arg_id,
        kind::VARCHAR AS arg_kind,
        _hiersql.validate_top_n(n) AS arg_n,
        _hiersql.get_backtest_cutoff(days) AS arg_cutoff
),
hiersql_items AS MATERIALIZED (
    FROM _hiersql.resolve_title_items('hiersql_request', _hiersql.get_recommender_target(recommender))
),
hiersql_past AS NOT MATERIALIZED (
    FROM _hiersql.filter_window('_hiersql.interactions', NULL, (SELECT arg_cutoff FROM hiersql_request))
),
hiersql_buyers AS (
    SELECT DISTINCT later.user_key
    FROM _hiersql.net_purchases('_hiersql.interactions', (SELECT arg_cutoff FROM hiersql_request), NULL) AS later
    JOIN hiersql_items ON hiersql_items.item_key = later.item_key
),
hiersql_ranked AS (
    SELECT
        hiersql_buyers.user_key IS NOT NULL AS has_bought,
        row_number() OVER (ORDER BY candidates.score DESC, candidates.user_id) AS audience_rank,
        row_number() OVER (ORDER BY candidates.purchase_count DESC, candidates.user_id) AS frequency_rank
    FROM _hiersql.audience_candidates(recommender, 'hiersql_past', 'hiersql_items', true) AS candidates
    LEFT JOIN hiersql_buyers ON hiersql_buyers.user_key = candidates.user_key
),
hiersql_counts AS (
    SELECT method, count(*) AS users, count(*) FILTER (WHERE has_bought) AS buyers, 1.959964::DOUBLE AS z
    FROM (
        SELECT
            has_bought,
            unnest(['audience', 'frequent_buyers', 'all_users']) AS method,
            unnest([audience_rank, frequency_rank, 1]) AS rank
        FROM hiersql_ranked
    )
    WHERE rank <= (SELECT arg_n FROM hiersql_request)
    GROUP BY method
),
-- Wilson's interval.
hiersql_rates AS (
    SELECT
        *,
        (buyers + z * z / 2) / (users + z * z) AS center,
        z * sqrt(buyers * (users - buyers) / users + z * z / 4) / (users + z * z) AS half_width
    FROM hiersql_counts
)
SELECT
    method,
    users,
    buyers,
    buyers / users AS conversion,
    greatest(center - half_width, 0) AS low,
    least(center + half_width, 1) AS high,
    buyers / users / nullif(max(buyers / users) FILTER (WHERE method = 'frequent_buyers') OVER (), 0) - 1 AS lift
FROM hiersql_rates
ORDER BY method = 'all_users', method;

COMMENT ON MACRO TABLE audience_backtest IS
'How many of an audience, of the most frequent buyers and of all eligible users bought the title in the last days.';
