-- Digests of the data.

-- name: get
-- The fingerprint of a part of the data.
SELECT fingerprint FROM _hiersql.fingerprints WHERE part = $part;

-- name: set
-- Stores the fingerprint of a part of the data. An empty part has none.
DELETE FROM _hiersql.fingerprints WHERE part = $part;
INSERT INTO _hiersql.fingerprints SELECT $part, $fingerprint WHERE $fingerprint IS NOT NULL;

-- name: digest_interactions
-- The one row with the interaction count and the sum of the row hashes, which is additive and independent of order.
-- Only distinct text goes through md5; a row's hash combines those numbers modulo the prime 2^31 - 1.
WITH user_hashes AS (
    SELECT user_key, (md5_number_lower(user_id) >> 34)::BIGINT AS hash
    FROM {{users}}
),
item_hashes AS (
    SELECT item_key, (md5_number_lower('item ' || item_id) >> 34)::BIGINT AS hash
    FROM {{items}}
),
event_hashes AS (
    SELECT event, (md5_number_lower(event) >> 34)::BIGINT AS hash
    FROM (SELECT DISTINCT event FROM {{interactions}} WHERE event IS NOT NULL)
),
row_hashes AS (
    SELECT
        (user_hashes.hash + coalesce(epoch_us(interactions.time), -1) % 2147483647)
        * (item_hashes.hash + (interactions.portion * 1e8)::BIGINT + coalesce(event_hashes.hash, 0)) % 2147483647 AS hash
    FROM {{interactions}} AS interactions
    JOIN user_hashes USING (user_key)
    JOIN item_hashes USING (item_key)
    LEFT JOIN event_hashes USING (event)
)
SELECT count(*) AS row_count, coalesce(sum(hash * hash % 2147483647), 0) AS hash_sum FROM row_hashes;

-- name: digest_table
-- The one row with a small table's row count and the sum of its row hashes.
SELECT count(*) AS row_count, coalesce(sum(md5_number_lower(to_json(digested_row)::VARCHAR) >> 16), 0) AS hash_sum
FROM {{table}} AS digested_row;
