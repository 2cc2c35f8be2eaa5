-- A user whom a campaign assigned to an arm or to its holdout.
CREATE OR REPLACE VIEW campaign_assignments AS
SELECT
    assigned_users.campaign,
    user_keys.user_id,
    coalesce(assigned_users.arm, 'holdout') AS arm,
    assigned_users.time
FROM _hiersql.assigned_users
JOIN _hiersql.user_keys USING (user_key);

COMMENT ON VIEW campaign_assignments IS
'Each user of each campaign, with their arm, whether or not they got a message. The arm holdout gets none.';
