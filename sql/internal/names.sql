-- Resolving the ids in a request to items and segments.

-- The readings of `name`: the whole name as an id with a NULL prefix, and PREFIX:ID for each of its colons. A prefix is
-- item, segment or a hierarchy. Splitting the name lets a lookup be an equality join on the id.
CREATE OR REPLACE MACRO _hiersql.parse_name(name) AS
list_transform(range(len(string_split(name, ':'))), lambda part_count: {
    prefix: list_aggregate(string_split(name, ':')[:part_count], 'string_agg', ':'),
    id: list_aggregate(string_split(name, ':')[part_count + 1:], 'string_agg', ':')
});

-- Whether a name with this prefix can refer to a segment of the hierarchy.
CREATE OR REPLACE MACRO _hiersql.is_segment_prefix(prefix, hierarchy_name) AS
coalesce(prefix, 'segment') IN ('segment', hierarchy_name);

-- An item that the request's arg_item_ids names, as ID or item:ID, with the position of that name in the list.
-- A segment's name expands to its items, unless an item has that id. Unknown ids give no row.
CREATE OR REPLACE MACRO _hiersql.resolve_item_ids(request_table) AS TABLE
WITH request_ids AS MATERIALIZED (
    -- The shorter id is the one without the prefix, which counts only if no item has the whole name as its id.
    SELECT names.id, names.position, arg_max(item_keys.item_key, length(item_keys.item_id)) AS item_key
    FROM (
        SELECT unnested.*, unnest([unnested.id, regexp_replace(unnested.id, '^item:', '')]) AS item_id
        FROM (
            SELECT unnest(request.arg_item_ids) AS id, generate_subscripts(request.arg_item_ids, 1) AS position
            FROM query_table(request_table) AS request
        ) AS unnested
    ) AS names
    LEFT JOIN _hiersql.item_keys ON item_keys.item_id = names.item_id
    GROUP BY names.id, names.position
),
request_segments AS MATERIALIZED (
    SELECT segments.segment_key, names.position
    FROM (
        SELECT unnest(_hiersql.parse_name(request_ids.id)) AS name, request_ids.position
        FROM request_ids
        WHERE request_ids.item_key IS NULL
    ) AS names
    JOIN _hiersql.segments ON segments.segment_id = names.name.id
    WHERE _hiersql.is_segment_prefix(names.name.prefix, segments.hierarchy)
)
SELECT request_ids.item_key, request_ids.position FROM request_ids WHERE request_ids.item_key IS NOT NULL
UNION ALL
SELECT closure.item_key, request_segments.position
FROM _hiersql.closure
JOIN request_segments ON request_segments.segment_key = closure.segment_key;

-- A segment that the request's arg_within names: by its id or, if no id matches, by the last parts of its path.
CREATE OR REPLACE MACRO _hiersql.resolve_segment(request_table) AS TABLE
WITH names AS (
    SELECT unnested.name, unnest(_hiersql.parse_name(unnested.name)) AS parsed
    FROM (SELECT unnest([request.arg_within], recursive := true) AS name FROM query_table(request_table) AS request)
        AS unnested
    WHERE unnested.name IS NOT NULL
),
matches AS (
    SELECT
        names.name,
        segments.segment_key,
        segments.hierarchy || ':' || segments.segment_id AS qualified_id,
        segments.segment_id = names.parsed.id AS is_exact,
        -- A slash is a separator unless an odd number of backslashes precedes it.
        (hierarchies.definition ->> 'form') = 'path' AND regexp_matches(
            left(segments.segment_id, -length(names.parsed.id)), '[^\\](\\\\)*/$|^(\\\\)+/$'
        ) AS is_path_suffix
    FROM names
    LEFT JOIN _hiersql.segments
        ON ends_with(segments.segment_id, names.parsed.id)
        AND _hiersql.is_segment_prefix(names.parsed.prefix, segments.hierarchy)
    LEFT JOIN _hiersql.hierarchies ON hierarchies.hierarchy = segments.hierarchy
),
best_matches AS (
    SELECT
        matches.name,
        coalesce(
            max(matches.segment_key) FILTER (matches.is_exact), max(matches.segment_key) FILTER (matches.is_path_suffix)
        ) AS segment_key,
        list_distinct(coalesce(
            list(matches.qualified_id) FILTER (matches.is_exact),
            list(matches.qualified_id) FILTER (matches.is_path_suffix)
        )) AS qualified_ids
    FROM matches
    GROUP BY matches.name
)
SELECT DISTINCT
    CASE
        WHEN len(best_matches.qualified_ids) = 1 THEN best_matches.segment_key
        WHEN best_matches.segment_key IS NULL THEN error(concat(
            'hiersql: Unknown segment ''', best_matches.name, '''. The view `segments` lists them.'
        ))
        ELSE error(concat(
            'hiersql: Several segments match ''', best_matches.name, ''': ''',
            list_aggregate(list_sort(best_matches.qualified_ids)[:10], 'string_agg', ''', '''), '''',
            ' and ' || nullif(greatest(len(best_matches.qualified_ids) - 10, 0), 0) || ' more', '. Write one of them.'
        ))
    END AS segment_key
FROM best_matches;

-- The one item or segment that the request's arg_id and arg_kind name, whether it is a title of the target, and its
-- prefix: item, or its hierarchy. If several match, a title of the target takes precedence, and then a segment if
-- `prefer_segments`.
CREATE OR REPLACE MACRO _hiersql.resolve_title(request_table, target_name, prefer_segments) AS TABLE
WITH names AS (
    SELECT request.arg_kind AS kind, unnest(_hiersql.parse_name(request.arg_id)) AS parsed
    FROM query_table(request_table) AS request
),
named_items AS MATERIALIZED (
    SELECT item_keys.item_key
    FROM names
    JOIN _hiersql.item_keys ON item_keys.item_id = names.parsed.id
    WHERE coalesce(names.kind, 'item') = 'item' AND coalesce(names.parsed.prefix, 'item') = 'item'
),
matches AS (
    SELECT
        named_items.item_key AS title_key,
        'item' AS prefix,
        members.item_key IS NULL AS is_outside_segments,
        NULL::VARCHAR AS top_target,
        NULL::VARCHAR AS level_target
    FROM named_items
    LEFT JOIN _hiersql.members ON members.item_key = named_items.item_key AND members.target = target_name
    UNION ALL
    SELECT
        segments.segment_key,
        segments.hierarchy,
        false,
        CASE WHEN segments.top THEN segments.hierarchy END,
        segments.hierarchy || '.' || segments.level
    FROM names
    JOIN _hiersql.segments ON segments.segment_id = names.parsed.id
    WHERE coalesce(names.kind, 'segment') = 'segment'
        AND _hiersql.is_segment_prefix(names.parsed.prefix, segments.hierarchy)
),
prioritized AS (
    SELECT
        matches.title_key,
        matches.prefix,
        (target_row.mixed AND matches.is_outside_segments)
            OR list_contains([matches.top_target, matches.level_target], target_row.target) AS is_in_target,
        NOT prefer_segments OR matches.title_key < 0 AS is_preferred
    FROM matches, _hiersql.target(target_name) AS target_row
),
-- Among the matches of the highest precedence, the last and the first prefix. They differ if the name is ambiguous.
extremes AS (
    SELECT
        max({
            is_in_target: prioritized.is_in_target,
            is_preferred: prioritized.is_preferred,
            prefix: prioritized.prefix,
            title_key: prioritized.title_key
        }) AS title,
        arg_min(
            prioritized.prefix, (NOT prioritized.is_in_target, NOT prioritized.is_preferred, prioritized.prefix)
        ) AS first_prefix
    FROM prioritized
),
-- One struct, so that the check runs whichever column is read.
validated AS (
    SELECT CASE
        WHEN extremes.first_prefix = extremes.title.prefix THEN extremes.title
        WHEN extremes.first_prefix IS NULL THEN error(concat(
            'hiersql: Unknown ', coalesce(request.arg_kind, 'title'), ' ''', request.arg_id,
            '''. The views `items` and `segments` list them.'
        ))
        ELSE error(concat(
            'hiersql: Several titles have that id. Write ''', extremes.first_prefix, ':', request.arg_id,
            ''' or ''', extremes.title.prefix, ':', request.arg_id, '''.'
        ))
    END AS title
    FROM extremes, query_table(request_table) AS request
)
SELECT
    validated.title.title_key AS title_key,
    validated.title.is_in_target AS is_in_target,
    validated.title.prefix AS prefix
FROM validated;
