-- Normalizing the arguments of the serving macros, and calling the generated ones.
--
-- A request is a table of one row, with a column arg_NAME for each argument NAME of the public macro. An argument may be
-- an unqualified column of the caller, such as `id`. To avoid capturing it, the columns that are in scope where an
-- argument is read have the prefix hiersql_ or arg_.
--
-- Binding and planning take most of a call's time, so a call binds only the logic of the arguments that it passes.
-- It cannot test their values while it is bound, since an argument may be a column. Overloads test their types instead:
-- `select_by_argument`, and the first overload of a public macro, which a call without the later parameters resolves to.

-- `top_n` as BIGINT, or an error if it is below 1.
CREATE OR REPLACE MACRO _hiersql.validate_top_n(top_n) AS
CASE WHEN top_n::BIGINT >= 1 THEN top_n::BIGINT ELSE error('hiersql: n must be at least 1.') END;

-- One name or a list of names as VARCHAR[]. It is NULL if there is none.
CREATE OR REPLACE MACRO _hiersql.to_name_list(names) AS
CASE
    WHEN ends_with(typeof(names), ']') THEN nullif(try_cast(names AS VARCHAR[]), [])
    WHEN names IS NOT NULL THEN [names::VARCHAR]
END;

-- One id or a list of ids as VARCHAR[]. Text in brackets is a list, for clients that cannot bind one.
CREATE OR REPLACE MACRO _hiersql.to_id_list(ids) AS
coalesce(try_cast(ids AS VARCHAR[]), CASE WHEN ids IS NOT NULL THEN [ids::VARCHAR] END);

-- The user of a macro that accepts it under both parameter names.
CREATE OR REPLACE MACRO _hiersql.select_user(positional_user, named_user) AS
CASE
    WHEN positional_user::VARCHAR <> named_user::VARCHAR
        THEN error('hiersql: user and user_id name different users. Pass one, and NULL for the other.')
    ELSE coalesce(positional_user::VARCHAR, named_user::VARCHAR)
END;

-- Whether `ids` contains the title, as ID, item:ID or segment:ID.
CREATE OR REPLACE MACRO _hiersql.contains_title(ids, title_kind, title_id) AS
coalesce(list_contains(ids, title_id) OR list_contains(ids, title_kind || ':' || title_id), false);

-- A row of `absent_table` if `arguments` is a list of an untyped NULL, and otherwise of `given_table`. Only that table
-- is bound. Before DuckDB 2.0 a column has no type here and matches any, so the second overload must take precedence.
CREATE OR REPLACE MACRO _hiersql.select_by_argument(
    arguments STRUCT(is_absent BOOLEAN)[], given_table, absent_table
) AS TABLE (
    FROM query_table(absent_table)
), (arguments BOOLEAN, given_table VARCHAR, absent_table) AS TABLE (
    FROM query_table(given_table)
), (arguments, given_table, absent_table) AS TABLE (
    FROM query_table(given_table)
);

-- No row: the `recent_table` of a call without `recent`.
CREATE OR REPLACE VIEW _hiersql.no_recent_items AS SELECT 0 AS item_key, 0::BIGINT AS position WHERE false;

-- An item that the argument `recent` names, with the position of that name.
CREATE OR REPLACE MACRO _hiersql.resolve_recent(recent) AS TABLE
WITH hiersql_recent_ids AS NOT MATERIALIZED (SELECT _hiersql.to_id_list(recent) AS arg_item_ids),
hiersql_recent_items AS (FROM _hiersql.resolve_item_ids('hiersql_recent_ids'))
FROM _hiersql.select_by_argument([recent], 'hiersql_recent_items', '_hiersql.no_recent_items');

-- No row: the segments of a call without `within`.
CREATE OR REPLACE VIEW _hiersql.no_segments AS SELECT 0 AS segment_key WHERE false;

-- A segment that the argument `within` names.
CREATE OR REPLACE MACRO _hiersql.resolve_within(within) AS TABLE
WITH hiersql_segment_names AS NOT MATERIALIZED (SELECT _hiersql.to_name_list(within) AS arg_within),
hiersql_named_segments AS (FROM _hiersql.resolve_segment('hiersql_segment_names'))
FROM _hiersql.select_by_argument([within], 'hiersql_named_segments', '_hiersql.no_segments');

-- The time of the recent item at `position` where only the order matters: after every stored interaction.
CREATE OR REPLACE MACRO _hiersql.get_sequence_time(position) AS TIMESTAMP '10000-01-01' + to_microseconds(position);

-- A segment of `segments_table` and a title of the target, once for each of the title's available items in it.
CREATE OR REPLACE MACRO _hiersql.titles_within(target_name, segments_table) AS TABLE
-- Materialized, since the optimizer would otherwise join the whole closure to `members` first.
WITH segment_items AS MATERIALIZED (
    SELECT closure.segment_key, closure.item_key
    FROM _hiersql.closure
    JOIN query_table(segments_table) AS selected_segments ON selected_segments.segment_key = closure.segment_key
)
SELECT segment_items.segment_key, coalesce(members.segment_key, segment_items.item_key) AS title_key
FROM segment_items
LEFT JOIN _hiersql.unavailable_titles ON unavailable_titles.title_key = segment_items.item_key
LEFT JOIN _hiersql.members ON members.item_key = segment_items.item_key AND members.target = target_name
WHERE unavailable_titles.title_key IS NULL;

-- The cosine of two vectors, or NULL if either is 0.
CREATE OR REPLACE MACRO _hiersql.cosine(left_vector, right_vector) AS
list_dot_product(left_vector, right_vector)
    / nullif(sqrt(list_dot_product(left_vector, left_vector) * list_dot_product(right_vector, right_vector)), 0);

-- A rank in a user's recommendations, from the generated macro `macro_name`. The caller defines the request.
CREATE OR REPLACE MACRO _hiersql.recommend_user(macro_name, recommender, "user") AS TABLE
WITH hiersql_user_rules AS (FROM _hiersql.read_user_rules(_hiersql.get_recommender_key(recommender), "user"))
FROM (
    SELECT "user"::VARCHAR, *
    FROM query(
        _hiersql.build_macro_call(macro_name, _hiersql.get_recommender_key(recommender))
    ) AS hiersql_list(hiersql_1, hiersql_2, hiersql_3, hiersql_4, hiersql_5, hiersql_6)
) AS hiersql_list(user_id, rank, kind, id, label, score, source)
ORDER BY hiersql_list.rank;

-- A rank in the recommendations for the history `item_ids`, from the generated macro `macro_name`.
CREATE OR REPLACE MACRO _hiersql.recommend_history(
    macro_name, recommender, item_ids, n, within, exclude, "user", user_attributes
) AS TABLE
WITH hiersql_request AS NOT MATERIALIZED (
    SELECT
        "user"::VARCHAR AS arg_user,
        user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
        _hiersql.to_id_list(item_ids) AS arg_item_ids,
        _hiersql.validate_top_n(n) AS arg_n,
        _hiersql.to_name_list(within) AS arg_within,
        _hiersql.to_id_list(exclude) AS arg_exclude
),
hiersql_user_rules AS (FROM _hiersql.read_user_rules(_hiersql.get_recommender_key(recommender), "user")),
hiersql_recent AS (FROM _hiersql.resolve_item_ids('hiersql_request')),
hiersql_segments AS (FROM _hiersql.resolve_within(within))
FROM query(_hiersql.build_macro_call(macro_name, _hiersql.get_recommender_key(recommender))) AS hiersql_list
ORDER BY hiersql_list.rank;

-- A title that is similar to the title `id`, from the generated macro `macro_name` unless `target` is given.
CREATE OR REPLACE MACRO _hiersql.rank_similar_titles(
    macro_name, recommender, id, n, kind, target, within, exclude, "user", user_attributes
) AS TABLE
WITH hiersql_request AS NOT MATERIALIZED (
    SELECT
        "user"::VARCHAR AS arg_user,
        user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
        id::VARCHAR AS arg_id,
        kind::VARCHAR AS arg_kind,
        target::VARCHAR AS arg_target,
        _hiersql.validate_top_n(n) AS arg_n,
        _hiersql.to_name_list(within) AS arg_within,
        _hiersql.to_id_list(exclude) AS arg_exclude
),
hiersql_user_rules AS (FROM _hiersql.read_user_rules(_hiersql.get_recommender_key(recommender), "user")),
hiersql_segments AS (FROM _hiersql.resolve_within(within))
SELECT hiersql_list.rank, hiersql_list.kind, hiersql_list.id, hiersql_list.label, hiersql_list.score, hiersql_list.source
FROM query(_hiersql.build_macro_call(
    CASE WHEN target IS NULL THEN macro_name ELSE 'similar_to_aggregated' END,
    _hiersql.get_recommender_key(recommender)
)) AS hiersql_list, hiersql_request
WHERE hiersql_list.rank <= hiersql_request.arg_n
ORDER BY hiersql_list.rank;
