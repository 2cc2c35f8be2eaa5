-- A campaign. Its control defaults to the arm named control, and then to the arm named popular.
CREATE OR REPLACE VIEW campaigns AS
WITH send_totals AS (
    SELECT
        campaign,
        min(arm) FILTER (WHERE lower(arm) = 'control') AS control_arm,
        min(arm) FILTER (WHERE lower(arm) = 'popular') AS popular_arm,
        list_sort(list(DISTINCT arm)) AS arms,
        count(DISTINCT user_key) AS users,
        min(time) AS first_sent,
        max(time) AS last_sent
    FROM _hiersql.campaign_sends
    GROUP BY campaign
)
SELECT
    campaign,
    send_totals.arms,
    coalesce(settings.control, send_totals.control_arm, send_totals.popular_arm) AS control,
    settings.response_window::VARCHAR AS response_window,
    coalesce(send_totals.users, 0) AS users,
    send_totals.first_sent,
    send_totals.last_sent
FROM _hiersql.campaigns AS settings
LEFT JOIN send_totals USING (campaign);

COMMENT ON VIEW campaigns IS 'Each campaign, with its arms, its control and how long a click counts after a send.';
