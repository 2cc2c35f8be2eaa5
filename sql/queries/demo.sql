-- The example that `demo` prints.

-- name: find_example
-- One row: a user with a history of median length, and their top stored recommendation.
WITH history_lengths AS (
    SELECT user_id, count(*) AS history_length FROM interactions GROUP BY user_id
)
SELECT user_id, recommendations.id
FROM history_lengths
JOIN recommendations USING (user_id)
WHERE recommendations.recommender = $recommender
    AND recommendations.rank = 1
    AND history_length >= (SELECT median(history_length) FROM history_lengths)
ORDER BY history_length, user_id
LIMIT 1;
