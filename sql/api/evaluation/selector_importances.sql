-- A feature of a selector's classifier, with its share of the trees' gain.
CREATE OR REPLACE VIEW selector_importances AS
SELECT run_id, fold, recommender, feature, importance
FROM _hiersql.selector_importances;

COMMENT ON VIEW selector_importances IS 'Each feature''s share of the gain in a selector''s classifier.';
