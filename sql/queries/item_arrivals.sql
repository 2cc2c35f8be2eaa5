-- Recording which load added an item.

-- name: get_first_unrecorded_key
-- One row: the smallest item key without an arrival. It is NULL if there is none, or if no hierarchy is ordered.
SELECT min(item_key)
FROM _hiersql.item_keys
WHERE item_key > (SELECT coalesce(max(last_item_key), 0) FROM _hiersql.item_arrivals)
    AND EXISTS (FROM _hiersql.hierarchies WHERE ordered);

-- name: insert
-- Records the arrival of the items from $first_item_key on. An isolated latest time counts unless it is in the future.
INSERT INTO _hiersql.item_arrivals
SELECT
    $first_item_key,
    (SELECT max(item_key) FROM _hiersql.item_keys),
    CASE WHEN latest <= make_timestamp(epoch_us(now())) THEN latest ELSE (SELECT time FROM _hiersql.reference_time) END
FROM _hiersql.log_span;
