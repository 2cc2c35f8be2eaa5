-- A title that a campaign sent to a user.
CREATE OR REPLACE VIEW campaign_sends AS
SELECT sends.campaign, user_keys.user_id, sends.arm, sends.kind, sends.id, sends.time
FROM _hiersql.campaign_sends AS sends
JOIN _hiersql.user_keys USING (user_key);

COMMENT ON VIEW campaign_sends IS
'Each link sent. The rows with the same campaign, user and time are one message.';
