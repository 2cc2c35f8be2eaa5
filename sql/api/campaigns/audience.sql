-- A rank among the users who are most likely to buy a title next.
CREATE OR REPLACE MACRO audience(recommender, id, n := 500, kind := NULL) AS TABLE
WITH hiersql_request AS MATERIALIZED (
    SELECT id::VARCHAR AS arg_id, kind::VARCHAR AS arg_kind, _hiersql.validate_top_n(n) AS arg_n
),
hiersql_items AS MATERIALIZED (
    FROM _hiersql.resolve_title_items('hiersql_request', _hiersql.get_recommender_target(recommender))
),
hiersql_ranked AS (
    SELECT
        (row_number() OVER (ORDER BY candidates.score DESC, candidates.user_id))::INTEGER AS rank,
        candidates.user_id,
        candidates.score
    FROM _hiersql.audience_candidates(recommender, '_hiersql.interactions', 'hiersql_items', false) AS candidates
)
SELECT hiersql_ranked.*
FROM hiersql_ranked
JOIN hiersql_request ON hiersql_ranked.rank <= hiersql_request.arg_n
ORDER BY hiersql_ranked.rank;

COMMENT ON MACRO TABLE audience IS
'The users who are most likely to buy an item or from a segment, under the recommender''s rules: rank, user_id, score.';
