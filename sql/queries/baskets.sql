-- Baskets, for the model `association` and the protocol `basket`.

-- name: list_non_purchase_kinds
-- An event kind whose rows are in no basket.
FROM _hiersql.non_purchase_kinds;

-- name: read_lines
-- A purchase of a chosen user, under its basket and the title that it counts for.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}})
SELECT user_key, _hiersql.hash_basket(user_key, basket, time) AS basket, title_key
FROM _hiersql.title_lines('chosen_interactions', $target, $mixed, $min_portion)
WHERE event IS NULL OR NOT list_contains($non_purchase_kinds::VARCHAR[], event);

-- name: read_guest_lines
-- The same for guests, whose browsing kinds may be absent from the interactions.
WITH guest_lines AS NOT MATERIALIZED (FROM _hiersql.filter_window('{{guests}}', $since, $before))
SELECT user_key, _hiersql.hash_basket(user_key, basket, time) AS basket, title_key
FROM _hiersql.title_lines('guest_lines', $target, $mixed, $min_portion)
WHERE (seen OR _hiersql.is_conversion(event)) AND NOT _hiersql.is_browsing(event);

-- name: draw_carts
-- An item of one basket of each chosen user, among those with several available titles from $since to $before, and
-- whether it is held out. Both draws depend only on $seed, the ids and the times.
WITH chosen_interactions AS NOT MATERIALIZED ({{chosen_interactions}}),
lines AS MATERIALIZED (
    SELECT *, concat(basket, ' ', CASE WHEN basket IS NULL THEN epoch_us(time) END) AS basket_id
    FROM _hiersql.title_lines('chosen_interactions', $target, $mixed, $min_portion)
    ANTI JOIN _hiersql.unavailable_titles USING (title_key)
    WHERE event IS NULL OR NOT list_contains($non_purchase_kinds::VARCHAR[], event)
),
drawn_baskets AS (
    SELECT user_key, basket_id, concat_ws(' ', $seed, user_id, basket_id) AS salt
    FROM lines
    JOIN _hiersql.user_keys USING (user_key)
    GROUP BY user_key, user_id, basket_id
    HAVING min(title_key) < max(title_key) AND min(item_key) < max(item_key)
    QUALIFY row_number() OVER (PARTITION BY user_key ORDER BY md5_number_lower(salt), basket_id) = 1
),
basket_items AS (
    SELECT
        user_key,
        item_key,
        row_number() OVER (PARTITION BY user_key ORDER BY md5_number_lower(salt || ' ' || item_id), item_id) AS position,
        count(*) OVER (PARTITION BY user_key) AS item_count,
        revenue
    FROM (
        SELECT
            user_key, item_key, salt,
            _hiersql.sum_amounts(_hiersql.compute_revenue(event, quantity, price)) / count(DISTINCT title_key) AS revenue
        FROM lines
        JOIN drawn_baskets USING (user_key, basket_id)
        GROUP BY user_key, item_key, salt
    )
    JOIN _hiersql.item_keys USING (item_key)
)
SELECT
    user_key,
    item_key,
    position,
    position > item_count - greatest(floor(item_count * $share), 1) AS is_held_out,
    revenue
FROM basket_items;

-- name: read_ground_truth
-- A user and a title of their held-out items. `repeated` says whether their cart has it.
WITH cart_interactions AS (
    SELECT
        user_key, item_key, 1::DOUBLE AS portion, NULL::TIMESTAMP AS time, NULL::VARCHAR AS event,
        revenue AS price, is_held_out
    FROM cart_items
),
carts AS (FROM cart_interactions WHERE NOT is_held_out),
held_out AS (FROM cart_interactions WHERE is_held_out)
FROM _hiersql.ground_truth('carts', 'held_out', $target, $mixed, $min_portion);
