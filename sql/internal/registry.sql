-- How a public macro selects a recommender's generated macro while its query is bound.

-- The empty registry: three parallel lists, which bind faster than a list of structs.
-- templates/registry.sql.j2 replaces them whenever a recommender is stored or dropped.
CREATE OR REPLACE MACRO _hiersql.recommender_names() AS []::VARCHAR[];

-- The target of each recommender.
CREATE OR REPLACE MACRO _hiersql.recommender_targets() AS []::VARCHAR[];

-- The key of each recommender.
CREATE OR REPLACE MACRO _hiersql.recommender_keys() AS []::INTEGER[];

-- The key of the first recommender of the target `items`, or 0.
CREATE OR REPLACE MACRO _hiersql.first_item_recommender_key() AS 0;

-- A recommender's index in the registry, or NULL. It avoids lambdas, since every live call binds it.
CREATE OR REPLACE MACRO _hiersql.find_recommender(recommender_name) AS
list_position(_hiersql.recommender_names(), recommender_name::VARCHAR);

-- A recommender's index in the registry, or an error for an unknown name.
CREATE OR REPLACE MACRO _hiersql.get_recommender_index(recommender_name) AS
coalesce(
    _hiersql.find_recommender(recommender_name),
    error(concat('hiersql: Unknown recommender ''', recommender_name, '''. ', _hiersql.unknown_recommender_hint()))
);

-- The end of that error message.
CREATE OR REPLACE MACRO _hiersql.unknown_recommender_hint() AS 'Create one with `hiersql train`.';

-- A recommender's key.
CREATE OR REPLACE MACRO _hiersql.get_recommender_key(recommender_name) AS
_hiersql.recommender_keys()[_hiersql.get_recommender_index(recommender_name)];

-- A recommender's target.
CREATE OR REPLACE MACRO _hiersql.get_recommender_target(recommender_name) AS
_hiersql.recommender_targets()[_hiersql.get_recommender_index(recommender_name)];

-- The keys of the recommenders whose rules apply: the recommender of that name, or else all those of that target.
CREATE OR REPLACE MACRO _hiersql.get_applicable_keys(recommender_or_target) AS
CASE
    WHEN _hiersql.find_recommender(recommender_or_target) IS NOT NULL
        THEN [_hiersql.recommender_keys()[_hiersql.find_recommender(recommender_or_target)]]
    ELSE list_where(
        _hiersql.recommender_keys(),
        list_transform(_hiersql.recommender_targets(), lambda hiersql_target: (hiersql_target = recommender_or_target) IS TRUE)
    )
END;

-- The target of the recommender of that name, or else the name itself.
CREATE OR REPLACE MACRO _hiersql.get_target_name(recommender_or_target) AS
coalesce(_hiersql.recommender_targets()[_hiersql.find_recommender(recommender_or_target)], recommender_or_target);

-- The query that calls a generated macro, which alone is then bound. It reads those of the caller's CTEs that it needs:
-- hiersql_request, the one row of arguments; hiersql_user_rules, the rule rows that name the user; hiersql_recent, the
-- rows of `resolve_recent`; and hiersql_segments, those of `resolve_within`.
CREATE OR REPLACE MACRO _hiersql.build_macro_call(macro_name, recommender_key) AS
concat(
    'FROM _hiersql.', macro_name, '_', recommender_key,
    '(''hiersql_request'', ''hiersql_user_rules'', ''hiersql_recent'', ''hiersql_segments'')'
);

-- The key of the recommender that ranks items within a segment, or 0 if there is none. In order of precedence:
-- `scored_by`, the recommender `recommender_or_target`, and the first recommender of the target `items`.
CREATE OR REPLACE MACRO _hiersql.get_item_scorer_key(scored_by, recommender_or_target) AS
CASE
    WHEN _hiersql.recommender_targets()[_hiersql.find_recommender(coalesce(scored_by, recommender_or_target))] = 'items'
        THEN _hiersql.recommender_keys()[_hiersql.find_recommender(coalesce(scored_by, recommender_or_target))]
    WHEN scored_by IS NULL THEN _hiersql.first_item_recommender_key()
    ELSE error(concat(
        'hiersql: ''', _hiersql.recommender_names()[_hiersql.get_recommender_index(scored_by)],
        ''' does not recommend items. Name one of the target `items`.'
    ))
END;
