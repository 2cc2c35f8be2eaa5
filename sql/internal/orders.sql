-- Returns, and purchases net of them.

-- Whether an event kind is named like a purchase or a playback.
CREATE OR REPLACE MACRO _hiersql.is_conversion(event) AS
regexp_matches(lower(event), 'purchas|^(buy|bought|order|transaction|sale|sold|paid|rent|listen)|(^|[ _-])(play(back)?|watch|stream)(ed|[ _-]start(ed)?)?$');

-- Whether an event kind is named like a step before a purchase, or a reaction. Shops log those with prices too.
CREATE OR REPLACE MACRO _hiersql.is_browsing(event) AS
coalesce(
    regexp_matches(
        lower(event),
        'view|click|cart|add.*basket|wish|^fav|^pv$|impression|search|visit|detail|^select|(begin|start|init).*checkout'
            || '|checkout.?(start|step)|(payment|shipping).?info|(^|[ _-])(like|share|comment|follow|bookmark)(e?d)?$'
    ) AND NOT regexp_matches(lower(event), 'per.?view|click.*collect'),
    false
);

-- An event kind that is no purchase. Browsing is one unless the log shows that it has actual purchases or playbacks:
-- in a streaming log of `view` and `like`, a view is the consumption.
CREATE OR REPLACE VIEW _hiersql.non_purchase_kinds AS
WITH logged_kinds AS MATERIALIZED (
    SELECT
        event,
        event_counts.interactions,
        -- `seen` may be off only to let lists repeat a purchase.
        coalesce(event_kinds.weight = 0 OR NOT (event_kinds.seen OR _hiersql.is_conversion(event)), false) AS is_excluded,
        _hiersql.is_browsing(event) AS is_browsing
    FROM _hiersql.event_counts
    LEFT JOIN _hiersql.event_kinds USING (event)
),
evidence AS (
    SELECT
        bool_or(
            NOT (is_excluded OR is_browsing) AND (_hiersql.is_conversion(event) OR log_totals.has_orders)
        ) AS has_purchase_kind,
        -- Rows without a kind are purchases or playbacks, unless they may be star ratings.
        sum(interactions) < max(log_totals.row_count)
            AND bool_and(event <> 'low_rating' OR log_totals.has_orders) AS has_unnamed_purchases
    FROM logged_kinds
    CROSS JOIN (
        SELECT
            -- The fingerprint starts with the row count, also of an external log.
            max(split_part(fingerprint, ':', 1))::BIGINT AS row_count,
            EXISTS (FROM _hiersql.order_roles WHERE role <> 'quantity') AS has_orders
        FROM _hiersql.fingerprints
        WHERE part = 'interactions'
    ) AS log_totals
)
SELECT event
FROM logged_kinds, evidence
WHERE is_excluded OR (is_browsing AND (has_purchase_kind OR has_unnamed_purchases));

-- A sum of quantities or money that does not depend on the order of summation.
CREATE OR REPLACE MACRO _hiersql.sum_amounts(amount) AS sum((amount)::DECIMAL(38, 6))::DOUBLE;

-- The total of an order line. NULL without a price.
CREATE OR REPLACE MACRO _hiersql.compute_revenue(event, quantity, price) AS
CASE WHEN price IS NOT NULL AND NOT _hiersql.is_browsing(event) THEN round(coalesce(quantity, 1) * price, 6) END;

-- `subtract_returns` for a log without orders, at no cost. In a log of orders, `orders/enable_macros` replaces it.
CREATE OR REPLACE MACRO _hiersql.apply_returns(interactions_table) AS TABLE
SELECT user_key, item_key, portion, time, event, NULL::VARCHAR AS basket, NULL::DOUBLE AS quantity, NULL::DOUBLE AS price
FROM query_table(interactions_table);

-- The same for `compute_weighted_ratings`.
CREATE OR REPLACE MACRO _hiersql.rate_interactions(
    interactions_table, target_name, mixed, aggregation, c, max_val, min_portion
) AS TABLE
FROM _hiersql.compute_ratings(interactions_table, target_name, mixed, aggregation, c, max_val, min_portion);

-- The portion of a stored row at the time `as_of`. Only the last of its `returns` can have left no units.
CREATE OR REPLACE MACRO _hiersql.get_portion_as_of(portion, loaded_portion, returns, as_of) AS
CASE WHEN returns[-1]['time'] >= as_of THEN loaded_portion ELSE portion END;

-- An interaction, net of the returns before the time in its column `as_of`, or of all if that is NULL.
-- The order columns are NULL if the table lacks them.
CREATE OR REPLACE MACRO _hiersql.subtract_returns(interactions_table) AS TABLE
SELECT
    lines.user_key,
    lines.item_key,
    _hiersql.get_portion_as_of(lines.portion, lines.loaded_portion, lines.returns, lines.as_of) AS portion,
    lines.time,
    lines.event,
    lines.basket,
    coalesce(lines.net_quantity, lines.quantity) AS quantity,
    lines.price
FROM (
    SELECT
        *,
        list_filter(returns, lambda step: coalesce(step['time'] < as_of, true))[-1]['net_quantity'] AS net_quantity
    FROM (
        FROM query_table(interactions_table)
        UNION ALL BY NAME
        SELECT basket, quantity, price, loaded_portion, returns FROM _hiersql.guest_interactions WHERE false
    )
) AS lines;

-- `title_events`, with all columns of the table.
CREATE OR REPLACE MACRO _hiersql.title_lines(interactions_table, target_name, mixed, min_portion) AS TABLE
SELECT qualified.*, coalesce(members.segment_key, qualified.item_key) AS title_key
FROM _hiersql.qualify(interactions_table, min_portion) AS qualified
LEFT JOIN (FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key)
WHERE members.segment_key IS NOT NULL OR mixed;

-- A purchase with since <= time < before, net of the returns before `before`. A NULL bound is open.
-- Without a quantity, a row is one unit.
CREATE OR REPLACE MACRO _hiersql.net_purchases(interactions_table, since, before) AS TABLE
WITH net_lines AS NOT MATERIALIZED (FROM _hiersql.filter_window(interactions_table, since, before))
SELECT
    qualified.user_key,
    qualified.item_key,
    qualified.time,
    qualified.basket,
    coalesce(qualified.quantity, 1) AS quantity,
    _hiersql.compute_revenue(qualified.event, qualified.quantity, qualified.price) AS revenue
FROM _hiersql.qualify('net_lines', (SELECT min_portion FROM _hiersql.targets WHERE target = 'items')) AS qualified
ANTI JOIN _hiersql.non_purchase_kinds ON non_purchase_kinds.event = qualified.event;

-- A purchase, net of all returns.
CREATE OR REPLACE VIEW _hiersql.purchases AS FROM _hiersql.net_purchases('_hiersql.interactions', NULL, NULL);

-- The number that identifies a basket among those of one user. Without a basket id, a basket is the rows of one time.
-- Guests share the user_key 0, and tills reuse their numbers, so a guest's basket ends with its day.
CREATE OR REPLACE MACRO _hiersql.hash_basket(user_key, basket, time) AS
hash(basket, CASE WHEN basket IS NULL THEN time WHEN user_key = 0 THEN time::DATE::TIMESTAMP END);
