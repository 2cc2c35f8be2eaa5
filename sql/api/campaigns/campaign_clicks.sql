-- A clicked link. Repeated clicks on it give one row.
CREATE OR REPLACE VIEW campaign_clicks AS
SELECT
    clicks.campaign,
    user_keys.user_id,
    clicks.arm,
    clicks.kind,
    clicks.id,
    clicks.sent_at,
    min(clicks.clicked_at) AS clicked_at
FROM _hiersql.attributed AS clicks
JOIN _hiersql.user_keys USING (user_key)
GROUP BY ALL;

COMMENT ON VIEW campaign_clicks IS 'Each link that was clicked within its window, with the time of the first click.';
