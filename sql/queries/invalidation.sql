-- Comparing a warehouse before and after a write, to find the stored per-user results that it made out of date.

-- name: track_recommenders
-- The table of the recommenders that have per-user state or batch recommendations. The one row counts them.
CREATE OR REPLACE TEMP TABLE tracked_recommenders AS
SELECT
    recommender_key,
    target,
    targets.mixed AS was_mixed,
    scorer_type,
    _hiersql.has_user_state(scorer_type) AS has_user_state,
    (params ->> 'aggregation') = 'mean' AS reads_segment_sizes,
    len(list_filter(inputs, lambda input: starts_with(input, 'users='))) > 0 AS reads_user_columns,
    -- Only a custom scorer records its module. Built-in ones read the hierarchies only while they are fitted.
    contains(fields, '"module": ') AS may_read_hierarchies,
    concat(params ->> 'cap', params ->> 'balance') <> ''
        OR EXISTS (
            FROM _hiersql.installed_rules WHERE installed_rules.recommender_key IN (0, recommenders.recommender_key)
        ) AS has_constraints
FROM _hiersql.recommenders
LEFT JOIN _hiersql.targets USING (target)
WHERE has_user_state OR recommender_key IN (SELECT recommender_key FROM _hiersql.recommendations WHERE rank = 1);

SELECT count(*) FROM tracked_recommenders;

-- name: get_state
-- The one row with the state that every model depends on, apart from the fingerprints.
SELECT EXISTS (FROM _hiersql.outside_logs) AS is_external, untimed = 0 AS has_times, last_user_key
FROM _hiersql.log_span, _hiersql.counters;

-- name: list_fingerprints
-- A part of the data and its digest.
FROM _hiersql.fingerprints;

-- name: get_last_row_id
-- The highest rowid of an interaction. Within the transaction, inserted rows get higher ones.
SELECT coalesce(max(rowid), -1) FROM _hiersql.interactions;

-- name: save_snapshot
-- Copies the tables that are compared after the write, and creates the table of the differences.
CREATE OR REPLACE TEMP TABLE previous_members AS
FROM _hiersql.members WHERE target IN (SELECT target FROM tracked_recommenders);

CREATE OR REPLACE TEMP TABLE previous_unavailable_titles AS FROM _hiersql.unavailable_titles;
CREATE OR REPLACE TEMP TABLE previous_event_kinds AS FROM _hiersql.event_kinds;

CREATE OR REPLACE TEMP TABLE previous_user_digests AS
SELECT hiersql_attributes.user_id, md5_number(to_json(hiersql_attributes)::VARCHAR) AS digest
FROM _hiersql.user_attributes AS hiersql_attributes
WHERE $loads_users AND EXISTS (FROM tracked_recommenders WHERE reads_user_columns);

CREATE OR REPLACE TEMP TABLE changed_users (recommender_key INTEGER, user_key INTEGER);

-- name: find_appended_users
-- Adds the users who have a new interaction.
INSERT INTO changed_users
SELECT recommender_key, user_key
FROM tracked_recommenders, (SELECT DISTINCT user_key FROM _hiersql.interactions WHERE rowid > $last_row_id);

-- name: find_reweighted_users
-- Adds the users who have an interaction of an event kind whose weight or seen flag changed.
INSERT INTO changed_users
WITH changed_kinds AS (
    SELECT event
    FROM previous_event_kinds AS previous
    FULL JOIN _hiersql.event_kinds AS current USING (event)
    WHERE coalesce(previous.weight, 1) <> coalesce(current.weight, 1)
        OR coalesce(previous.seen, true) <> coalesce(current.seen, true)
)
SELECT recommender_key, user_key
FROM tracked_recommenders, (SELECT DISTINCT user_key FROM _hiersql.interactions SEMI JOIN changed_kinds USING (event));

-- name: find_users_with_changed_columns
-- Adds the users whose row of the users table was added, changed or removed.
INSERT INTO changed_users
WITH current_digests AS (
    SELECT hiersql_attributes.user_id, md5_number(to_json(hiersql_attributes)::VARCHAR) AS digest
    FROM _hiersql.user_attributes AS hiersql_attributes
),
changed_ids AS (
    SELECT user_id
    FROM previous_user_digests
    FULL JOIN current_digests USING (user_id)
    WHERE previous_user_digests.digest IS DISTINCT FROM current_digests.digest
)
SELECT recommender_key, user_key
FROM tracked_recommenders, changed_ids JOIN _hiersql.user_keys USING (user_id)
WHERE reads_user_columns;

-- name: find_users_with_regrouped_items
-- Adds the users of an item that joined or left a title of the target or, under `mean`, whose title changed its size.
INSERT INTO changed_users
WITH changed_members AS (
    SELECT target, item_key, previous.size IS NULL OR current.size IS NULL AS is_moved
    FROM previous_members AS previous
    FULL JOIN _hiersql.members AS current USING (target, item_key, segment_key)
    WHERE previous.size IS DISTINCT FROM current.size
),
changed_items AS (
    SELECT DISTINCT recommender_key, item_key
    FROM tracked_recommenders
    JOIN changed_members USING (target)
    WHERE is_moved OR reads_segment_sizes
)
SELECT DISTINCT recommender_key, user_key FROM _hiersql.interactions JOIN changed_items USING (item_key);

-- name: apply
-- Marks the state and the batch recommendations of the changed users, and of all users of a changed recommender.
CREATE OR REPLACE TEMP TABLE changed_titles AS
SELECT recommender_key, title_key, title_key IN (FROM previous_unavailable_titles) AS is_relisted
FROM _hiersql.trained_titles
SEMI JOIN tracked_recommenders USING (recommender_key)
WHERE (title_key IN (FROM previous_unavailable_titles)) <> (title_key IN (FROM _hiersql.unavailable_titles));

CREATE OR REPLACE TEMP TABLE changed_recommenders AS
SELECT
    recommender_key,
    $is_all_changed
        OR list_contains($changed_keys::INTEGER[], recommender_key)
        OR was_mixed IS DISTINCT FROM targets.mixed
        OR (may_read_hierarchies AND $has_changed_hierarchy) AS has_changed_scores,
    scorer_type = 'lists'
        AND recommender_key IN (SELECT recommender_key FROM changed_titles WHERE is_relisted) AS has_new_candidates,
    recommender_key IN (SELECT recommender_key FROM changed_titles)
        OR (has_constraints AND ($has_changed_hierarchy OR $has_changed_attributes)) AS has_changed_filters
FROM tracked_recommenders
LEFT JOIN _hiersql.targets USING (target);

-- A replacing load deletes the state of the users that it removed.
INSERT INTO changed_users
SELECT recommender_key, user_key
FROM tracked_recommenders, (
    SELECT user_key FROM _hiersql.user_keys WHERE user_key > $last_user_key
    UNION ALL
    SELECT user_key FROM _hiersql.user_keys ANTI JOIN _hiersql.current_users USING (user_key) WHERE $is_replacing
);

UPDATE _hiersql.recommendations
SET is_stale = true
WHERE recommender_key IN (
    SELECT recommender_key FROM changed_recommenders WHERE has_changed_scores OR has_changed_filters
);

UPDATE _hiersql.recommendations
SET is_stale = true
FROM (SELECT DISTINCT * FROM changed_users) AS changed
WHERE recommendations.recommender_key = changed.recommender_key AND recommendations.user_key = changed.user_key;

CREATE OR REPLACE TEMP TABLE merged_outdated_users AS
SELECT recommender_key, user_key, bool_and(is_servable) AS is_servable
FROM (
    FROM _hiersql.outdated_users
    UNION ALL
    SELECT recommender_key, user_key, false FROM changed_users
    UNION ALL
    SELECT recommender_key, user_key, false
    FROM changed_recommenders, _hiersql.user_keys
    WHERE has_changed_scores OR has_new_candidates
    UNION ALL
    SELECT recommender_key, user_key, false
    FROM changed_recommenders
    JOIN _hiersql.candidates USING (recommender_key)
    WHERE user_key = 0 AND (has_changed_scores OR has_new_candidates)
    UNION ALL
    SELECT recommender_key, user_key, true FROM _hiersql.candidates SEMI JOIN changed_titles USING (recommender_key, title_key)
)
WHERE recommender_key IN (SELECT recommender_key FROM tracked_recommenders WHERE has_user_state)
GROUP BY recommender_key, user_key;

DELETE FROM _hiersql.outdated_users;
INSERT INTO _hiersql.outdated_users FROM merged_outdated_users ORDER BY recommender_key, user_key;
