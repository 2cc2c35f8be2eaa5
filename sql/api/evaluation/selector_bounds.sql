-- The NDCG in one period of a member, the selector, or the oracle that picks each user's best member.
CREATE OR REPLACE VIEW selector_bounds AS
SELECT
    run_id,
    fold,
    recommender,
    period,
    role,
    member,
    top_n,
    ndcg,
    ndcg / nullif(max(ndcg) FILTER (WHERE role = 'member') OVER same_period, 0) - 1 AS over_best_member,
    users,
    chooses
FROM _hiersql.selector_bounds
WINDOW same_period AS (PARTITION BY run_id, fold, recommender, period);

COMMENT ON VIEW selector_bounds IS
    'NDCG of a selector, its members and the best choice in hindsight. Unless it chooses, it uses its best member alone.';
