-- Reading a partition, and merging the partitions' evaluation results.

-- name: list_users
-- A known user of partition $shard of $shards. The hash must match the one that partitions staged rows.
SELECT user_key, user_id FROM _hiersql.user_keys WHERE hash(user_id) % $shards = $shard;

-- name: read_interactions
-- An interaction of a chosen user.
SELECT * FROM _hiersql.interactions WHERE user_key IN (SELECT user_key FROM chosen_users);

-- name: read_keyed_interactions
-- An interaction of the table `keyed_interactions`, in which keys have replaced the ids.
SELECT user_key, item_key, portion, time, event FROM keyed_interactions;

-- name: create_order_rows
-- An empty table with the columns of a stored log of orders.
CREATE OR REPLACE TEMP TABLE order_rows AS FROM _hiersql.guest_interactions WHERE false;

-- name: read_order_rows
-- A row of that table.
FROM order_rows;

-- name: get_last_user_key
-- One row: the largest user key.
SELECT max(user_key) AS user_key FROM _hiersql.user_keys;

-- name: read_covered_titles
-- A title in any list of a configuration and subset, with its best rank.
SELECT config_id::INTEGER AS config_id, subset, title_key, rank::INTEGER AS rank FROM covered_titles;

-- name: read_fold_titles
-- A title with any rating, in each subset that contains it.
FROM fold_titles;

-- name: merge_first_ranks
-- A title in any list of a configuration and subset, with its best rank over all partitions.
SELECT config_id, subset, title_key, min(rank) AS rank FROM ranks GROUP BY ALL;

-- name: merge_results
-- Fills the evaluator's tables from all partitions, for `evaluator/summarize` and `evaluator/read_user_metrics`.
CREATE OR REPLACE TEMP TABLE user_scores AS SELECT * EXCLUDE (unknown_user_id) FROM partition_scores;
CREATE OR REPLACE TEMP TABLE covered_titles AS FROM ranks;
CREATE OR REPLACE TEMP TABLE fold_titles AS FROM titles;
CREATE OR REPLACE TEMP TABLE fold_users AS SELECT DISTINCT user_key, unknown_user_id FROM partition_scores;
CREATE OR REPLACE TEMP TABLE subset_users AS SELECT DISTINCT subset, user_key FROM partition_scores;
