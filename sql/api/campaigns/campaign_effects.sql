-- An arm of a campaign with a holdout, and a metric per assigned user, against the holdout's. Intervals are 95%.
CREATE OR REPLACE VIEW campaign_effects AS
WITH user_windows AS MATERIALIZED (
    SELECT assigned_users.*, assigned_users.time + settings.response_window AS until
    FROM _hiersql.assigned_users
    JOIN _hiersql.campaigns AS settings USING (campaign)
    WHERE campaign IN (SELECT campaign FROM _hiersql.campaign_assignments WHERE arm IS NULL)
),
user_totals AS (
    SELECT
        user_windows.campaign,
        user_windows.arm,
        user_windows.user_key,
        user_windows.until,
        user_windows.time,
        count(purchases.user_key)::DOUBLE AS purchases,
        coalesce(sum(purchases.revenue), 0)::DOUBLE AS revenue
    FROM user_windows
    LEFT JOIN _hiersql.purchases
        ON purchases.user_key = user_windows.user_key
        AND purchases.time >= user_windows.time
        AND purchases.time < user_windows.until
    GROUP BY ALL
),
arm_statistics AS MATERIALIZED (
    SELECT
        campaign,
        arm,
        metric,
        count(*) AS users,
        -- While the log ends before the send, a mean of 0 would read as no effect.
        CASE WHEN min(time) <= (SELECT latest FROM _hiersql.log_span) THEN avg(value) END AS mean,
        var_samp(value) AS variance,
        max(until) AS until
    FROM (SELECT *, unnest(['purchases', 'revenue']) AS metric, unnest([purchases, revenue]) AS value FROM user_totals)
    WHERE metric = 'purchases' OR EXISTS (FROM _hiersql.purchases WHERE revenue IS NOT NULL)
    GROUP BY ALL
),
-- Spend is skewed, so a small group often misses the large buyers and underestimates its variance. The larger of
-- Welch's and the pooled estimate keeps the coverage.
differences AS (
    SELECT
        arms.*,
        holdout.users AS holdout_users,
        holdout.mean AS holdout_mean,
        arms.mean - holdout.mean AS effect,
        nullif(least(arms.users, holdout.users), 1) AS sample_size,
        sqrt(greatest(
            arms.variance / arms.users + holdout.variance / holdout.users,
            ((arms.users - 1) * arms.variance + (holdout.users - 1) * holdout.variance)
                / (arms.users + holdout.users - 2) * (1 / arms.users + 1 / holdout.users)
        )) AS standard_error,
        _hiersql.confidence_half_width(standard_error * sqrt(sample_size), sample_size) AS half_width
    FROM arm_statistics AS arms
    JOIN arm_statistics AS holdout USING (campaign, metric)
    WHERE arms.arm IS NOT NULL AND holdout.arm IS NULL
)
SELECT
    campaign,
    arm,
    metric,
    users,
    mean AS per_user,
    holdout_users,
    holdout_mean AS holdout_per_user,
    effect,
    -- Without any variation, as before the first purchase, there is no interval.
    effect - nullif(half_width, 0) AS low,
    effect + nullif(half_width, 0) AS high,
    effect / nullif(holdout_mean, 0) AS lift,
    coalesce(until <= (SELECT time FROM _hiersql.reference_time), false) AS is_complete
FROM differences
ORDER BY campaign, metric, arm;

COMMENT ON VIEW campaign_effects IS
'Purchases and revenue per assigned user within the window, for each arm against the unmailed holdout, with 95% intervals.';
