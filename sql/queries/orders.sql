-- Staging and storing baskets, quantities, prices and returns.

-- name: clear_missing_baskets
-- Removes the basket ids that mark a missing value.
UPDATE staged SET basket = NULL WHERE basket IN (SELECT normalized_id FROM basket_id_variants WHERE is_missing(normalized_id));

-- name: confirm_decimal_points
-- Keeps the fast path's value of 1.299, unless the column has decimal commas and no certain decimal point.
UPDATE staged
SET {{text_column}} = NULL
WHERE {{role}} IS NOT NULL AND isfinite({{role}}) AND {{text_column}} IS NOT NULL AND (
    SELECT
        NOT bool_or(regexp_matches({{text_column}}, '\d,\d\d?(\D*)$'))
        OR bool_or({{text_column}} IS NULL AND {{role}} <> floor({{role}})) IS TRUE
    FROM staged
);

-- name: remove_currencies
-- Removes a currency's symbol or code from the amounts that the fast path left as text.
UPDATE staged
SET {{text_column}} = amounts.amount
FROM (
    SELECT
        field,
        if(
            lower(trim_whitespace(field)) = 'free',
            '0',
            regexp_replace(field, '[\s\x{A0}]*([A-Z]{0,2}\p{Sc}|\b[A-Z]{3}\b|zł|Kč|\bkr\.?|\bRs\.?|円|元)[\s\x{A0}]*', '')
        ) AS amount
    FROM (SELECT DISTINCT {{text_column}} AS field FROM staged WHERE {{text_column}} IS NOT NULL)
    -- Any other text stays unreadable, and does not become a missing value.
    WHERE regexp_matches(amount, '\d')
) AS amounts
WHERE staged.{{text_column}} = amounts.field;

-- name: divide_revenue
-- Sets the unit price from the line total.
UPDATE staged SET price = round(revenue / coalesce(nullif(abs(quantity), 0), 1), 12);

-- name: normalize_refunds
-- Turns a negative price into a negative quantity.
UPDATE staged SET quantity = -abs(coalesce(quantity, 1)), price = -price WHERE price < 0;

-- name: normalize_refund_events
-- Gives a negative quantity to the rows whose event kind is named like a return. Trackers log those with positive ones.
-- Without amounts, the kind `return` may be a library's, which does not cancel the loan.
ALTER TABLE staged ADD COLUMN IF NOT EXISTS quantity DOUBLE;

UPDATE staged
SET quantity = -abs(coalesce(quantity, 1))
WHERE regexp_full_match(
        lower(event), '((order|purchase|item|product)[ _-]?)?(refund|return|cancel)(s|ed|led|lation)?([ _-]?(order|item))?'
    )
    AND ($has_amounts OR NOT contains(lower(event), 'return'));

-- name: mark_large_amounts
-- Rejects the rows with an amount whose sums could overflow.
UPDATE staged
SET row_status = concat('the ', $role_name, ' ', {{role}}, ' is above the limit of 10^12')
WHERE abs({{role}}) > 1e12 AND row_status IS NULL;

-- name: mark_anonymous
-- Sets the status of the rows without a user and a basket.
UPDATE staged SET row_status = 'anonymous' WHERE "user" IS NULL AND basket IS NULL AND row_status IS NULL;

-- name: list_roles
-- An order role of the log.
SELECT role FROM _hiersql.order_roles;

-- name: add_roles
-- Records the order roles of a source.
INSERT INTO _hiersql.order_roles SELECT unnest($roles::VARCHAR[]) EXCEPT FROM _hiersql.order_roles;

-- name: enable_macros
-- Replaces the two macros whose installed definitions ignore the order columns.
CREATE OR REPLACE MACRO _hiersql.apply_returns(interactions_table) AS TABLE
FROM _hiersql.subtract_returns(interactions_table);

CREATE OR REPLACE MACRO _hiersql.rate_interactions(
    interactions_table, target_name, mixed, aggregation, c, max_val, min_portion
) AS TABLE
FROM _hiersql.compute_weighted_ratings(interactions_table, target_name, mixed, aggregation, c, max_val, min_portion);

-- name: add_columns
-- Only a log of orders gets these columns, since storing a NULL costs nearly as much as storing a value.
-- A return has a negative quantity. It has the portion 0, as do a quantity of 0 and a fully returned purchase, so
-- queries about the present need none of these columns. `loaded_portion` then has the portion of the source.
-- `returns` has the quantity that remains of a purchase after each of its returns, oldest first.
ALTER TABLE _hiersql.interactions ADD COLUMN basket VARCHAR;
ALTER TABLE _hiersql.interactions ADD COLUMN quantity DOUBLE;
ALTER TABLE _hiersql.interactions ADD COLUMN price DOUBLE;
ALTER TABLE _hiersql.interactions ADD COLUMN loaded_portion DOUBLE;
ALTER TABLE _hiersql.interactions ADD COLUMN returns STRUCT(time TIMESTAMP, net_quantity DOUBLE)[];

-- name: key_guests
-- The table `keyed_guests`: a staged row of a guest, with the columns of `keyed_interactions`.
CREATE OR REPLACE TEMP TABLE keyed_guests AS
SELECT 0 AS user_key, item_key, least(coalesce(portion, 1), 1) AS portion, time, event, basket, quantity, price
FROM (FROM staged WHERE row_status = 'guest' UNION ALL BY NAME FROM valid_rows() WHERE false) AS guests
JOIN _hiersql.item_keys ON item_keys.item_id = guests.item;

-- name: select_loaded_rows
-- A row of `table` as it was loaded, with the columns of `keyed_interactions`.
SELECT user_key, item_key, coalesce(loaded_portion, portion) AS portion, time, event, basket, quantity, price
FROM {{table}}

-- name: select_digest_rows
-- A row of `rows` for `fingerprints/digest_interactions`. Its order columns are folded into the hashed ones, which
-- stay unchanged if those are NULL. The basket adds 28 bits, which the product of the hashes has room for.
SELECT
    user_key,
    item_key,
    portion
        + abs(coalesce((quantity + 0.5) * pi(), 0) + coalesce((price + 0.5) * sqrt(2), 0)) % 1
        + coalesce((md5_number_lower(basket) >> 36) / 1e8, 0) AS portion,
    time,
    event
FROM {{rows}}

-- name: profile_rows
-- The one row with the time range of `rows`, and their numbers of missing times and of returns.
SELECT
    min(time) AS min_time,
    max(time) AS max_time,
    count(*) - count(time) AS untimed_count,
    count(*) FILTER (quantity < 0) AS return_count
FROM {{rows}};

-- name: drop_overlap
-- The multiset difference of `rows` and `stored_rows`. Of the remainder, a row also matches a stored one that
-- differs only where either has no order value, since an export may have gained a column.
CREATE OR REPLACE TEMP TABLE rows_to_insert AS
WITH stored_rows AS MATERIALIZED (
    FROM ({{stored_rows}}) WHERE time BETWEEN $min_time AND $max_time
    UNION ALL
    FROM ({{stored_rows}}) WHERE $untimed_count > 0 AND time IS NULL
),
unmatched_rows AS MATERIALIZED (
    SELECT
        *,
        (user_key, item_key, portion, time, event, coalesce(quantity < 0, false)) AS content,
        row_number() OVER (PARTITION BY is_stored, content ORDER BY basket, quantity, price) AS occurrence
    FROM (
        SELECT *, false AS is_stored FROM (FROM {{rows}} EXCEPT ALL FROM stored_rows)
        UNION ALL
        SELECT *, true FROM (FROM stored_rows EXCEPT ALL FROM {{rows}})
    )
)
SELECT incoming.* EXCLUDE (is_stored, content, occurrence)
FROM (FROM unmatched_rows WHERE NOT is_stored) AS incoming
ANTI JOIN (FROM unmatched_rows WHERE is_stored) AS stored
    ON stored.content = incoming.content
    AND stored.occurrence = incoming.occurrence
    AND coalesce(stored.basket = incoming.basket, true)
    AND coalesce(stored.quantity = incoming.quantity, true)
    AND coalesce(stored.price = incoming.price, true);

-- name: drop_stored_baskets
-- The rows of a source without times, less the stored lines of their baskets. Nothing identifies a row without a basket.
CREATE OR REPLACE TEMP TABLE rows_to_insert AS
FROM {{rows}} EXCEPT ALL FROM ({{stored_rows}}) WHERE time IS NULL AND basket IN (SELECT basket FROM {{rows}});

-- name: insert_rows
-- Inserts keyed rows, sorted by user. A view or a click is no less one for its quantity of 0.
INSERT INTO {{table}} BY NAME
SELECT * EXCLUDE (is_void) REPLACE (if(is_void, 0, portion) AS portion), if(is_void, portion, NULL) AS loaded_portion
FROM (SELECT *, quantity < 0 OR (quantity = 0 AND NOT _hiersql.is_browsing(event)) AS is_void FROM {{rows}})
ORDER BY user_key;

-- name: match_returns
-- Sets `returns` for the purchases in `table` of each user and item of `rows` that has a return.
-- A return takes its units from the purchases of its own basket or, if there are none, from the user's latest earlier
-- ones. So purchases form a stack: one holds the units between the balances before and after it.
-- The first two steps are tables, since DuckDB would otherwise hash and filter the whole log.
CREATE OR REPLACE TEMP TABLE returned_items AS
SELECT DISTINCT user_key, item_key
FROM {{table}}
SEMI JOIN {{rows}} AS new_rows USING (user_key, item_key)
WHERE portion = 0 OR loaded_portion IS NOT NULL;

CREATE OR REPLACE TEMP TABLE returned_lines AS
SELECT rowid AS row_id, * FROM {{table}} SEMI JOIN returned_items USING (user_key, item_key);

CREATE OR REPLACE TEMP TABLE matched_purchases AS
WITH stored_lines AS (
    SELECT
        row_id, user_key, item_key, time, basket, price, coalesce(quantity, 1)::DECIMAL(38, 6) AS units,
        units > 0 AND coalesce(loaded_portion, portion) = 0 AS is_cancelled
    FROM returned_lines
    WHERE (quantity < 0 OR event IS DISTINCT FROM 'low_rating')
        AND coalesce(abs(quantity) >= 5e-7, true)
        AND NOT _hiersql.is_browsing(event)
),
-- A cancelled row after a purchase of its basket is the return of that purchase.
lines AS (
    SELECT * REPLACE (if(is_refund, -units, units) AS units, is_cancelled AND NOT is_refund AS is_cancelled)
    FROM (
        SELECT
            *,
            coalesce(
                is_cancelled AND basket IS NOT NULL AND 'status' IN (FROM _hiersql.order_roles)
                    AND time > min(time) FILTER (units > 0 AND NOT is_cancelled) OVER (PARTITION BY user_key, item_key, basket),
                false
            ) AS is_refund
        FROM stored_lines
    )
),
stacked_lines AS (
    SELECT *, CASE WHEN min(units) OVER same_basket < 0 AND max(units) OVER same_basket > 0 THEN basket END AS stack
    FROM lines
    WINDOW same_basket AS (PARTITION BY user_key, item_key, basket)
),
balances AS MATERIALIZED (
    SELECT *, row_number() OVER by_time AS position, sum(units) OVER by_time AS balance
    FROM stacked_lines
    -- Guests are many people, so only a basket links their return to a purchase.
    -- A cancelled purchase only keeps the returns of its basket from taking the units of other baskets.
    WHERE (user_key > 0 OR stack IS NOT NULL) AND NOT is_cancelled
    WINDOW by_time AS (
        PARTITION BY user_key, item_key, stack
        ORDER BY coalesce(time, if(units > 0, '-infinity', 'infinity')::TIMESTAMP), units < 0, basket, units, price, row_id
        ROWS UNBOUNDED PRECEDING
    )
),
steps AS (
    SELECT
        purchase.row_id,
        refund.position,
        refund.time,
        greatest(refund.balance - (purchase.balance - purchase.units), 0)::DOUBLE AS net_quantity
    FROM (FROM balances WHERE units > 0) AS purchase
    JOIN (FROM balances WHERE units < 0) AS refund
        ON refund.user_key = purchase.user_key
        AND refund.item_key = purchase.item_key
        AND refund.stack IS NOT DISTINCT FROM purchase.stack
        AND refund.position > purchase.position
        AND refund.balance < purchase.balance
    QUALIFY net_quantity < coalesce(min(net_quantity) OVER (
        PARTITION BY purchase.row_id ORDER BY refund.position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), 'infinity')
),
step_lists AS (
    SELECT row_id, list({'time': time, 'net_quantity': net_quantity} ORDER BY position) AS returns FROM steps GROUP BY row_id
)
SELECT row_id, step_lists.returns FROM balances LEFT JOIN step_lists USING (row_id) WHERE units > 0;

UPDATE {{table}} AS lines
SET
    portion = if(matched.returns[-1].net_quantity = 0, 0, coalesce(lines.loaded_portion, lines.portion)),
    loaded_portion = if(matched.returns IS NULL, NULL, coalesce(lines.loaded_portion, lines.portion)),
    returns = matched.returns
FROM matched_purchases AS matched
WHERE lines.rowid = matched.row_id AND lines.returns IS DISTINCT FROM matched.returns;
