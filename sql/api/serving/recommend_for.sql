-- A rank in the recommendations for the history `item_ids`, oldest first. `user_id` selects only the rules.
CREATE OR REPLACE MACRO recommend_for(recommender VARCHAR, item_ids, n := 10) AS TABLE (
    FROM _hiersql.recommend_history('recommend_for', recommender, item_ids, n, NULL, NULL, NULL, NULL)
), (recommender, item_ids, n := 10, within := NULL, exclude := NULL, user_id := NULL, user_attributes := NULL) AS TABLE (
    FROM _hiersql.recommend_history(
        'recommend_for_filtered', recommender, item_ids, n, within, exclude, user_id, user_attributes
    )
);

COMMENT ON MACRO TABLE recommend_for IS
'A list for an anonymous history of item ids, oldest first: rank, kind, id, label, score, source.';
