-- A title that is similar to the title `id`, from the recommender's target or from `target`.
CREATE OR REPLACE MACRO similar_to(recommender VARCHAR, id, n := 10, kind := NULL, target := NULL) AS TABLE (
    FROM _hiersql.rank_similar_titles('similar_to', recommender, id, n, kind, target, NULL, NULL, NULL, NULL)
), (
    recommender, id, n := 10, kind := NULL, target := NULL,
    within := NULL, exclude := NULL, user_id := NULL, user_attributes := NULL
) AS TABLE (
    FROM _hiersql.rank_similar_titles(
        'similar_to_filtered', recommender, id, n, kind, target, within, exclude, user_id, user_attributes
    )
);

COMMENT ON MACRO TABLE similar_to IS
'The titles nearest to an item or a segment: rank, kind, id, label, score, source. With target, the titles of that target.';
