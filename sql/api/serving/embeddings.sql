-- A title or a user, with its vector.
CREATE OR REPLACE VIEW embeddings AS
SELECT recommenders.recommender, titles.kind, titles.id, titles.label, title_vectors.vector
FROM _hiersql.title_vectors
JOIN _hiersql.recommenders USING (recommender_key)
JOIN _hiersql.titles USING (title_key)
UNION ALL
SELECT recommenders.recommender, 'user', user_keys.user_id, user_keys.user_id, user_vectors.vector
FROM _hiersql.user_vectors
JOIN _hiersql.recommenders USING (recommender_key)
JOIN _hiersql.user_keys USING (user_key)
ANTI JOIN _hiersql.outdated_users USING (recommender_key, user_key);

COMMENT ON VIEW embeddings IS
'The vectors of factor models, of kind item, segment or user. A score is the dot product of two.';
