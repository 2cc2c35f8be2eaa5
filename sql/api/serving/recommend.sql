-- A rank in a user's recommendations, computed from the current history.
CREATE OR REPLACE MACRO recommend(recommender VARCHAR, "user", n := 10) AS TABLE (
    WITH hiersql_request AS NOT MATERIALIZED (
        SELECT
            "user"::VARCHAR AS arg_user,
            NULL::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
            _hiersql.validate_top_n(n) AS arg_n
    )
    FROM _hiersql.recommend_user('recommend', recommender, "user")
), (recommender, "user", n := 10, within := NULL, exclude := NULL, recent := NULL, user_attributes := NULL) AS TABLE (
    WITH hiersql_request AS NOT MATERIALIZED (
        SELECT
            "user"::VARCHAR AS arg_user,
            user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
            _hiersql.validate_top_n(n) AS arg_n,
            _hiersql.to_name_list(within) AS arg_within,
            _hiersql.to_id_list(exclude) AS arg_exclude
    ),
    hiersql_recent AS (FROM _hiersql.resolve_recent(recent)),
    hiersql_segments AS (FROM _hiersql.resolve_within(within))
    FROM _hiersql.recommend_user('recommend_filtered', recommender, "user")
);

COMMENT ON MACRO TABLE recommend IS
'A list from the user''s current history and the recent item ids: user_id, rank, kind, id, label, score, source. within names segments, exclude is a list of ids.';
