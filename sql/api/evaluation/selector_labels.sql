-- A user of a selector's second period, with the member that has their highest NDCG.
CREATE OR REPLACE VIEW selector_labels AS
SELECT labels.run_id, labels.fold, labels.recommender, user_keys.user_id, labels.member, labels.gain, labels.held_out
FROM _hiersql.selector_labels AS labels
JOIN _hiersql.user_keys USING (user_key);

COMMENT ON VIEW selector_labels IS
    'Each user''s best member in a selector''s second period (NULL if all tie), and its NDCG gain over the worst.';
