-- Giving the rows of cancelled, voided, failed and refunded orders the portion 0.

-- name: apply_cancellations
-- Gives the status cancelled to each row with a time or a true flag in the role cancellation.
ALTER TABLE staged ADD COLUMN IF NOT EXISTS status VARCHAR;

UPDATE staged
SET status = 'cancelled'
WHERE NOT is_missing(cancellation)
    AND NOT regexp_full_match(
        lower(trim_whitespace(cancellation)), '0(\.0+)?|f(alse)?|no?|(0000|0001|1899|1900|1970|9999)-.*'
    );

-- name: fill_from_first_line
-- Copies the status of an order to its lines without one.
UPDATE staged
SET status = orders.status
FROM (SELECT basket, arg_min(status, rowid) AS status FROM staged WHERE status <> '' GROUP BY basket) AS orders
WHERE staged.basket = orders.basket AND coalesce(staged.status, '') = '';

-- name: find_missing
-- The one row with a staged basket that has no status, or NULL.
SELECT min(basket) FROM staged WHERE coalesce(status, '') = '';

-- name: cancel_staged
-- Sets the portion 0 and returns the row count. A return stays one, whatever its status.
ALTER TABLE staged ADD COLUMN IF NOT EXISTS portion DOUBLE;

-- A table, since DuckDB would push the pattern down to every row.
CREATE OR REPLACE TEMP TABLE distinct_statuses AS SELECT DISTINCT status FROM staged;

CREATE OR REPLACE TEMP TABLE cancelled_statuses AS
FROM distinct_statuses
WHERE regexp_full_match(
    lower(trim_whitespace(status)),
    '((wc|order|payment|fully|shipped -|checkout)[ _-]?)?('
        || 'cancel(l?ed)?|void(ed)?|failed|refund(ed)?|declined|rejected|draft|trash(ed)?|charge(d[ _-])?back'
        || if($has_amounts, '|returned', '')
        || if($is_payment_status, '|expired', '')
        || ')([ _-](by|to)[ _-].+)?'
);

UPDATE staged
SET portion = 0
WHERE rowid IN (SELECT row_index FROM valid_rows() SEMI JOIN cancelled_statuses USING (status) WHERE coalesce(quantity, 1) > 0);

-- name: is_latest_export
-- The one row that says whether no stored interaction is after $max_time.
SELECT coalesce($max_time::TIMESTAMP >= max(time), true) FROM _hiersql.interactions;

-- name: reconcile
-- The table `status_changes`: a staged row and the row of `table` that it repeats, if only one of them has the portion 0.
-- Updates the outdated one, and returns the number of updated stored rows.
CREATE OR REPLACE TEMP TABLE status_changes AS
WITH keyed_lines AS NOT MATERIALIZED (
    SELECT
        row_index, if("user" IS NULL, 0, user_key) AS user_key, item_key, least(coalesce(portion, 1), 1) AS portion,
        time, event, basket, quantity, price
    FROM (FROM valid_rows() UNION ALL BY NAME SELECT rowid AS row_index, * FROM staged WHERE row_status = 'guest') AS lines
    LEFT JOIN _hiersql.user_keys ON user_keys.user_id = lines."user"
    JOIN _hiersql.item_keys ON item_keys.item_id = lines.item
),
staged_lines AS MATERIALIZED (
    FROM keyed_lines
    SEMI JOIN (
        SELECT user_key, item_key FROM keyed_lines WHERE portion = 0
        UNION
        SELECT user_key, item_key FROM {{table}} WHERE portion = 0
    ) USING (user_key, item_key)
),
lines AS MATERIALIZED (
    SELECT
        *,
        (user_key, item_key, time, event) AS content,
        row_number() OVER (PARTITION BY is_stored, content, basket ORDER BY quantity, price, portion) AS occurrence
    FROM (
        SELECT *, false AS is_stored FROM staged_lines
        UNION ALL
        SELECT rowid, user_key, item_key, coalesce(loaded_portion, portion), time, event, basket, quantity, price, true
        FROM {{table}}
        SEMI JOIN staged_lines USING (user_key, item_key)
    )
    WHERE coalesce(quantity, 1) > 0 AND (time IS NOT NULL OR basket IS NOT NULL)
)
SELECT
    incoming.user_key,
    incoming.item_key,
    incoming.portion,
    incoming.row_index AS staged_index,
    stored.row_index AS stored_index,
    incoming.portion = 0 OR $may_restore AS is_stored_outdated
FROM (FROM lines WHERE NOT is_stored) AS incoming
JOIN (FROM lines WHERE is_stored) AS stored USING (content, occurrence)
WHERE (incoming.portion = 0) <> (stored.portion = 0)
    AND coalesce(stored.basket = incoming.basket, stored.quantity = incoming.quantity AND stored.price = incoming.price, true);

ALTER TABLE staged ADD COLUMN IF NOT EXISTS portion DOUBLE;
UPDATE staged SET portion = 0 WHERE rowid IN (SELECT staged_index FROM status_changes WHERE NOT is_stored_outdated);

-- Setting the list `returns` reinserts the row, so that `invalidation/find_appended_users` finds its user.
UPDATE {{table}} AS lines
SET portion = changes.portion, loaded_portion = NULL, returns = NULL
FROM status_changes AS changes
WHERE lines.rowid = changes.stored_index AND changes.is_stored_outdated;

-- name: merge_versions
-- An export may list an order line once for each of its statuses. Of such versions, the first purchase stays, or the
-- stored one, and the others are duplicates. A cancelled version of the same time cancels it here, and a later one in
-- `orders/match_returns`. `stored_lines` has the stored rows of the staged baskets.
CREATE OR REPLACE TEMP TABLE line_versions AS
WITH lines AS NOT MATERIALIZED (
    SELECT *, hash("user", item, basket) AS line_hash
    FROM (
        SELECT rowid AS row_index, * FROM staged WHERE coalesce(row_status, 'guest') = 'guest'
        UNION ALL BY NAME
        {{stored_lines}}
    )
    WHERE basket IS NOT NULL AND coalesce(quantity, 1) > 0
),
versions AS (
    SELECT
        row_index,
        time,
        lower(trim(status)) AS status,
        -- Tills reuse their numbers, so a guest's basket ends with its day.
        ("user", item, basket, event, quantity, price, if("user" IS NULL, time::DATE, NULL)) AS content,
        coalesce(portion = 0, false) AS is_cancelled,
        row_index IS NULL AS is_stored
    FROM lines
    WHERE line_hash IN (
        SELECT line_hash
        FROM (SELECT line_hash, time, if(row_index IS NULL, NULL, hash(status)) AS status_hash FROM lines)
        GROUP BY line_hash
        HAVING min(time) < max(time) OR min(status_hash) < max(status_hash)
    )
),
resolved AS (
    SELECT
        * REPLACE (
            is_cancelled OR (NOT is_stored AND is_overridden(
                status, list(status) FILTER (is_cancelled AND NOT is_stored) OVER same_time
            )) AS is_cancelled
        ),
        versions.is_cancelled AS was_cancelled,
        bool_or(is_stored) OVER same_time AS has_stored_time,
        -- A purchase after a cancellation is a new one.
        count(*) FILTER (versions.is_cancelled) OVER (PARTITION BY content ORDER BY time) AS cancellation_count
    FROM versions
    WINDOW same_time AS (PARTITION BY content, time)
)
SELECT
    row_index,
    is_cancelled,
    NOT is_cancelled AND status IS DISTINCT FROM first_value(status) OVER (
        PARTITION BY content, is_cancelled, cancellation_count ORDER BY has_stored_time DESC, time, is_stored, status
    ) AS is_duplicate
FROM resolved
QUALIFY NOT is_stored AND (is_duplicate OR is_cancelled <> was_cancelled);

UPDATE staged SET portion = 0 WHERE rowid IN (SELECT row_index FROM line_versions WHERE is_cancelled);
UPDATE staged SET row_status = 'duplicate' WHERE rowid IN (SELECT row_index FROM line_versions WHERE is_duplicate);

-- name: select_stored_lines
-- A stored row of a staged basket, with the columns of `staged` and no status.
SELECT
    user_id AS "user", item_id AS item, coalesce(loaded_portion, portion) AS portion, time, event, basket, quantity, price,
    NULL::VARCHAR AS status
FROM (FROM _hiersql.interactions UNION ALL BY NAME FROM _hiersql.guest_interactions)
LEFT JOIN _hiersql.user_keys USING (user_key)
JOIN _hiersql.item_keys USING (item_key)
WHERE basket IN (SELECT basket FROM staged)

-- name: create_macros
-- Whether a version of an order line is overridden by one of the same time that has one of `cancelled_statuses`.
-- A failed payment overrides only a pending one, since a retry may have succeeded.
CREATE OR REPLACE TEMP MACRO is_overridden(status, cancelled_statuses) AS
coalesce(
    len(list_filter(
        cancelled_statuses,
        lambda cancelled_status: NOT regexp_matches(lower(cancelled_status), 'failed|declined|draft')
            OR regexp_matches(lower(status), 'pending|hold|awaiting|unpaid|created|^new$')
    )) > 0,
    false
);

-- name: cancel_in_all_files
-- In a partition of external files, gives the portion 0 to each row without a basket that another file cancels.
UPDATE staged
SET portion = 0
WHERE rowid IN (
    WITH numbered AS (
        SELECT
            rowid AS row_index,
            portion,
            status,
            ("user", item, time, event, quantity, price) AS content,
            row_number() OVER (PARTITION BY file_id, content ORDER BY portion) AS occurrence
        FROM staged
        WHERE time IS NOT NULL AND basket IS NULL
    )
    SELECT row_index
    FROM numbered
    QUALIFY is_overridden(status, list(status) FILTER (portion = 0) OVER (PARTITION BY content, occurrence))
);

-- name: count_cancelled
-- The one row with the number of a partition's rows that have the portion 0, without duplicates and erased rows.
SELECT count(*) FROM staged WHERE portion = 0 AND coalesce(row_status, 'guest') = 'guest';
