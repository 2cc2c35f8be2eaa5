-- Rules, caps and balance as arrays. The table `hiersql_pairs` has the rows of `list_pairs`, with their index.

-- name: read_user_attributes
-- A user of `hiersql_users`, in its order, with the values of the rules' columns of the users table.
SELECT {{attribute_values}}::VARCHAR[] AS attribute_values
FROM hiersql_users
LEFT JOIN _hiersql.user_attributes AS hiersql_attributes ON hiersql_attributes.user_id = hiersql_users.user_id
ORDER BY hiersql_users.user_index;

-- name: list_user_ids
-- A selected user, ordered by id. A key that no user has may have an id in `unknown_users`.
SELECT user_key, coalesce(user_keys.user_id, unknown_users.user_id) AS user_id
FROM selected_users
LEFT JOIN unknown_users USING (user_key)
LEFT JOIN _hiersql.user_keys USING (user_key)
ORDER BY 2;

-- name: list_attribute_users
-- A user of the users table.
SELECT user_id FROM _hiersql.user_attributes;

-- name: list_ruled_users
-- A user id that a rule names, in order.
SELECT DISTINCT ruled_user AS user_id FROM ({{rows}}) WHERE ruled_user IS NOT NULL ORDER BY 1;

-- name: find_ruled_users
-- A user of `hiersql_users` whom a rule names.
SELECT user_id
FROM hiersql_users
WHERE user_id IN (SELECT ruled_user FROM ({{rows}}) WHERE ruled_user BETWEEN $first_id AND $last_id);

-- name: list_pairs
-- A title of the target and one of its items in the catalog.
SELECT title_key, item_key FROM _hiersql.title_items($target) WHERE item_key NOT IN (FROM _hiersql.unavailable_titles);

-- name: count_groups
-- The number of distinct values in a rule's rows and in its column of the users table.
SELECT count(ruled_user)
FROM (
    SELECT ruled_user FROM ({{rows}})
    UNION
    SELECT _hiersql.to_attribute_text({{column}}) FROM _hiersql.user_attributes
);

-- name: count_group_rows
-- The number of a rule's rows for the values in $user_values, or for all values if that is NULL. It stops at $limit.
SELECT count(*)
FROM (FROM ({{rows}}) WHERE $user_values::VARCHAR[] IS NULL OR ruled_user IN (SELECT unnest($user_values::VARCHAR[])) LIMIT $limit);

-- name: read_group_rule
-- A user value of a rule, with the pairs that it matches and the boost or rank of each.
WITH hiersql_rows AS (
    SELECT * REPLACE (_hiersql.validate_rule_value(action, value) AS value)
    FROM ({{rows}})
    WHERE ruled_user IS NOT NULL
        AND ($user_values::VARCHAR[] IS NULL OR ruled_user IN (SELECT unnest($user_values::VARCHAR[])))
),
hiersql_matches AS (
    SELECT
        rule_items.ruled_user,
        hiersql_pairs.pair_index,
        if(rule_items.action = 'pin', min(rule_items.value), max(coalesce(rule_items.value, 1))) AS pair_value
    FROM _hiersql.rule_items('hiersql_rows', $target) AS rule_items
    JOIN hiersql_pairs ON hiersql_pairs.item_key = rule_items.item_key
    WHERE coalesce(rule_items.title_key = hiersql_pairs.title_key, true)
    GROUP BY rule_items.action, rule_items.ruled_user, hiersql_pairs.pair_index
)
SELECT ruled_user, list(pair_index) AS pair_indices, list(pair_value) AS pair_values
FROM hiersql_matches
WHERE pair_value IS NOT NULL
GROUP BY ruled_user;

-- name: read_user_effects
-- A user of `hiersql_users` and a pair that rules on user_id match, in order, with their multiplier and best pin.
WITH hiersql_rows AS (
    SELECT hiersql_users.user_index, user_rules.* REPLACE (_hiersql.validate_rule_value(action, value) AS value)
    FROM ({{rows}}) AS user_rules
    JOIN hiersql_users ON hiersql_users.user_id = user_rules.ruled_user
    -- Unlike the join, these bounds are pushed down into a rule's tables.
    WHERE user_rules.ruled_user BETWEEN $first_id AND $last_id
),
hiersql_matches AS (
    SELECT
        rule_items.user_index,
        hiersql_pairs.pair_index,
        rule_items.action,
        max(CASE rule_items.action WHEN 'deny' THEN 0 WHEN 'boost' THEN coalesce(rule_items.value, 1) ELSE 1 END) AS multiplier,
        min(CASE rule_items.action WHEN 'pin' THEN rule_items.value END) AS pin_rank
    FROM _hiersql.rule_items('hiersql_rows', $target) AS rule_items
    JOIN hiersql_pairs ON hiersql_pairs.item_key = rule_items.item_key
    WHERE coalesce(rule_items.title_key = hiersql_pairs.title_key, true)
    GROUP BY rule_items.user_index, hiersql_pairs.pair_index, rule_items.rule, rule_items.action
)
SELECT
    user_index,
    pair_index,
    if(count_if(action = 'allow') = $allow_count, product(multiplier), 0) AS multiplier,
    coalesce(min(pin_rank), 0)::INTEGER AS pin_rank
FROM hiersql_matches
GROUP BY user_index, pair_index
ORDER BY user_index, pair_index;

-- name: read_caps
-- A title and a capped segment that contains it.
SELECT * FROM _hiersql.capped_titles($target, $groupings::VARCHAR[], $limits::BIGINT[]);

-- name: read_group_weights
-- A selected title and one of its balance groups.
SELECT * FROM _hiersql.title_group_weights('selected_titles', $target, $grouping, $group_ids::VARCHAR[]);

-- name: list_segment_ids
-- A segment of a target.
SELECT segment_id
FROM _hiersql.segments
WHERE segment_key IN (SELECT segment_key FROM _hiersql.members WHERE target = $target);

-- name: get_first_user
-- The key of the user on whom new rules are validated.
SELECT coalesce(min(user_key), 0) FROM _hiersql.user_keys;

-- name: has_untimed_rows
-- Whether an interaction has no time.
SELECT untimed > 0 FROM _hiersql.log_span;
