-- Rules, caps and balance. A `rules_table` has the columns of `normalize_rows` in queries/rules.sql.

-- Whether a rule may return this boost or rank. NULL has no effect. NaN is greater than every number.
CREATE OR REPLACE MACRO _hiersql.is_valid_rule_value(rule_action, rule_value) AS
coalesce(
    CASE rule_action
        WHEN 'pin' THEN rule_value BETWEEN 1 AND 1e6 AND rule_value = floor(rule_value)
        ELSE rule_value BETWEEN 0 AND 1e6
    END,
    true
);

-- The boost or rank of a rule row, or an error if it is invalid.
CREATE OR REPLACE MACRO _hiersql.validate_rule_value(rule_action, rule_value) AS
CASE
    WHEN _hiersql.is_valid_rule_value(rule_action, rule_value) THEN rule_value
    WHEN rule_action = 'pin'
        THEN error('hiersql: A rule gives the rank ' || rule_value || '. Keep it an integer from 1 to 1,000,000.')
    ELSE error('hiersql: A rule gives the boost ' || rule_value || '. Keep it from 0 to 1,000,000.')
END;

-- A user's attribute as the text by which rules compare it. 7.0 becomes 7, since a data frame turns an integer column
-- with a missing value into floats. hiersql/ranking/constraint_index.py does the same for a request in Python.
CREATE OR REPLACE MACRO _hiersql.to_attribute_text(attribute) AS
CASE
    WHEN NOT contains(typeof(attribute), 'INT') AND contains(attribute::VARCHAR, '.0')
        THEN regexp_replace(attribute::VARCHAR, '^(-?\d+)\.0+$', '\1')
    ELSE attribute::VARCHAR
END;

-- A rule row, once for each item that it matches. A segment that is a title of the target takes precedence over
-- equal ids of other hierarchies, and sets title_key: it matches its items only as part of that title.
CREATE OR REPLACE MACRO _hiersql.rule_items(rules_table, target_name) AS TABLE
WITH input_rules AS MATERIALIZED (FROM query_table(rules_table)),
target_segments AS (
    SELECT segments.*
    FROM _hiersql.segments
    WHERE segments.segment_key IN (SELECT members.segment_key FROM _hiersql.members WHERE members.target = target_name)
)
SELECT input_rules.*, item_keys.item_key, NULL::INTEGER AS title_key
FROM input_rules
JOIN _hiersql.item_keys ON item_keys.item_id = input_rules.id
WHERE coalesce(input_rules.kind, 'item') = 'item'
UNION ALL
SELECT input_rules.*, closure.item_key, target_segments.segment_key
FROM input_rules
JOIN _hiersql.segments ON segments.segment_id = input_rules.id
LEFT JOIN target_segments
    ON target_segments.segment_id = segments.segment_id
    AND target_segments.hierarchy = coalesce(input_rules.hierarchy, target_segments.hierarchy)
JOIN _hiersql.closure ON closure.segment_key = segments.segment_key
WHERE coalesce(input_rules.kind, 'segment') = 'segment'
    AND segments.hierarchy = coalesce(input_rules.hierarchy, segments.hierarchy)
    AND segments.segment_key = coalesce(target_segments.segment_key, segments.segment_key);

-- A row of the warehouse rules, or of the views that `hiersql_query` appends, that names the user. DuckDB pushes a
-- constant user into each rule's query. An argument may be a column of the caller, so the columns in scope have a prefix.
CREATE OR REPLACE MACRO _hiersql.filter_user_rules(hiersql_query, hiersql_user_id) AS TABLE
FROM (
    FROM query('FROM _hiersql_rules.user_rules_0' || hiersql_query) AS hiersql_rule(
        hiersql_1, hiersql_2, hiersql_3, hiersql_user, hiersql_4, hiersql_5, hiersql_6, hiersql_7
    )
    WHERE hiersql_user = hiersql_user_id::VARCHAR
) AS hiersql_rule(rule, action, user_column, ruled_user, kind, id, hierarchy, value);

-- A rule row that names the user, from the rules of the warehouse and of the recommender.
CREATE OR REPLACE MACRO _hiersql.read_user_rules(hiersql_key, hiersql_user_id) AS TABLE
FROM _hiersql.filter_user_rules(' UNION ALL FROM _hiersql_rules.user_rules_' || hiersql_key, hiersql_user_id);

-- An item of `items_table` that is in the catalog and that the warehouse rules allow.
-- templates/allowed_items.sql.j2 replaces it if there are any, and renders one for each recommender's key.
CREATE OR REPLACE MACRO _hiersql.allowed_items_0(request_table, user_rules_table, items_table) AS TABLE
SELECT DISTINCT input_items.item_key
FROM query_table(items_table) AS input_items
WHERE input_items.item_key NOT IN (FROM _hiersql.unavailable_titles);

-- `pattern` once for each recommender whose rules apply, or once for the key 0, with # replaced by the key.
CREATE OR REPLACE MACRO _hiersql.repeat_for_recommenders(recommender_or_target, pattern, separator) AS
coalesce(
    list_aggregate(
        list_transform(
            _hiersql.get_applicable_keys(recommender_or_target),
            lambda hiersql_key: replace(pattern, '#', hiersql_key::VARCHAR)
        ),
        'string_agg',
        separator
    ),
    replace(pattern, '#', '0')
);

-- An item of `items_table` that is in the catalog, and is allowed by the warehouse rules and by those of the
-- recommender, or of every recommender of the target. `request_table` has arg_user and arg_user_attributes.
CREATE OR REPLACE MACRO _hiersql.filter_allowed_items(
    recommender_or_target, hiersql_user_id, request_table, items_table
) AS TABLE
WITH hiersql_rule_rows AS (
    FROM _hiersql.filter_user_rules(
        _hiersql.repeat_for_recommenders(recommender_or_target, ' UNION ALL FROM _hiersql_rules.user_rules_#', ''),
        hiersql_user_id
    )
),
hiersql_rule_request AS NOT MATERIALIZED (FROM query_table(request_table)),
hiersql_rule_items AS NOT MATERIALIZED (FROM query_table(items_table))
FROM query(_hiersql.repeat_for_recommenders(
    recommender_or_target,
    'FROM _hiersql.allowed_items_#(''hiersql_rule_request'', ''hiersql_rule_rows'', ''hiersql_rule_items'')',
    ' INTERSECT '
));

-- A title of the target and a capped segment that contains it. `limits` has the cap of each of `groupings`.
CREATE OR REPLACE MACRO _hiersql.capped_titles(target_name, groupings, limits) AS TABLE
SELECT
    title_items.title_key,
    members.segment_key,
    min(limits[list_position(groupings, members.target)])::BIGINT AS max_count
FROM _hiersql.title_items(target_name) AS title_items
JOIN _hiersql.members ON members.item_key = title_items.item_key
WHERE list_contains(groupings, members.target)
GROUP BY title_items.title_key, members.segment_key;

-- A title of `titles_table` and one of its balance groups. A title's weights divide the fixed-point scale 720,720.
-- The groups are the kinds or a grouping's segments, restricted to `group_ids` unless that is NULL.
CREATE OR REPLACE MACRO _hiersql.title_group_weights(titles_table, target_name, grouping_name, group_ids) AS TABLE
WITH all_groups AS (
    SELECT titles.title_key, CASE WHEN titles.title_key < 0 THEN 'segment' ELSE 'item' END AS group_id
    FROM query_table(titles_table) AS titles
    WHERE grouping_name = 'kind'
    UNION
    SELECT title_groups.title_key, segments.segment_id
    FROM _hiersql.title_groups(target_name, grouping_name) AS title_groups
    JOIN _hiersql.segments ON segments.segment_key = title_groups.segment_key
    WHERE grouping_name <> 'kind'
)
SELECT
    titles.title_key,
    coalesce(selected_groups.group_id, '') AS group_id,
    720720 // count(*) OVER (PARTITION BY titles.title_key) AS weight
FROM query_table(titles_table) AS titles
LEFT JOIN (
    SELECT * FROM all_groups WHERE coalesce(list_contains(group_ids, all_groups.group_id), true)
) AS selected_groups ON selected_groups.title_key = titles.title_key;
