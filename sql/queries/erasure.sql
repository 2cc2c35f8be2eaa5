-- Erasing users, and keeping them out of later loads.

-- name: find_users
-- A requested user who exists. user_key is NULL if the id occurs only in the metrics of an explicit test set.
SELECT user_id, max(user_key) AS user_key
FROM (SELECT user_id, user_key FROM _hiersql.user_keys UNION ALL SELECT unknown_user_id, NULL FROM _hiersql.user_metrics)
WHERE user_id IN (SELECT unnest($user_ids))
GROUP BY user_id;

-- name: delete_rejected_rows
-- Removes the rejected rows that contain one of the ids as a whole word, since a malformed row has no reliable columns.
DELETE FROM _hiersql.rejected_rows
WHERE EXISTS (
    FROM unnest($user_ids::VARCHAR[]) AS ids (user_id)
    WHERE _hiersql.contains_word(replace(concat(reason, ' ', text), '""', '"'), user_id)
);

-- name: count_user_rows
-- The number of rows of a table whose user_id is one of $user_ids.
SELECT count(*) FROM {{table}} WHERE user_id::VARCHAR IN (SELECT unnest($user_ids));

-- name: find_rules
-- A stored rule whose text has one of the ids as a whole word, with its owner and its number there.
WITH configs AS (
    SELECT 'recommender' AS owner_type, recommender AS owner, params FROM _hiersql.recommenders
    UNION ALL
    SELECT 'run', run_id::VARCHAR, params FROM _hiersql.runs
    UNION
    SELECT 'run', run_id::VARCHAR, params FROM _hiersql.trials JOIN _hiersql.tunings USING (tuning_id)
),
rule_lists AS (
    SELECT
        owner_type,
        owner,
        flatten([json_extract(params, '$.' || action)::VARCHAR[] FOR action IN $actions::VARCHAR[]]) AS queries
    FROM configs
    UNION ALL
    SELECT 'warehouse', NULL, list(query ORDER BY number) FROM _hiersql.warehouse_rules
),
rules AS (SELECT owner_type, owner, generate_subscripts(queries, 1) AS number, unnest(queries) AS query FROM rule_lists)
SELECT DISTINCT owner_type, owner, number
FROM rules, unnest($user_ids::VARCHAR[]) AS ids (user_id)
WHERE _hiersql.contains_word(replace(query, '''''', ''''), user_id)
ORDER BY ALL;

-- name: record
-- Stores the hashes of the ids that are not erased yet, and increments erasure_count.
INSERT INTO _hiersql.erasures
WITH salts AS MATERIALIZED (SELECT coalesce(any_value(salt), $new_salt) AS salt FROM _hiersql.erasures)
SELECT salt, sha256(salt || user_id) FROM salts, unnest($user_ids::VARCHAR[]) AS ids (user_id)
EXCEPT
FROM _hiersql.erasures
ORDER BY ALL;

UPDATE _hiersql.counters SET erasure_count = erasure_count + 1;

-- name: lift
-- Removes the hashes of the ids and counts them. Files that were skipped as unchanged must be read again.
UPDATE _hiersql.loads SET signature = NULL;

DELETE FROM _hiersql.erasures
WHERE EXISTS (FROM unnest($user_ids::VARCHAR[]) AS ids (user_id) WHERE sha256(salt || user_id) = user_hash);

-- name: get_counts
-- The one row with the number of erased users and of the `erase` commands so far.
SELECT (SELECT count(*) FROM _hiersql.erasures) AS user_count, erasure_count FROM _hiersql.counters;

-- name: find_erased
-- An id of $user_ids that is erased.
SELECT DISTINCT user_id FROM unnest($user_ids::VARCHAR[]) AS ids (user_id) WHERE _hiersql.is_erased(user_id);

-- name: list_hashes
-- An erased user's salt and hash.
FROM _hiersql.erasures;

-- name: insert_hashes
-- Copies the frame `erasures` into a partition's in-memory warehouse.
INSERT INTO _hiersql.erasures FROM erasures;

-- name: mark_staged
-- Marks the staged rows of erased users, including rejected ones. Only distinct ids without a key are hashed.
UPDATE staged
SET row_status = 'erased'
WHERE "user" IN (
    SELECT user_id
    FROM (SELECT "user" AS user_id FROM staged EXCEPT SELECT user_id FROM _hiersql.user_keys)
    WHERE _hiersql.is_erased(user_id)
);

-- name: redact_rejected_rows
-- Removes the text of the latest load's rejected rows in which a field or a word is an erased id.
-- A malformed row has no reliable columns, so it is split at every delimiter that the reader detects.
UPDATE _hiersql.rejected_rows
SET text = NULL, reason = 'withheld, since it may name an erased user'
WHERE rowid IN (
    WITH fields AS (
        SELECT rowid AS row_index, unnest(
            regexp_split_to_array(text, '::|[,;|\t]')
            || regexp_split_to_array(text, '::|[,;|\s]')
            || regexp_extract_all(text, '"((?:[^"]|"")*)"', 1)
            || string_split(text, coalesce($delimiter, ','))
        ) AS field
        FROM _hiersql.rejected_rows
        WHERE load_id = (SELECT max(load_id) FROM _hiersql.loads)
    )
    SELECT row_index FROM fields WHERE _hiersql.is_erased(replace(trim(field, ' "'), '""', '"'))
);

-- name: create_erased_rows
-- The staged interactions of erased users, with their ids as keys, since they get no keys.
CREATE OR REPLACE TEMP VIEW erased_rows AS
SELECT
    "user" AS user_key,
    "user" AS user_id,
    item AS item_key,
    item AS item_id,
    least(coalesce(portion, 1), 1) AS portion,
    time,
    event,
    basket,
    quantity,
    price
FROM (
    FROM staged WHERE row_status = 'erased'
    UNION ALL BY NAME
    FROM valid_rows() WHERE false
);

-- name: create_restorable_rows
-- The staged interactions of users who had none before this load. In a file that was loaded before, they are
-- those of lifted erasures.
CREATE TEMP TABLE IF NOT EXISTS users_with_interactions AS SELECT user_key FROM _hiersql.user_counts;

CREATE OR REPLACE TEMP TABLE rows_to_insert AS FROM keyed_interactions ANTI JOIN users_with_interactions USING (user_key);
