-- An arm of a campaign, with its clicked links per message and its lift over the control. Intervals are 95%.
-- Users are the independent units: one user's clicks are correlated, within and across messages.
CREATE OR REPLACE VIEW link_rates AS
WITH user_sends AS (
    SELECT campaign, arm, user_key, count(DISTINCT time) AS messages, count(*) AS links
    FROM _hiersql.campaign_sends
    GROUP BY ALL
),
user_clicks AS (
    SELECT campaign, arm, user_key, count(DISTINCT (sent_at, kind, id)) AS clicks
    FROM _hiersql.attributed
    GROUP BY ALL
),
per_user AS (
    SELECT user_sends.*, coalesce(user_clicks.clicks, 0) AS clicks
    FROM user_sends
    LEFT JOIN user_clicks USING (campaign, arm, user_key)
),
arm_totals AS (
    SELECT
        campaign,
        arm,
        count(*) AS users,
        sum(per_user.messages)::BIGINT AS messages,
        sum(per_user.links)::BIGINT AS links,
        sum(per_user.clicks)::BIGINT AS clicks,
        -- The variance of a ratio of sums, in integers so that it is the same on every run.
        (
            sum(per_user.clicks * per_user.clicks) * sum(per_user.messages) * sum(per_user.messages)
            - 2 * sum(per_user.clicks * per_user.messages) * sum(per_user.clicks) * sum(per_user.messages)
            + sum(per_user.messages * per_user.messages) * sum(per_user.clicks) * sum(per_user.clicks)
        )::DOUBLE / pow(sum(per_user.messages), 4) AS variance
    FROM per_user
    GROUP BY campaign, arm
),
-- Wilson's interval for the share of links clicked, at the effective sample size n that gives that variance.
effective_sizes AS (
    SELECT
        *,
        1.959963984540054::DOUBLE AS z,
        clicks / messages AS link_rate,
        links / messages AS max_rate,
        CASE
            WHEN variance > 0 AND clicks < links THEN link_rate * (max_rate - link_rate) / variance
            ELSE users
        END AS n
    FROM arm_totals
),
rates AS MATERIALIZED (
    SELECT
        *,
        (link_rate + max_rate * z * z / (2 * n)) / (1 + z * z / n) AS centre,
        z * sqrt(link_rate * (max_rate - link_rate) / n + pow(max_rate * z / (2 * n), 2))
            / (1 + z * z / n) AS half_width,
        CASE WHEN clicks = 0 THEN 0 ELSE centre - half_width END AS low,
        least(centre + half_width, max_rate) AS high,
        link_rate * (max_rate - link_rate) / n / nullif(link_rate * link_rate, 0) AS log_variance
    FROM effective_sizes
),
-- Katz's interval for the ratio of an arm's rate to the control's.
lifts AS (
    SELECT
        arm_rates.*,
        campaigns.control,
        arm_rates.link_rate / nullif(control_rates.link_rate, 0) AS ratio,
        CASE
            WHEN arm_rates.arm <> control_rates.arm
                THEN exp(arm_rates.z * sqrt(arm_rates.log_variance + control_rates.log_variance))
        END AS interval_factor
    FROM rates AS arm_rates
    JOIN campaigns USING (campaign)
    LEFT JOIN rates AS control_rates
        ON control_rates.campaign = arm_rates.campaign AND control_rates.arm = campaigns.control
)
SELECT
    campaign,
    arm,
    messages,
    clicks,
    link_rate,
    low,
    high,
    control,
    ratio - 1 AS lift,
    ratio / interval_factor - 1 AS lift_low,
    ratio * interval_factor - 1 AS lift_high
FROM lifts
ORDER BY campaign, link_rate DESC, arm;

COMMENT ON VIEW link_rates IS
'Clicked links per message for each arm of each campaign, and the lift over its control (0.2 is 20% more), with 95% intervals.';
