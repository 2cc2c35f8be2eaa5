-- Reading the cells that name an item's segments. Each distinct cell is read once.

-- name: create_macros
-- Temporary macros that classify and split one cell.
-- Whether a text has the syntax of a list or record. Names such as `[REC] 2` and `(no genres listed)` do not.
CREATE OR REPLACE TEMP MACRO has_structure(text) AS
regexp_matches(text, '(?s)^[\[{]\s*(u?[''"\[{(]|[\w.]+\(|[\]}]$|\d+(\s+\d+)+\s*\]$|[^\])}]*$)'
    || '|^(c|array|list|set|frozenset)?\(\s*((u?[''"\[{]|[\d\s]+,[\d\s,]*\)$).*)?\)?$|^\{.*[:=].*\}$'
    || '|^[''"](\[|.*[''"]\s*,\s*[''"].*[''"]$)|\{\s*\\?[''"]|\w=[''"]|^\w+\(\[|^a:\d+:\{|<\w[^<>]*>.*</\w+>');

-- | kind | cell |
-- | list | a flat list of quoted names without escapes |
-- | unquoted | `[a, b]` or `{a,"b c"}`, which `parse_list` reads |
-- | enclosed | `[a]` or `'a'`, which is a list only in a column of lists |
-- | nested | any other structure, which Python reads or rejects |
CREATE OR REPLACE TEMP MACRO classify_cell(cell) AS
CASE
    WHEN cell IN ('null', 'NULL', '\N', 'character(0)') THEN 'empty'
    WHEN NOT regexp_matches(cell, '[\[{("''<]') THEN 'plain'
    WHEN regexp_full_match(cell, '\[((''[^''\\\[{]*''|"[^"\\\[{]*")(, ?(''[^''\\\[{]*''|"[^"\\\[{]*"))*)?\]') THEN 'list'
    WHEN has_structure(cell) THEN 'nested'
    WHEN regexp_full_match(cell, '\[[^\[\]{}|,]*\]|\{[^\[\]{}|,]*\}|''[^'']*''') THEN 'enclosed'
    WHEN regexp_matches(cell, '^[\[{].*,\s*(u?''|[\[{]|\.\.\.).*[\]}]$') THEN 'nested'
    WHEN regexp_full_match(cell, '\[[^\[\]|]*\]|\{[^{}|]*\}') THEN 'unquoted'
    ELSE 'plain'
END;

-- The parts of a text. A backslash before the separator makes it part of a name.
CREATE OR REPLACE TEMP MACRO split_unescaped(text, separator) AS
CASE
    WHEN contains(text, '\' || separator) AND separator <> '\'
        THEN [replace(part, chr(1), separator) FOR part IN string_split(replace(text, '\' || separator, chr(1)), separator)]
    ELSE string_split(text, separator)
END;

-- The possible list separators in a text. A thousands separator and the end of an HTML entity are none.
CREATE OR REPLACE TEMP MACRO find_list_separators(text) AS
list_distinct(regexp_extract_all(regexp_replace(text, '&#?\w+;|\b\d\d?(,\d{3})+\b', '', 'g'), '[,;\n]'));

-- Format 1 named a segment after DuckDB's text of a struct or map, not after its JSON.
CREATE OR REPLACE TEMP MACRO to_format_1_text(field) AS
if(regexp_matches(typeof(field), '^(STRUCT|MAP).*\)$'), field::VARCHAR, _hiersql.to_text(field));

-- name: stage_cells
-- A distinct cell, with its kind. Returns the one row that counts the kinds.
CREATE OR REPLACE TEMP TABLE staged_cells AS
SELECT cell, if($verbatim, 'plain', classify_cell(cell)) AS kind
FROM (SELECT DISTINCT unnest(fields) AS cell FROM staged_hierarchy_rows)
WHERE cell IS NOT NULL;

SELECT
    count(*) FILTER (kind <> 'empty') AS cell_count,
    count(*) FILTER (kind <> 'plain') AS special_count,
    count(*) FILTER (kind = 'list' OR (kind = 'nested' AND NOT regexp_matches(cell, '^\{.*[:=]'))) AS list_count,
    count(*) FILTER (kind = 'unquoted') AS unquoted_count,
    count(*) FILTER (kind = 'enclosed' AND cell NOT LIKE '''%') AS enclosed_count,
    count(*) FILTER (kind = 'plain' AND contains(cell, '|')) AS pipe_count,
    count(*) FILTER (kind = 'plain' AND contains(cell, ', ')) AS comma_count,
    min(cell) FILTER (kind = 'plain' AND contains(cell, ' ')) AS spaced_example
FROM staged_cells;

-- name: stage_lists
-- The names of a cell that is a flat list. Returns whether any cell is left to Python.
UPDATE staged_cells
SET kind = 'plain'
WHERE kind = 'enclosed' AND NOT $has_lists AND ($is_path OR NOT regexp_full_match(cell, '\[\d+\]'));

CREATE OR REPLACE TEMP TABLE cell_lists AS
SELECT
    rowid AS cell_index,
    CASE
        WHEN kind = 'list' OR cell LIKE '''%'
            THEN _hiersql.clean_names([name[2:-2] FOR name IN regexp_extract_all(cell, '''[^'']*''|"[^"]*"')])
        WHEN contains(cell, nullif($list_separator::VARCHAR, ','))
            THEN string_split(cell[2:-2], $list_separator::VARCHAR)
        ELSE _hiersql.parse_list(cell)
    END AS names,
    true AS is_flat
FROM staged_cells
WHERE kind IN ('list', 'unquoted', 'enclosed');

SELECT EXISTS (FROM staged_cells WHERE kind = 'nested');

-- name: list_nested_cells
-- A cell for Python to read.
SELECT rowid AS cell_index, cell FROM staged_cells WHERE kind = 'nested' ORDER BY cell;

-- name: insert_lists
-- Adds the lists of names that Python read.
INSERT INTO cell_lists
SELECT cell_index, _hiersql.clean_names([nfc_normalize(name) FOR name IN names]), is_flat FROM parsed_lists;

-- name: stage_values
-- A value of a cell: a part of its text, or an element of its list. A path's values are whole paths.
CREATE OR REPLACE TEMP TABLE cell_values AS
SELECT
    rowid AS cell_index,
    unnest(_hiersql.clean_names(
        CASE WHEN $list_separator::VARCHAR IS NULL THEN [cell] ELSE split_unescaped(cell, $list_separator::VARCHAR) END
    )) AS value,
    true AS is_plain
FROM staged_cells
WHERE kind = 'plain'
UNION ALL
SELECT cell_index, unnest(names), false FROM cell_lists WHERE is_flat OR NOT $is_path;

-- name: stage_attribute_rows
-- An item and one value of its attribute.
CREATE OR REPLACE TEMP VIEW staged_item_values AS
SELECT item_rows.child, cell_values.value, item_rows.order_values
FROM staged_hierarchy_rows AS item_rows
JOIN staged_cells ON staged_cells.cell = item_rows.fields[1]
JOIN cell_values ON cell_values.cell_index = staged_cells.rowid;

-- name: stage_path_rows
-- A row for each path in a cell, with a field per level. With a separator, the elements of a flat list are paths.
CREATE OR REPLACE TEMP TABLE staged_hierarchy_rows AS
WITH paths AS (
    SELECT
        cell_index,
        CASE
            WHEN $level_separator::VARCHAR IS NULL THEN [value]
            ELSE list_filter(
                [trim(name) FOR name IN split_unescaped(value, $level_separator::VARCHAR)], lambda name: name <> ''
            )
        END AS names
    FROM cell_values
    WHERE is_plain OR $level_separator::VARCHAR IS NOT NULL
    UNION ALL
    SELECT cell_index, names FROM cell_lists WHERE NOT is_flat OR $level_separator::VARCHAR IS NULL
)
SELECT item_rows.child, paths.names AS fields, item_rows.order_values
FROM staged_hierarchy_rows AS item_rows
JOIN staged_cells ON staged_cells.cell = item_rows.fields[1]
JOIN paths ON paths.cell_index = staged_cells.rowid;

-- name: get_depth
-- The number of levels of the longest path.
SELECT greatest(max(len(fields)), 1) FROM staged_hierarchy_rows;

-- name: find_list_cell
-- The first cell that holds more than one name.
SELECT staged_cells.cell
FROM cell_lists
JOIN staged_cells ON staged_cells.rowid = cell_lists.cell_index
GROUP BY staged_cells.cell
HAVING sum(len(cell_lists.names)) > 1
ORDER BY staged_cells.cell
LIMIT 1;

-- name: replace_level_cells
-- Replaces each field that is a record or a list of one name with that name.
CREATE OR REPLACE TEMP TABLE staged_hierarchy_rows AS
WITH cell_names AS (
    SELECT cell, if(kind = 'plain', cell, max(cell_lists.names[1])) AS name
    FROM staged_cells
    LEFT JOIN cell_lists ON cell_lists.cell_index = staged_cells.rowid
    GROUP BY cell, kind
),
paths AS (
    SELECT fields, list(cell_names.name ORDER BY depth) AS names
    FROM (
        SELECT fields, unnest(fields) AS cell, generate_subscripts(fields, 1) AS depth
        FROM (SELECT DISTINCT fields FROM staged_hierarchy_rows)
    )
    LEFT JOIN cell_names USING (cell)
    GROUP BY fields
)
SELECT child, paths.names AS fields, order_values FROM staged_hierarchy_rows JOIN paths USING (fields);

-- name: locate_cell
-- The first item that has a cell, and the 1-based index of its column.
SELECT child AS item_id, list_position(fields, $cell) AS column_index
FROM staged_hierarchy_rows
WHERE list_contains(fields, $cell)
ORDER BY child
LIMIT 1;

-- name: get_cell
-- The text of a staged cell.
SELECT cell FROM staged_cells WHERE rowid = $cell_index;

-- name: stage_format_1_attribute_rows
-- An item and one value of its attribute, for a definition that has no cell format.
CREATE OR REPLACE TEMP VIEW staged_item_values AS
SELECT child, unnest(_hiersql.parse_list(fields[1], separator := {{separator}}::VARCHAR)) AS value, order_values
FROM staged_hierarchy_rows;

-- name: stage_format_1_path_rows
-- A row for each path in a cell, for a definition that has no cell format.
CREATE OR REPLACE TEMP TABLE staged_hierarchy_rows AS
SELECT
    child,
    list_filter([trim(name) FOR name IN string_split(path, $separator)], lambda name: name <> '') AS fields,
    order_values
FROM (
    SELECT *, unnest(if(contains($separator, '|'), fields, _hiersql.parse_list(fields[1]))) AS path
    FROM staged_hierarchy_rows
);

-- name: find_new_structured_segment
-- The first new segment whose name is a list, a record or a fragment of one, with one of its items.
SELECT label, min(item_id) AS item_id
FROM staged_edges
WHERE item_id IS NOT NULL
    AND parent.id NOT IN (SELECT segment_id FROM _hiersql.segments WHERE hierarchy = $name)
GROUP BY label
HAVING bool_or(list_bool_or([has_structure(name) FOR name IN string_split(label, ' / ')]))
ORDER BY label
LIMIT 1;
