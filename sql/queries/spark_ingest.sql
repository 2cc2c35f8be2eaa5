-- Loading Parquet files, one partition of the users at a time.

-- name: read_staged_rows
-- A valid staged interaction, with its source, its file and the partition of its user, or of a guest's basket.
SELECT
    (hash(coalesce("user", basket)) % $partition_count)::INTEGER AS partition_index,
    $source_index::INTEGER AS source_index,
    $file_id::BIGINT AS file_id,
    "user",
    item,
    portion,
    time,
    event,
    label
    {{order_columns}}
FROM (FROM valid_rows() UNION ALL BY NAME FROM staged WHERE row_status = 'guest');

-- name: create_staged
-- The table `staged` for one partition's interactions, which other tasks have parsed and validated.
CREATE OR REPLACE TEMP TABLE staged (
    source_index INTEGER,
    file_id BIGINT,
    "user" VARCHAR,
    item VARCHAR,
    portion DOUBLE,
    time TIMESTAMP,
    event VARCHAR,
    label VARCHAR,
    row_status VARCHAR
);

-- name: add_order_columns
-- Extends the table `staged` for a log of orders.
ALTER TABLE staged ADD COLUMN basket VARCHAR;
ALTER TABLE staged ADD COLUMN quantity DOUBLE;
ALTER TABLE staged ADD COLUMN price DOUBLE;
ALTER TABLE staged ADD COLUMN status VARCHAR;

-- name: insert_staged
-- Inserts rows of `read_staged_rows` into a partition's table `staged`.
INSERT INTO staged BY NAME SELECT *, CASE WHEN "user" IS NULL THEN 'guest' END AS row_status FROM batch_rows;

-- name: mark_overlap
-- Marks the rows, with a time or a basket, that another file has too. Identical rows keep their maximum count in any
-- one file, as they do when the files are loaded one at a time.
UPDATE staged
SET row_status = 'duplicate'
WHERE rowid IN (
    WITH hashed AS MATERIALIZED (
        SELECT rowid AS row_index, hash("user", item, time) AS row_hash
        FROM staged
        WHERE (time IS NOT NULL OR {{has_basket}}) AND row_status IS DISTINCT FROM 'duplicate'
    ),
    collisions AS (
        SELECT row_index
        FROM hashed
        WHERE row_hash IN (SELECT row_hash FROM hashed GROUP BY row_hash HAVING count(*) > 1)
    ),
    numbered AS (
        SELECT
            rowid AS row_index,
            source_index,
            file_id,
            ("user", item, least(coalesce(portion, 1), 1), time, event {{order_columns}}) AS content,
            row_number() OVER (PARTITION BY file_id, content) AS occurrence
        FROM staged
        WHERE rowid IN (FROM collisions)
    )
    SELECT row_index
    FROM numbered
    QUALIFY row_number() OVER (PARTITION BY content, occurrence ORDER BY source_index, file_id) > 1
);

-- name: count_by_source
-- A source, with its numbers of rows in this partition that are duplicates, erased, or valid without an event kind.
SELECT
    source_index,
    count(*) FILTER (row_status = 'duplicate') AS duplicate_count,
    count(*) FILTER (row_status = 'erased') AS erased_count,
    count(*) FILTER (row_status IS NULL AND event IS NULL) AS no_event_count
FROM staged
WHERE "user" IS NOT NULL
GROUP BY source_index;

-- name: count_returns
-- A source, with its number of returns in this partition.
SELECT source_index, count(*) AS return_count FROM valid_rows() WHERE quantity < 0 GROUP BY source_index;

-- name: summarize_guest_items
-- An item that a guest of the partition bought.
SELECT DISTINCT item AS item_id FROM staged WHERE row_status = 'guest';

-- name: summarize_users
-- A user of the partition, with their number of interactions.
SELECT user_id, interactions FROM _hiersql.user_counts JOIN _hiersql.user_keys USING (user_key);

-- name: summarize_items
-- An item of the partition, with its number of interactions and its latest label.
SELECT item_id, interactions, label, nullif(labelled_at, '-infinity'::TIMESTAMP) AS time
FROM _hiersql.item_counts
JOIN _hiersql.item_keys USING (item_key);

-- name: summarize_events
-- An event kind of the partition, with its number of interactions.
FROM _hiersql.event_counts;

-- name: summarize_span
-- The one row with the partition's time range.
FROM _hiersql.log_span;

-- name: create_summaries
-- Tables that accumulate the partitions' summaries.
CREATE OR REPLACE TEMP TABLE user_summaries (user_id VARCHAR, interactions BIGINT);
CREATE OR REPLACE TEMP TABLE item_summaries (item_id VARCHAR, interactions BIGINT, label VARCHAR, time TIMESTAMP);
CREATE OR REPLACE TEMP TABLE guest_items (item_id VARCHAR);
CREATE OR REPLACE TEMP TABLE event_summaries (event VARCHAR, interactions BIGINT);
CREATE OR REPLACE TEMP TABLE time_spans (earliest TIMESTAMP, latest TIMESTAMP, untimed BIGINT);
CREATE OR REPLACE TEMP TABLE latest_times (time TIMESTAMP);

-- name: insert_summary
-- Adds one partition's summary. A user is in one partition, but an item in many, so item rows are merged each time.
INSERT INTO user_summaries FROM partition_users;
INSERT INTO guest_items FROM partition_guest_items EXCEPT FROM guest_items;
INSERT INTO event_summaries FROM partition_events;
INSERT INTO time_spans FROM partition_span;
INSERT INTO latest_times FROM partition_latest_times;

CREATE OR REPLACE TEMP TABLE item_summaries AS
SELECT
    item_id,
    sum(interactions)::BIGINT AS interactions,
    arg_max(label, (coalesce(time, '-infinity'), label)) AS label,
    max(time) AS time
FROM (FROM item_summaries UNION ALL FROM partition_items)
GROUP BY item_id;

-- name: save_summaries
-- Stores the aggregates of the external interactions, and stages the items' labels for `loads/update_labels`.
DELETE FROM _hiersql.user_counts;
INSERT INTO _hiersql.user_counts
SELECT user_key, interactions FROM user_summaries JOIN _hiersql.user_keys USING (user_id) ORDER BY user_key;

DELETE FROM _hiersql.item_counts;
INSERT INTO _hiersql.item_counts
SELECT item_key, interactions FROM item_summaries JOIN _hiersql.item_keys USING (item_id);

DELETE FROM _hiersql.event_counts;
INSERT INTO _hiersql.event_counts SELECT event, sum(interactions) FROM event_summaries GROUP BY event;

DELETE FROM _hiersql.log_span;
INSERT INTO _hiersql.log_span SELECT min(earliest), max(latest), sum(untimed) FROM time_spans;

CREATE OR REPLACE TEMP TABLE staged AS
SELECT item_id AS item, label, time, NULL::VARCHAR AS row_status FROM item_summaries;
