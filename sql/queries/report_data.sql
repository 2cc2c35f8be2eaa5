-- The data of the report's charts about interactions, segments and campaigns.

-- name: summarize_interactions
-- One row: summary statistics of the interactions.
SELECT
    coalesce(sum(interactions), 0)::BIGINT AS interactions,
    count(*) AS users,
    (SELECT count(*) FROM _hiersql.item_keys) AS items,
    (SELECT earliest::DATE FROM _hiersql.log_span) AS first_day,
    (SELECT latest::DATE FROM _hiersql.log_span) AS last_day,
    EXISTS (FROM _hiersql.outside_logs) AS is_external
FROM _hiersql.user_counts;

-- name: count_rows_by_stage
-- One row: the interaction count as loaded, after the filter, and after deduplication.
SELECT
    (SELECT count(*) FROM _hiersql.interactions) AS loaded,
    (SELECT count(*) FROM _hiersql.qualify('_hiersql.interactions', $min_portion)) AS filtered,
    (SELECT count(*) FROM _hiersql.deduplicate('_hiersql.interactions', $min_portion)) AS deduplicated;

-- name: list_targets
-- A reported target with its defaults: the items, a hierarchy's top level, or an evaluated or trained level.
SELECT target, mixed, aggregation, c, max_val, min_portion
FROM _hiersql.targets
WHERE level IS NULL
    OR target = hierarchy
    OR target IN (SELECT target FROM _hiersql.runs UNION SELECT target FROM _hiersql.recommenders)
ORDER BY hierarchy NULLS FIRST, target;

-- name: summarize_ratings
-- One row: summary statistics of a target's ratings, with up to 200 points of its long-tail curve.
WITH rated_pairs AS MATERIALIZED (
    SELECT DISTINCT user_key, title_key
    FROM _hiersql.title_events('_hiersql.interactions', $target, $mixed, $min_portion)
),
ranked AS (
    SELECT
        count(*) AS users,
        row_number() OVER by_popularity AS rank,
        count(*) OVER () AS titles,
        sum(count(*)) OVER by_popularity / sum(count(*)) OVER () AS share_of_ratings,
        title_key
    FROM rated_pairs
    GROUP BY title_key
    WINDOW by_popularity AS (ORDER BY count(*) DESC, title_key)
),
points AS (
    SELECT
        ranked.rank, ranked.users, ranked.rank / ranked.titles AS share_of_titles,
        ranked.share_of_ratings, title_labels.label AS title
    FROM ranked
    JOIN _hiersql.titles AS title_labels USING (title_key)
    WHERE ranked.rank <= 100 OR ranked.rank * 100 // ranked.titles > (ranked.rank - 1) * 100 // ranked.titles
)
SELECT
    count(*) AS ratings,
    count(DISTINCT user_key) AS users,
    (SELECT count(*) FROM ranked) AS titles,
    count(*) / nullif(count(DISTINCT user_key) * (SELECT count(*) FROM ranked), 0) AS density,
    (SELECT list(points ORDER BY rank) FROM points) AS tail
FROM rated_pairs;

-- name: count_segments_by_size
-- A power-of-two bucket of item counts, with the number of the target's segments in it.
WITH bucketed_segments AS (
    SELECT DISTINCT segment_key, 1::BIGINT << floor(log2(size))::INTEGER AS smallest
    FROM _hiersql.members
    WHERE target = $target
)
SELECT smallest, 2 * smallest - 1 AS largest, count(*) AS segments
FROM bucketed_segments
GROUP BY smallest
ORDER BY smallest;

-- name: list_similar_segments
-- A segment and one of its two nearest neighbors, by the stored weights or vectors of one recommender per target.
-- Only the 30 segments with the most users are included, and none with a single item.
WITH target_recommenders AS (
    SELECT recommender_key, recommender, target, model
    FROM _hiersql.recommenders
    WHERE recommender_key IN (
        SELECT recommender_key FROM _hiersql.weights WHERE source_key < 0 AND title_key < 0
        UNION
        SELECT recommender_key FROM _hiersql.title_vectors WHERE title_key < 0
    )
    QUALIFY row_number() OVER (PARTITION BY target ORDER BY model <> 'item_knn', trained_at DESC, recommender) = 1
),
top_segments AS MATERIALIZED (
    SELECT
        recommender_key, trained.title_key, trained.user_count,
        coalesce(segments.label, segments.segment_id) AS label
    FROM target_recommenders
    JOIN _hiersql.trained_titles AS trained USING (recommender_key)
    JOIN _hiersql.segments ON segments.segment_key = trained.title_key
    WHERE segments.size > 1
    QUALIFY row_number() OVER (PARTITION BY recommender_key ORDER BY trained.user_count DESC, trained.title_index) <= 30
),
vectors AS (
    SELECT * FROM _hiersql.title_vectors SEMI JOIN top_segments USING (recommender_key, title_key)
),
similarities AS (
    SELECT recommender_key, source_key, title_key, weight, rank FROM _hiersql.weights
    UNION ALL
    SELECT recommender_key, sources.title_key, neighbors.title_key,
        list_cosine_similarity(sources.vector, neighbors.vector), 0
    FROM vectors AS sources
    JOIN vectors AS neighbors USING (recommender_key)
    WHERE sources.title_key <> neighbors.title_key
)
SELECT
    target_recommenders.target, target_recommenders.recommender, target_recommenders.model,
    sources.title_key AS key, sources.label AS segment, sources.user_count AS users,
    neighbors.title_key AS neighbor_key, neighbors.label AS neighbor, neighbors.user_count AS neighbor_users,
    similarities.weight AS similarity
FROM similarities
JOIN target_recommenders USING (recommender_key)
JOIN top_segments AS sources ON sources.recommender_key = similarities.recommender_key
    AND sources.title_key = similarities.source_key
JOIN top_segments AS neighbors ON neighbors.recommender_key = similarities.recommender_key
    AND neighbors.title_key = similarities.title_key
WHERE similarities.weight > 0 AND isfinite(similarities.weight)
QUALIFY row_number() OVER (
    PARTITION BY target_recommenders.target, sources.title_key
    ORDER BY similarities.weight DESC, similarities.rank, neighbors.title_key
) <= 2
ORDER BY target_recommenders.target, sources.user_count DESC, key, similarity DESC, neighbor_key;

-- name: list_link_rates
-- An arm of a campaign. The latest campaign is first.
SELECT link_rates.*, if(link_rates.arm = link_rates.control, 'control', 'tested') AS role
FROM link_rates
JOIN campaigns USING (campaign)
ORDER BY campaigns.last_sent DESC, campaign, link_rates.link_rate DESC, link_rates.arm;
