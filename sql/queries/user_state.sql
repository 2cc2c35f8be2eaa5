-- Reading and refreshing the per-user state of recommenders: the tables `candidates` and `user_vectors`.

-- name: read
-- A row of a recommender's state that SQL serves, for the users of the relation `users`.
SELECT * EXCLUDE (recommender_key)
FROM _hiersql.{{table}}
WHERE recommender_key = $key
    AND user_key IN (SELECT user_key FROM {{users}})
    AND user_key NOT IN (SELECT user_key FROM _hiersql.outdated_users WHERE recommender_key = $key AND NOT is_servable);

-- name: list_refreshable_recommenders
-- A recommender with outdated users. External interactions cannot be read here, nor served by SQL.
SELECT recommender
FROM _hiersql.recommenders
WHERE recommender_key IN (SELECT recommender_key FROM _hiersql.outdated_users)
    AND recommender = coalesce($recommender, recommender)
    AND NOT EXISTS (FROM _hiersql.outside_logs)
ORDER BY recommender;

-- name: list_outdated_users
-- An outdated user of a recommender, by key.
SELECT user_key FROM _hiersql.outdated_users WHERE recommender_key = $key ORDER BY user_key;

-- name: count_unservable_users
-- The number of users whom a recommender serves from its live model.
SELECT count(*) FROM _hiersql.outdated_users WHERE recommender_key = $key AND NOT is_servable AND user_key > 0;

-- name: set_scoring_error
-- Records why a recommender's model failed on the current data, or with NULL that it did not.
UPDATE _hiersql.recommenders SET scoring_error = $error WHERE recommender_key = $key;

-- name: mark_trained_users
-- Marks every user of a newly stored recommender if it has no state, or if the data changed during its training.
INSERT INTO _hiersql.outdated_users
SELECT recommender_key, user_key, false
FROM _hiersql.recommenders, _hiersql.user_keys
WHERE recommender = $recommender
    AND (
        $is_data_changed
        OR NOT (
            EXISTS (FROM _hiersql.candidates WHERE candidates.recommender_key = recommenders.recommender_key)
            OR EXISTS (FROM _hiersql.user_vectors WHERE user_vectors.recommender_key = recommenders.recommender_key)
        )
    )
ORDER BY user_key;

-- name: mark_unknown_user
-- Marks the key 0, whose candidates all unknown users share.
INSERT INTO _hiersql.outdated_users
SELECT recommender_key, 0, false FROM _hiersql.recommenders WHERE recommender = $recommender;

-- name: get_input_versions
-- The one row that changes whenever the data or the set of users does.
SELECT last_user_key, (FROM _hiersql.data_fingerprint) AS data_fingerprint FROM _hiersql.counters;

-- name: replace
-- Replaces the state of the selected users, who are then no longer outdated.
DELETE FROM _hiersql.{{table}} WHERE recommender_key = $key AND user_key IN (SELECT user_key FROM selected_users);

INSERT INTO _hiersql.{{table}} BY NAME SELECT $key AS recommender_key, * FROM new_rows;

DELETE FROM _hiersql.outdated_users WHERE recommender_key = $key AND user_key IN (SELECT user_key FROM selected_users);
