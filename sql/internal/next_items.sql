-- The steps of `next_items`.

-- An item of an unordered segment if no recommender ranks items (key 0): first the items that the user repeated,
-- then the unseen ones by popularity, then the rest. templates/item_scores.sql.j2 serves the other keys.
CREATE OR REPLACE MACRO _hiersql.item_scores_0(request_table, user_rules_table, recent_table, segments_table) AS TABLE
WITH request AS (FROM query_table(request_table)),
config AS MATERIALIZED (
    SELECT
        coalesce(user_keys.user_key, 0) AS user_key,
        request.unordered_segment_key AS segment_key,
        coalesce((recommender_row.params ->> 'min_portion')::DOUBLE, targets.min_portion) AS min_portion
    FROM request
    LEFT JOIN _hiersql.recommenders AS recommender_row ON recommender_row.recommender = request.arg_target
    JOIN _hiersql.targets ON targets.target = coalesce(recommender_row.target, request.arg_target)
    LEFT JOIN _hiersql.user_keys ON user_keys.user_id = request.arg_user
    WHERE request.unordered_segment_key IS NOT NULL
),
segment_items AS MATERIALIZED (
    SELECT closure.item_key, config.min_portion, item_user_counts.user_count AS stored_count
    FROM _hiersql.closure
    JOIN config ON config.segment_key = closure.segment_key
    LEFT JOIN _hiersql.item_user_counts
        ON item_user_counts.item_key = closure.item_key AND item_user_counts.min_portion = config.min_portion
),
own_interactions AS MATERIALIZED (
    SELECT stored.user_key, stored.item_key, stored.portion, stored.time, stored.event, config.min_portion, true AS is_stored
    FROM _hiersql.interactions AS stored
    JOIN config ON config.user_key = stored.user_key
    UNION ALL
    SELECT
        config.user_key, recent_items.item_key, 1, _hiersql.get_sequence_time(recent_items.position), NULL,
        config.min_portion, false
    FROM query_table(recent_table) AS recent_items, config
),
-- All users' interactions are read only for the items without a stored count. `is_stored` is NULL in those rows.
rated_interactions AS (
    SELECT * EXCLUDE (min_portion) FROM own_interactions WHERE own_interactions.portion >= own_interactions.min_portion
    UNION ALL
    SELECT stored.user_key, stored.item_key, stored.portion, stored.time, stored.event, NULL
    FROM _hiersql.interactions AS stored
    JOIN segment_items ON segment_items.item_key = stored.item_key
    WHERE segment_items.stored_count IS NULL AND stored.portion >= segment_items.min_portion
),
-- A dislike or another event of weight 0 is no repeat, and adds no popularity.
counts AS (
    SELECT
        counted.item_key,
        count(counted.own_count) AS user_count,
        sum(counted.own_count) AS own_count,
        bool_or(counted.is_stored) AS is_own_stored,
        bool_or(counted.is_seen) AS is_seen
    FROM (
        SELECT
            qualified.item_key,
            count(qualified.is_stored) AS own_count,
            bool_or(qualified.is_stored) AS is_stored,
            NULL AS is_seen
        FROM _hiersql.qualify('rated_interactions', 0) AS qualified
        GROUP BY qualified.item_key, qualified.user_key
        UNION ALL
        SELECT own_interactions.item_key, NULL, NULL, true
        FROM own_interactions
        WHERE own_interactions.portion >= _hiersql.started_portion()
    ) AS counted
    GROUP BY counted.item_key
),
counted_items AS (
    SELECT
        segment_items.item_key,
        item_keys.item_id,
        counts.own_count,
        counts.is_seen,
        coalesce(
            segment_items.stored_count + (counts.is_own_stored IS FALSE)::INTEGER, counts.user_count, 0
        ) AS user_count
    FROM segment_items
    JOIN _hiersql.item_keys ON item_keys.item_key = segment_items.item_key
    LEFT JOIN counts ON counts.item_key = segment_items.item_key
)
SELECT
    items.item_key,
    row_number() OVER (
        ORDER BY greatest(items.own_count, 1) DESC, items.is_seen IS NOT NULL, items.user_count DESC, items.item_id
    ) AS unfiltered_rank,
    CASE WHEN items.own_count > 1 THEN items.own_count ELSE items.user_count END::FLOAT AS score,
    CASE WHEN items.own_count > 1 THEN 'repeat' ELSE 'popular' END AS source
FROM counted_items AS items;

-- A rank among the allowed items of the title `id`.
CREATE OR REPLACE MACRO _hiersql.rank_next_items(
    recommender_or_target, "user", id, n, kind, scored_by, recent, user_attributes
) AS TABLE
WITH hiersql_arguments AS NOT MATERIALIZED (
    SELECT
        recommender_or_target::VARCHAR AS arg_target,
        "user"::VARCHAR AS arg_user,
        user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
        id::VARCHAR AS arg_id,
        kind::VARCHAR AS arg_kind,
        CASE WHEN n IS NOT NULL THEN _hiersql.validate_top_n(n) END AS arg_n
),
hiersql_recent AS (FROM _hiersql.resolve_recent(recent)),
-- Exactly one of item_key, ordered_segment_key and unordered_segment_key is set.
hiersql_request AS MATERIALIZED (
    SELECT
        hiersql_arguments.* REPLACE (
            coalesce(hiersql_arguments.arg_n, CASE WHEN hierarchies.ordered THEN 1 ELSE 10 END) AS arg_n
        ),
        [hiersql_arguments.arg_id] AS arg_within,
        NULL::VARCHAR[] AS arg_exclude,
        CASE WHEN query_title.title_key > 0 THEN query_title.title_key END AS item_key,
        CASE WHEN hierarchies.ordered THEN query_title.title_key END AS ordered_segment_key,
        CASE WHEN NOT hierarchies.ordered THEN query_title.title_key END AS unordered_segment_key
    FROM hiersql_arguments
    CROSS JOIN _hiersql.resolve_title(
        'hiersql_arguments', _hiersql.get_target_name(recommender_or_target), true
    ) AS query_title
    LEFT JOIN _hiersql.hierarchies ON hierarchies.hierarchy = query_title.prefix AND query_title.title_key < 0
),
hiersql_user_rules AS (
    FROM _hiersql.read_user_rules(_hiersql.get_item_scorer_key(scored_by, recommender_or_target), "user")
),
hiersql_views AS (FROM _hiersql.read_latest_views('hiersql_arguments', 'hiersql_recent')),
hiersql_episodes AS (
    SELECT closure.segment_key AS title_key, closure.item_key, closure.position
    FROM _hiersql.closure
    JOIN hiersql_request ON hiersql_request.ordered_segment_key = closure.segment_key
),
hiersql_candidates AS MATERIALIZED (
    SELECT remaining.item_key, remaining.position AS unfiltered_rank, NULL::FLOAT AS score, remaining.reason AS source
    FROM _hiersql.list_remaining_items('hiersql_episodes', 'hiersql_views') AS remaining
    UNION ALL
    FROM query(_hiersql.build_macro_call('item_scores', _hiersql.get_item_scorer_key(scored_by, recommender_or_target)))
    UNION ALL
    SELECT hiersql_request.item_key, 1, NULL, 'itself' FROM hiersql_request WHERE hiersql_request.item_key IS NOT NULL
),
hiersql_allowed AS (
    FROM _hiersql.filter_allowed_items(recommender_or_target, "user", 'hiersql_arguments', 'hiersql_candidates')
),
hiersql_ranked AS (
    SELECT row_number() OVER (ORDER BY hiersql_candidates.unfiltered_rank) AS rank, hiersql_candidates.*
    FROM hiersql_candidates
    JOIN hiersql_allowed ON hiersql_allowed.item_key = hiersql_candidates.item_key
)
SELECT
    hiersql_ranked.rank::INTEGER AS rank,
    'item' AS kind,
    item_keys.item_id AS id,
    coalesce(item_keys.label, item_keys.item_id) AS label,
    hiersql_ranked.score,
    hiersql_ranked.source
FROM hiersql_ranked
JOIN hiersql_request ON hiersql_ranked.rank <= hiersql_request.arg_n
JOIN _hiersql.item_keys ON item_keys.item_key = hiersql_ranked.item_key
ORDER BY hiersql_ranked.rank;
