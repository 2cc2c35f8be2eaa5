-- A user and a member of a selector, with the classifier's probability.
CREATE OR REPLACE VIEW selector_probabilities AS
SELECT
    probabilities.run_id, probabilities.fold, probabilities.recommender, user_keys.user_id,
    probabilities.member, probabilities.probability, probabilities.chosen
FROM _hiersql.selector_probabilities AS probabilities
JOIN _hiersql.user_keys USING (user_key);

COMMENT ON VIEW selector_probabilities IS 'The probability that a selector''s classifier gives each user and member.';
