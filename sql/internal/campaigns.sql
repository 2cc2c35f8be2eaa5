-- The assignment of users to the arms of campaigns.

-- A number in [0, 1) that depends only on `text`.
CREATE OR REPLACE MACRO _hiersql.hash_to_fraction(text) AS (md5_number_lower(text) % 1000000000) / 1e9;

-- A user of a campaign, with their first arm and its time. The arm is NULL for the holdout.
CREATE OR REPLACE VIEW _hiersql.assigned_users AS
SELECT campaign, user_key, arm, time
FROM (
    SELECT campaign, user_key, arm, time FROM _hiersql.campaign_assignments
    UNION
    SELECT campaign, user_key, arm, time FROM _hiersql.campaign_sends
)
QUALIFY row_number() OVER (PARTITION BY campaign, user_key ORDER BY time, arm NULLS LAST) = 1;
