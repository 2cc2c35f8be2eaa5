-- A user and the member that the selector uses for them.
CREATE OR REPLACE VIEW selector_choices AS
SELECT
    probabilities.run_id, probabilities.fold, probabilities.recommender, user_keys.user_id,
    probabilities.member, probabilities.probability
FROM _hiersql.selector_probabilities AS probabilities
JOIN _hiersql.user_keys USING (user_key)
WHERE probabilities.chosen;

COMMENT ON VIEW selector_choices IS 'The member whose list each user gets from a selector.';
