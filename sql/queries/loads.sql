-- Storing staged interactions, and recording each load.

-- name: limit_memory
-- Spills to disk beyond 5 GB. By default DuckDB would fill most of the memory with rows that are read only once more.
SET memory_limit = if(parse_formatted_bytes(current_setting('memory_limit')) > 5e9, '5GB', current_setting('memory_limit'));

-- name: clear_interactions
-- Deletes what came from the interactions, whose table `schema/log` then replaces. Keys are kept.
DELETE FROM _hiersql.guest_interactions;
DELETE FROM _hiersql.order_roles;
UPDATE _hiersql.item_keys SET label = NULL, labelled_at = NULL WHERE labelled_at < 'infinity';

-- name: clear_items
-- Empties the items table and clears its labels. Keys are kept, and `catalog/delist_items` reads the previous rows.
CREATE OR REPLACE TEMP TABLE previous_items AS FROM _hiersql.item_attributes;
CREATE OR REPLACE TEMP TABLE previous_labels AS
SELECT item_key, label FROM _hiersql.item_keys WHERE listed AND labelled_at = 'infinity';

CREATE OR REPLACE TABLE _hiersql.item_attributes (item_id VARCHAR NOT NULL);
UPDATE _hiersql.item_keys SET label = NULL, labelled_at = NULL WHERE listed AND labelled_at = 'infinity';
UPDATE _hiersql.item_keys SET listed = false WHERE listed;

-- name: clear_users
-- Empties the users table. Keys are kept, and `catalog/delist_users` reads the previous ids.
CREATE OR REPLACE TEMP TABLE previous_users AS SELECT user_id FROM _hiersql.user_attributes;
CREATE OR REPLACE TABLE _hiersql.user_attributes (user_id VARCHAR NOT NULL);

-- name: clear_loads
-- Deletes the load records of a part that is being replaced.
DELETE FROM _hiersql.rejected_rows WHERE load_id IN (SELECT load_id FROM _hiersql.loads WHERE part = $part);
DELETE FROM _hiersql.loads WHERE part = $part;
DELETE FROM _hiersql.fingerprints WHERE part = $part;

-- name: add_users
-- Assigns the next keys to the new user ids, in id order. An erased id gets none.
INSERT INTO _hiersql.user_keys (user_key, user_id)
SELECT (SELECT last_user_key FROM _hiersql.counters) + row_number() OVER (ORDER BY user_id), user_id
FROM (
    FROM (SELECT DISTINCT user_id::VARCHAR AS user_id FROM {{ids}} WHERE user_id IS NOT NULL)
    ANTI JOIN _hiersql.user_keys USING (user_id)
)
WHERE NOT _hiersql.is_erased(user_id);

UPDATE _hiersql.counters SET last_user_key = greatest(last_user_key, (SELECT max(user_key) FROM _hiersql.user_keys));

-- name: add_items
-- Assigns the next keys to the new item ids, in id order.
INSERT INTO _hiersql.item_keys (item_key, item_id, listed)
SELECT (SELECT coalesce(max(item_key), 0) FROM _hiersql.item_keys) + row_number() OVER (ORDER BY item_id), item_id, false
FROM (SELECT DISTINCT item_id::VARCHAR AS item_id FROM {{ids}} WHERE item_id IS NOT NULL)
ANTI JOIN _hiersql.item_keys USING (item_id);

-- name: unify_spellings
-- Gives staged ids that differ only in their Unicode form one spelling: the stored one, or else the shortest.
CREATE OR REPLACE TEMP TABLE spellings AS
WITH staged_ids AS (
    SELECT DISTINCT normalized_id AS id FROM {{id_variants}} WHERE strlen(normalized_id) <> length(normalized_id)
),
stored_ids AS (
    SELECT {{id_column}} AS id FROM {{keys}} WHERE nfc_normalize({{id_column}}) IN (SELECT nfc_normalize(id) FROM staged_ids)
)
SELECT id, first_value(id) OVER (PARTITION BY nfc_normalize(id) ORDER BY NOT is_stored, strlen(id), id) AS spelling
FROM (SELECT id, true AS is_stored FROM stored_ids UNION ALL SELECT id, false FROM staged_ids ANTI JOIN stored_ids USING (id))
QUALIFY NOT is_stored AND id <> spelling;

UPDATE staged SET {{role}} = spelling FROM spellings WHERE staged.{{role}} = spellings.id;
UPDATE {{id_variants}} SET normalized_id = spelling FROM spellings WHERE normalized_id = spellings.id;

-- name: has_non_ascii_ids
-- The one row that says whether a staged id could have several spellings.
SELECT bool_or(strlen(normalized_id) <> length(normalized_id)) FROM {{id_variants}};

-- name: update_labels
-- Sets each item's label to its latest staged one, unless it has a later one. Without times, the last row wins.
-- `arg_max` would copy a label for every row of a log that is sorted by time. Keys mostly follow the order of ids, and
-- DuckDB updates rows in storage order ten times as fast as in random order.
UPDATE _hiersql.item_keys AS items
SET label = nfc_normalize(latest.label), labelled_at = latest.time
FROM (
    WITH labelled_rows AS NOT MATERIALIZED (
        SELECT row_index, item, label, coalesce(time, '-infinity') AS time FROM valid_rows() WHERE label IS NOT NULL
    )
    FROM labelled_rows
    WHERE row_index IN (
        SELECT max(row_index)
        FROM labelled_rows
        SEMI JOIN (SELECT item, max(time) AS time FROM labelled_rows GROUP BY item) USING (item, time)
        GROUP BY item
    )
    ORDER BY item
) AS latest
WHERE items.item_id = latest.item AND (items.labelled_at IS NULL OR items.labelled_at <= latest.time);

-- name: key_interactions
-- The view `keyed_interactions`: a valid staged interaction with the keys of its ids. A portion above 1 (a rewatch) counts as 1.
CREATE OR REPLACE TEMP VIEW keyed_interactions AS
SELECT
    users.user_key,
    items.item_key,
    least(coalesce(interactions.portion, 1), 1) AS portion,
    interactions.time,
    interactions.event,
    interactions.basket,
    interactions.quantity,
    interactions.price
FROM valid_rows() AS interactions
JOIN _hiersql.user_keys AS users ON users.user_id = interactions."user"
JOIN _hiersql.item_keys AS items ON items.item_id = interactions.item;

-- The one row with their time range and their counts of missing values.
SELECT
    min(time) AS min_time,
    max(time) AS max_time,
    count(*) - count(time) AS untimed_count,
    count(*) - count(event) AS no_event_count
FROM valid_rows();

-- name: drop_overlap
-- The multiset difference of the staged and the stored interactions. The time bounds let DuckDB skip row groups.
CREATE OR REPLACE TEMP TABLE rows_to_insert AS
SELECT user_key, item_key, portion, time, event FROM keyed_interactions
EXCEPT ALL
(
    SELECT user_key, item_key, portion, time, event FROM _hiersql.interactions WHERE time BETWEEN $min_time AND $max_time
    UNION ALL
    SELECT user_key, item_key, portion, time, event FROM _hiersql.interactions WHERE $untimed_count > 0 AND time IS NULL
);

-- name: insert_interactions
-- Inserts keyed interactions, sorted by user.
INSERT INTO _hiersql.interactions (user_key, item_key, portion, time, event)
SELECT user_key, item_key, portion, time, event FROM {{interactions}} ORDER BY user_key;

-- name: add_dislike_kind
-- Gives the event kind of low ratings the weight 0, if it occurs and has no settings yet.
INSERT INTO _hiersql.event_kinds
SELECT event, 0, true FROM _hiersql.event_counts ANTI JOIN _hiersql.event_kinds USING (event) WHERE event = $event;

-- name: add_negative_kinds
-- Gives the weight 0 to each of `events` that is named like a dislike or like undoing an event, unless it has
-- settings. A dislike counts as seen. Returns their names.
INSERT INTO _hiersql.event_kinds
SELECT DISTINCT
    event,
    0,
    regexp_full_match(
        lower(event),
        '(dislike|dismiss|downvote)(e?d)?|thumbs?[ _-]?down|not[ _-]?interested|hide|hidden'
    ) AS is_dislike
FROM {{events}} AS events (event)
ANTI JOIN _hiersql.event_kinds USING (event)
WHERE is_dislike OR regexp_full_match(
    lower(event),
    'un(like|follow|favou?rite|bookmark|save)(e?d)?|removed?[ _-]?from.+|(cart|wishlist|watchlist)[ _-]?removed?'
        || '|((order|purchase)[ _-]?)?(refund(ed)?|cancell?ed)'
)
RETURNING event;

-- name: list_latest_times
-- One of the latest times of the stored interactions: enough for `update_time_limit`.
SELECT time FROM _hiersql.interactions WHERE time IS NOT NULL ORDER BY time DESC LIMIT 111

-- name: update_time_limit
-- Finds the time before a gap that only a few rows follow: at most 3, or 1% of the log up to 100.
-- The gap is longer than a week, and than three times the span of the ten rows before it.
CREATE OR REPLACE TEMP TABLE isolated_rows AS
WITH gaps AS (
    SELECT
        time,
        row_number() OVER latest_first - 1 AS later_count,
        epoch(lag(time) OVER latest_first) - epoch(time) AS gap_seconds,
        epoch(time) - epoch(lead(time, 9) OVER latest_first) AS span_seconds
    FROM ({{latest_times}})
    WINDOW latest_first AS (ORDER BY time DESC)
)
SELECT time AS max_time, later_count
FROM gaps
WHERE gap_seconds > 7 * 86400
    AND gap_seconds > 3 * span_seconds
    AND later_count <= least(greatest(3, $row_count / 100), 100)
ORDER BY time
LIMIT 1;

DELETE FROM _hiersql.time_limit;
INSERT INTO _hiersql.time_limit SELECT max_time FROM isolated_rows;

-- At most one row: that time, and the number of rows after it.
FROM isolated_rows;

-- name: get_reference_time
-- The one row with the time from which ages are measured.
FROM _hiersql.reference_time;

-- name: set_event_kind
-- Sets the weight or the seen flag of an event kind. The one row says whether any interaction has that kind.
INSERT INTO _hiersql.event_kinds
SELECT $event, 1, true WHERE $event NOT IN (SELECT event FROM _hiersql.event_kinds);

UPDATE _hiersql.event_kinds SET weight = coalesce($weight, weight), seen = coalesce($seen, seen) WHERE event = $event;

SELECT count(*) > 0 FROM _hiersql.event_counts WHERE event = $event;

-- name: list_interaction_loads
-- A load of interactions, oldest first.
SELECT * FROM _hiersql.loads WHERE part = 'interactions' ORDER BY load_id;

-- name: list_column_choices
-- The header signature and the explicit columns of a load of this part, oldest first.
SELECT header, columns FROM _hiersql.loads WHERE part = $part ORDER BY load_id;

-- name: record_load
-- Records a load.
INSERT INTO _hiersql.loads BY NAME
SELECT (SELECT coalesce(max(load_id), 0) + 1 FROM _hiersql.loads) AS load_id, now()::TIMESTAMP AS loaded_at, unnest($load);

-- name: record_bad_rows
-- Records the rejected rows of the latest load.
INSERT INTO _hiersql.rejected_rows
SELECT (SELECT max(load_id) FROM _hiersql.loads), line, reason, text FROM bad_rows;
