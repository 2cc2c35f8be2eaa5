-- Given test sets.

-- name: read_net_rows
-- A row of `test_rows`. It has the portion 0 if it is a dislike, which the warehouse may have no event kind for, or if
-- returns and the cancelled rows of its basket leave none of the user's units of its item.
WITH basket_lines AS (
    SELECT
        "user",
        item,
        event,
        if(event = $dislike_event, 0, coalesce(portion, 1)) AS loaded_portion,
        coalesce(quantity, 1) AS units,
        _hiersql.is_browsing(event) AS is_browsing,
        basket IS NOT NULL AND bool_or(portion = 0) OVER (PARTITION BY "user", item, basket) IS TRUE AS is_cancelled
    FROM test_rows
),
net_lines AS (
    SELECT
        *,
        sum(units) FILTER (loaded_portion > 0 AND NOT (is_browsing OR is_cancelled)) OVER (PARTITION BY "user", item) AS net_units
    FROM basket_lines
)
SELECT "user", item, if(is_browsing OR (units > 0 AND net_units > 0 AND NOT is_cancelled), loaded_portion, 0)::DOUBLE AS portion, event
FROM net_lines
ORDER BY "user", item;
