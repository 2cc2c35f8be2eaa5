-- A title and one that is bought with it, in a recommender of the model `association`.
CREATE OR REPLACE VIEW association_rules AS
SELECT
    recommenders.recommender,
    source_titles.kind,
    source_titles.id,
    other_titles.kind AS other_kind,
    other_titles.id AS other_id,
    counts.pair_count AS basket_count,
    counts.pair_count / counts.total_count AS support,
    counts.pair_count / counts.source_count AS confidence,
    counts.pair_count / counts.source_count / (counts.title_count / counts.total_count) AS lift,
    source_titles.label,
    other_titles.label AS other_label,
    counts.rank
FROM _hiersql.pair_counts AS counts
JOIN _hiersql.recommenders USING (recommender_key)
JOIN _hiersql.titles AS source_titles ON source_titles.title_key = counts.source_key
JOIN _hiersql.titles AS other_titles ON other_titles.title_key = counts.title_key
WHERE counts.title_key NOT IN (FROM _hiersql.unavailable_titles);

COMMENT ON VIEW association_rules IS
'The k best rules of each title in association recommenders, with support, confidence and lift over baskets.';
