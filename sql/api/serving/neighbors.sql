-- A title and one of its neighbors. `weight` is the neighbor's score per unit of the title's rating.
CREATE OR REPLACE VIEW neighbors AS
SELECT
    recommenders.recommender,
    source_titles.kind,
    source_titles.id,
    source_titles.label,
    weights.rank,
    neighbor_titles.kind AS neighbor_kind,
    neighbor_titles.id AS neighbor_id,
    neighbor_titles.label AS neighbor_label,
    weights.weight
FROM _hiersql.weights
JOIN _hiersql.recommenders USING (recommender_key)
JOIN _hiersql.titles AS source_titles ON source_titles.title_key = weights.source_key
JOIN _hiersql.titles AS neighbor_titles ON neighbor_titles.title_key = weights.title_key
WHERE weights.title_key NOT IN (FROM _hiersql.unavailable_titles);

COMMENT ON VIEW neighbors IS 'The title-to-title weights of item_knn, rp3beta and ease recommenders.';
