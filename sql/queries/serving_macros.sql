-- Installing and removing a recommender's generated macros.

-- name: create_macro
-- Runs a rendered template of sql/templates/.
{{statement}}

-- name: drop_macro
-- Drops one generated macro.
DROP MACRO TABLE IF EXISTS _hiersql.{{name}};
