-- Storing and reading recommenders and their lists.

-- name: list
-- A stored recommender, with the erasure and catalog state whose change invalidates lists in progress.
SELECT
    recommenders.*,
    _hiersql.has_user_state(scorer_type) AS has_user_state,
    (FROM _hiersql.data_fingerprint) AS data_fingerprint,
    erasure_count,
    (SELECT fingerprint FROM _hiersql.fingerprints WHERE part = 'catalog') AS catalog_fingerprint,
    (SELECT bit_xor(user_key) FROM _hiersql.delisted_users) AS delisted_users_digest,
    (SELECT md5(list(action || query ORDER BY number)::VARCHAR) FROM _hiersql.warehouse_rules) AS warehouse_rules_digest
FROM _hiersql.recommenders, _hiersql.counters
ORDER BY recommender;

-- name: describe
-- The one row of a recommender.
SELECT * FROM recommenders WHERE recommender = $recommender;

-- name: list_auxiliary_models
-- An auxiliary model of a recommender, the live model first.
SELECT * FROM _hiersql.auxiliary_models WHERE recommender_key = $key ORDER BY role <> 'live';

-- name: list_without_auxiliary_models
-- A recommender from format 1 that needs an auxiliary model, and whether the warehouse has ratings to fit one.
SELECT
    recommenders.*,
    target IN (SELECT target FROM _hiersql.targets) AND NOT EXISTS (FROM _hiersql.outside_logs) AS has_local_ratings
FROM _hiersql.recommenders
ANTI JOIN _hiersql.auxiliary_models USING (recommender_key)
WHERE scorer_type IN ('counts', 'repeat', 'vectors', 'lists')
ORDER BY target, recommender;

-- name: list_scorers
-- The stored scorer of a recommender or of an auxiliary model.
SELECT recommender_key AS scorer_key, scorer_type, fields FROM _hiersql.recommenders
UNION ALL
SELECT scorer_key, scorer_type, fields FROM _hiersql.auxiliary_models;

-- name: get_next_key
-- The key for a new recommender.
SELECT coalesce(max(recommender_key), 0) + 1 FROM _hiersql.recommenders;

-- name: get_next_scorer_key
-- The key for a new auxiliary model.
SELECT coalesce(min(scorer_key), 0) - 1 FROM _hiersql.auxiliary_models;

-- name: insert
-- Stores a recommender's row.
INSERT INTO _hiersql.recommenders (
    recommender_key, recommender, target, model, params, seed, scorer_type, fields, fingerprint, version, trained_at,
    duration, rule_overrides, inputs, reference_time
)
SELECT
    $key,
    $recommender,
    $target,
    $model,
    $params,
    $seed,
    $scorer_type,
    $fields,
    $fingerprint,
    $version,
    now()::TIMESTAMP,
    $duration,
    $rule_overrides,
    $inputs,
    $reference_time;

-- name: insert_titles
-- Stores a recommender's titles, each with its id, which the argument `exclude` matches.
INSERT INTO _hiersql.trained_titles BY NAME
SELECT $key AS recommender_key, new_rows.*, coalesce(titles.id, '') AS id
FROM new_rows
LEFT JOIN _hiersql.titles USING (title_key)
ORDER BY new_rows.title_index;

-- name: insert_rows
-- Adds rows to one of a recommender's tables.
INSERT INTO _hiersql.{{table}} BY NAME SELECT $key AS recommender_key, * FROM new_rows;

-- name: read_rows
-- A row of one of a recommender's tables.
SELECT * EXCLUDE (recommender_key) FROM _hiersql.{{table}} WHERE recommender_key = $key;

-- name: delete_rows
-- Deletes a recommender's rows from one table.
DELETE FROM _hiersql.{{table}} WHERE recommender_key = $key;

-- name: delete_users
-- Deletes the selected users' rows from one table, for all recommenders.
DELETE FROM _hiersql.{{table}} WHERE user_key IN (SELECT user_key FROM selected_users);

-- name: delete_diagnostics
-- Deletes a recommender's selector diagnostics.
DELETE FROM _hiersql.selector_labels WHERE recommender = $recommender;
DELETE FROM _hiersql.selector_probabilities WHERE recommender = $recommender;
DELETE FROM _hiersql.selector_importances WHERE recommender = $recommender;
DELETE FROM _hiersql.selector_bounds WHERE recommender = $recommender;

-- name: update_fields
-- Replaces the stored tree of the scorer of a recommender or of an auxiliary model.
UPDATE _hiersql.recommenders SET fields = $fields WHERE recommender_key = $key;
UPDATE _hiersql.auxiliary_models SET fields = $fields WHERE scorer_key = $key;

-- name: update_rules
-- Changes a recommender's rules, caps and balance.
UPDATE _hiersql.recommenders SET params = $params, rule_overrides = $rule_overrides WHERE recommender_key = $key;

-- name: count_stored_rows
-- The number of a recommender's stored rows.
SELECT count(*) FROM _hiersql.recommendations WHERE recommender_key = $key;

-- name: count_stale_lists
-- The number of a recommender's stored lists that are out of date.
SELECT count(*) FROM recommendations WHERE recommender = $recommender AND rank = 1 AND stale;

-- name: list_macro_dependencies
-- A recommender, and the state of the data that its macros depend on. is_mixed is NULL for a dropped target.
WITH with_unavailable_titles AS (
    SELECT DISTINCT recommender_key
    FROM _hiersql.trained_titles
    WHERE (title_key < 0 AND title_key NOT IN (SELECT segment_key FROM _hiersql.segments))
        OR title_key IN (FROM _hiersql.unavailable_titles)
)
SELECT
    recommender,
    targets.mixed AS is_mixed,
    EXISTS (FROM _hiersql.order_roles) AS has_orders,
    recommender_key IN (FROM with_unavailable_titles) AS has_unavailable_titles,
    recommender_key IN (SELECT recommender_key FROM _hiersql.outdated_users WHERE NOT is_servable) AS has_outdated_users,
    coalesce(served_counts.title_count, 0) AS served_title_count,
    served_title_count > 0
        OR recommender_key IN (SELECT recommender_key FROM _hiersql.trained_titles WHERE user_count = 0) AS has_new_titles,
    CASE WHEN served_title_count > 0 THEN 'served_titles' ELSE 'trained_titles' END AS all_titles,
    EXISTS (FROM _hiersql.event_kinds) AS has_event_kinds,
    EXISTS (FROM _hiersql.event_kinds WHERE weight = 0 AND seen) AS has_dismissals
FROM _hiersql.recommenders
LEFT JOIN _hiersql.targets USING (target)
LEFT JOIN (
    SELECT recommender_key, count(*) AS title_count FROM _hiersql.served_titles GROUP BY recommender_key
) AS served_counts USING (recommender_key)
WHERE recommender = coalesce($recommender, recommender)
ORDER BY recommender;

-- name: list_titles
-- A title of a recommender that still exists, is in the catalog and is not excluded.
SELECT titles.*
FROM _hiersql.recommender_titles
JOIN _hiersql.titles USING (title_key)
ANTI JOIN _hiersql.unavailable_titles USING (title_key)
WHERE recommender_key = $key AND NOT _hiersql.contains_title($exclude::VARCHAR[], titles.kind, titles.id);

-- name: list_segment_titles
-- A title of the target that has an item in a segment, and that segment's key. $segment is a name or a list of names.
WITH request AS (SELECT _hiersql.to_name_list($segment) AS arg_within),
request_segment AS MATERIALIZED (FROM _hiersql.resolve_segment('request'))
SELECT DISTINCT title_key, segment_key FROM _hiersql.titles_within($target, 'request_segment');

-- name: find_users
-- A requested user, in request order. An unknown one has the key 0, which has no history.
SELECT requested_users.user_id, coalesce(user_keys.user_key, 0) AS user_key
FROM requested_users
LEFT JOIN _hiersql.user_keys USING (user_id)
ORDER BY requested_users.row_index;

-- name: export_lists
-- A rank in a user's stored recommendations.
SELECT * EXCLUDE (recommender, stale) FROM recommendations WHERE recommender = $recommender ORDER BY user_id, rank;

-- name: export_embeddings
-- A title or a user, with its vector.
SELECT * EXCLUDE (recommender) FROM embeddings WHERE recommender = $recommender ORDER BY kind, id;

-- name: label_embeddings
-- The same for vectors that are not stored.
SELECT kind, id, label, vector::FLOAT[] AS vector FROM title_rows JOIN _hiersql.titles USING (title_key)
UNION ALL
SELECT 'user', user_id, user_id, vector::FLOAT[] FROM user_rows JOIN _hiersql.user_keys USING (user_key)
ORDER BY kind, id;
