-- Reading a sample of the users into memory.

-- name: read_interactions
-- A stored interaction of a chosen user.
SELECT * FROM {{interactions}} WHERE user_key IN (SELECT user_key FROM chosen_users);
