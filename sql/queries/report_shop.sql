-- The data of the report's charts about repeats, revenue and campaign effects.

-- name: has_shop_data
-- One row: whether the warehouse holds interactions, and they have an order role or were evaluated with repeats.
SELECT
    NOT EXISTS (FROM _hiersql.outside_logs)
    AND (EXISTS (FROM _hiersql.order_roles) OR EXISTS (FROM _hiersql.metrics WHERE subset = 'repeat')) AS has_shop_data;

-- name: sum_purchases_by_period
-- A week, or a month if the log spans over two years, with the purchases that are or are not a user's first of an item.
WITH dated AS (
    SELECT
        date_trunc(log_unit.unit, purchases.time)::DATE AS period,
        (period + ('1 ' || log_unit.unit)::INTERVAL)::DATE AS period_end,
        CASE
            WHEN purchases.time > min(purchases.time) OVER (PARTITION BY user_key, item_key) THEN 'repeat'
            ELSE 'new'
        END AS purchase,
        purchases.revenue
    FROM _hiersql.purchases
    CROSS JOIN (SELECT if(latest > earliest + INTERVAL 2 YEAR, 'month', 'week') AS unit FROM _hiersql.log_span) AS log_unit
    WHERE purchases.time IS NOT NULL
)
SELECT
    period::VARCHAR AS period, period_end::VARCHAR AS period_end, purchase,
    count(*) AS purchases, round(sum(revenue), 2)::DOUBLE AS revenue
FROM dated
GROUP BY ALL
ORDER BY ALL;

-- name: compare_models_by_subset
-- A metric of each model's best run on a board, averaged over folds: the revenue, and the primary metric on the
-- repeated and on the new titles.
WITH best_runs AS (
    SELECT * FROM _hiersql.report_leaderboard
    QUALIFY row_number() OVER (PARTITION BY board, model, param_map['lists'] ORDER BY rank, run_id) = 1
)
SELECT
    best_runs.board_index, best_runs.target, best_runs.split_label, metrics.subset, metrics.metric,
    coalesce(best_runs.param_map['lists'], best_runs.model) AS model, best_runs.config_label,
    if(best_runs.baseline IS NOT NULL AND best_runs.beats_baseline IS NULL, 'baseline', 'model') AS role,
    avg(metrics.value) AS value, avg(metrics.low) AS low, avg(metrics.high) AS high
FROM best_runs
JOIN _hiersql.metrics USING (run_id, top_n)
WHERE (metrics.subset = 'all' AND metrics.metric = 'revenue')
    OR (metrics.subset IN ('repeat', 'new') AND metrics.metric = best_runs.metric)
GROUP BY ALL
ORDER BY board_index, subset DESC, value DESC, model;

-- name: list_campaign_effects
-- An arm and a metric of a campaign with a holdout. The latest campaign is first.
SELECT campaign_effects.*
FROM campaign_effects
JOIN campaigns USING (campaign)
WHERE effect IS NOT NULL
ORDER BY campaigns.last_sent DESC, campaign, metric, effect DESC, arm;

-- name: has_measurable_holdout
-- One row: whether the warehouse holds interactions, and a campaign has a holdout.
SELECT NOT EXISTS (FROM _hiersql.outside_logs) AND EXISTS (FROM _hiersql.campaign_assignments WHERE arm IS NULL);
