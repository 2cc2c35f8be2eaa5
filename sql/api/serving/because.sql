-- A title of the user's history, and its contribution to the score of the title `id`.
CREATE OR REPLACE MACRO because(recommender, "user", id, kind := NULL, recent := NULL) AS TABLE
WITH hiersql_request AS NOT MATERIALIZED (
    SELECT "user"::VARCHAR AS arg_user, id::VARCHAR AS arg_id, kind::VARCHAR AS arg_kind
),
hiersql_recent AS (FROM _hiersql.resolve_recent(recent))
FROM query(_hiersql.build_macro_call('because', _hiersql.get_recommender_key(recommender))) AS hiersql_list
ORDER BY hiersql_list.rank;

COMMENT ON MACRO TABLE because IS
'The history behind a score, largest first: rank, kind, id, label, rating, contribution, source.';
