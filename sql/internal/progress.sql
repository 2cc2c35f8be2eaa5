-- A user's progress through items and ordered segments, for `next_items` and `continue_watching`.

-- The smallest portion that starts an item. Unlike min_portion, it does not depend on the target or the model.
CREATE OR REPLACE MACRO _hiersql.started_portion() AS 0.1::DOUBLE;

-- The smallest portion that finishes an item.
CREATE OR REPLACE MACRO _hiersql.finished_portion() AS 0.9::DOUBLE;

-- An item that the request's user started, with its latest view.
CREATE OR REPLACE MACRO _hiersql.read_latest_views(request_table, recent_table) AS TABLE
WITH request AS (FROM query_table(request_table)),
views AS (
    SELECT
        all_interactions.item_key,
        coalesce(all_interactions.time, '-infinity') AS time,
        all_interactions.portion,
        coalesce(event_kinds.weight = 0, false) AS is_dismissal
    FROM _hiersql.interactions AS all_interactions
    JOIN (
        SELECT max(user_keys.user_key) AS user_key FROM _hiersql.user_keys JOIN request ON request.arg_user = user_keys.user_id
    ) AS request_user ON request_user.user_key = all_interactions.user_key
    LEFT JOIN _hiersql.event_kinds ON event_kinds.event = all_interactions.event
    WHERE all_interactions.portion >= _hiersql.started_portion() AND coalesce(event_kinds.seen, true)
    UNION ALL
    SELECT recent_items.item_key, _hiersql.get_sequence_time(recent_items.position), 1, false
    FROM query_table(recent_table) AS recent_items
)
SELECT views.item_key, max({time: views.time, portion: views.portion, is_dismissal: views.is_dismissal}) AS latest_view
FROM views
GROUP BY views.item_key;

-- An item that remains of a sequence: the item of the sequence's latest view unless that is finished, and all later
-- ones. `sequences_table` has title_key, item_key and position, and `views_table` is from `read_latest_views`.
-- `current` describes the sequence's latest view, and is NULL if it has none.
CREATE OR REPLACE MACRO _hiersql.list_remaining_items(sequences_table, views_table) AS TABLE
WITH sequence_items AS (
    SELECT
        sequences.title_key,
        sequences.item_key,
        sequences.position,
        views.latest_view.portion AS portion,
        max(CASE WHEN views.item_key IS NOT NULL THEN {
            time: views.latest_view.time,
            position: sequences.position,
            item_key: sequences.item_key,
            is_finished: views.latest_view.portion >= _hiersql.finished_portion(),
            is_dismissal: views.latest_view.is_dismissal
        } END) OVER (PARTITION BY sequences.title_key) AS current
    FROM query_table(sequences_table) AS sequences
    LEFT JOIN query_table(views_table) AS views ON views.item_key = sequences.item_key
)
SELECT
    sequence_items.*,
    CASE WHEN sequence_items.portion < _hiersql.finished_portion() THEN 'resume' ELSE 'next' END AS reason
FROM sequence_items
WHERE sequence_items.position >= coalesce(sequence_items.current.position + sequence_items.current.is_finished::INTEGER, 0);

-- A rank in the row "Continue watching": title_key, item_key, portion and reason.
CREATE OR REPLACE MACRO _hiersql.rank_started_titles(recommender_or_target, "user", request_table, recent_table) AS TABLE
-- arg_user is made to depend on the target. Otherwise DuckDB prunes the plan for an unknown user, with the check of
-- the target's name.
WITH hiersql_target AS MATERIALIZED (
    SELECT request.arg_user || left(target_row.target, 0) AS arg_user, target_row.mixed
    FROM query_table(request_table) AS request, _hiersql.target(_hiersql.get_target_name(recommender_or_target)) AS target_row
),
hiersql_views AS MATERIALIZED (FROM _hiersql.read_latest_views('hiersql_target', recent_table)),
hiersql_started AS MATERIALIZED (
    SELECT DISTINCT coalesce(members.segment_key, hiersql_views.item_key) AS title_key
    FROM hiersql_views
    LEFT JOIN _hiersql.members
        ON members.item_key = hiersql_views.item_key AND members.target = _hiersql.get_target_name(recommender_or_target)
),
-- An item that is a title itself is a sequence of one.
hiersql_sequences AS (
    SELECT hiersql_started.title_key, closure.item_key, closure.position
    FROM _hiersql.closure
    JOIN hiersql_started ON hiersql_started.title_key = closure.segment_key
    WHERE closure.position IS NOT NULL
    UNION ALL
    SELECT hiersql_started.title_key, hiersql_started.title_key, 1
    FROM hiersql_started, hiersql_target
    WHERE hiersql_target.mixed AND hiersql_started.title_key > 0
),
hiersql_remaining AS MATERIALIZED (
    FROM _hiersql.list_remaining_items('hiersql_sequences', 'hiersql_views') AS remaining
    WHERE NOT remaining.current.is_dismissal
),
hiersql_allowed AS (
    FROM _hiersql.filter_allowed_items(recommender_or_target, "user", request_table, 'hiersql_remaining')
),
hiersql_first_items AS (
    SELECT unnest(arg_min(hiersql_remaining, hiersql_remaining.position))
    FROM hiersql_remaining
    JOIN hiersql_allowed ON hiersql_allowed.item_key = hiersql_remaining.item_key
    GROUP BY hiersql_remaining.title_key
)
SELECT
    row_number() OVER (
        ORDER BY coalesce(item_arrivals.time, first_items.current.time) DESC, titles.kind, titles.id
    )::INTEGER AS rank,
    titles.title_key,
    titles.kind,
    titles.id,
    titles.label,
    item_keys.item_id,
    CASE WHEN first_items.reason = 'resume' THEN first_items.portion ELSE 0 END AS portion,
    CASE WHEN item_arrivals.first_item_key IS NULL THEN first_items.reason ELSE 'new_episode' END AS reason
FROM hiersql_first_items AS first_items
JOIN _hiersql.titles ON titles.title_key = first_items.title_key
JOIN _hiersql.item_keys ON item_keys.item_key = first_items.item_key
-- An unseen episode is new if it arrived after the current one, and after the user's latest view.
LEFT JOIN _hiersql.item_arrivals
    ON first_items.portion IS NULL
    AND first_items.item_key BETWEEN item_arrivals.first_item_key AND item_arrivals.last_item_key
    AND item_arrivals.first_item_key > first_items.current.item_key
    AND coalesce(item_arrivals.time, '-infinity') >= first_items.current.time;
