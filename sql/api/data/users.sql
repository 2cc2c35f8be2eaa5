-- A user of the users table or of the interactions, with the columns that were loaded for them.
CREATE OR REPLACE VIEW users AS
SELECT user_keys.user_id, attributes.* EXCLUDE (user_id)
FROM _hiersql.user_keys AS user_keys
LEFT JOIN _hiersql.user_attributes AS attributes ON attributes.user_id = user_keys.user_id
WHERE attributes.user_id IS NOT NULL OR user_keys.user_key IN (SELECT DISTINCT user_key FROM _hiersql.unlisted_users);

COMMENT ON VIEW users IS 'Every user of the users table or the interactions: their id and your own columns.';
