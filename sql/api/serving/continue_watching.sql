-- A title that the user has started, with the item to play. The most recent comes first.
CREATE OR REPLACE MACRO continue_watching(target, "user", n := 10, recent := NULL, user_attributes := NULL) AS TABLE
WITH hiersql_request AS NOT MATERIALIZED (
    SELECT
        "user"::VARCHAR AS arg_user,
        user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
        _hiersql.validate_top_n(n) AS arg_n
),
hiersql_recent AS (FROM _hiersql.resolve_recent(recent)),
hiersql_list AS (FROM _hiersql.rank_started_titles(target, "user", 'hiersql_request', 'hiersql_recent'))
SELECT hiersql_list.* EXCLUDE (title_key)
FROM hiersql_list
JOIN hiersql_request ON hiersql_list.rank <= hiersql_request.arg_n
ORDER BY hiersql_list.rank;

COMMENT ON MACRO TABLE continue_watching IS
'The titles that the user has started, each with the item to play: rank, kind, id, label, item_id, portion, reason.';
