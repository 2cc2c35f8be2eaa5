-- Evidence that the staged values of a hierarchy's cells hold a separator that was not passed.
-- Each statement returns at most one row: the separator, a cell that has it, and whether it is safe to split at it.

-- name: list_candidates
-- The one row that says whether any value has a character of a separator, so that most columns skip the statements below.
SELECT
    coalesce(bool_or(regexp_matches(value, '[>»›→]|&gt;')), false) AS has_arrow,
    2 * count(*) FILTER (regexp_matches(value, '[|/\\.]|::')) > (SELECT count(*) FROM cell_values) AS has_other_separator,
    coalesce(bool_or(is_plain AND regexp_matches(value, '[,;\n]')), false) AS has_list_separator
FROM cell_values
WHERE regexp_matches(value, '[>»›→|/\\.:,;\n]');

-- name: infer_level_separator
-- An arrow divides levels if most values have it; outside lists, also if a tenth have it between spaces, or if the text
-- before it recurs. Other separators occur in names too, so they need more evidence, and are never certain.
WITH distinct_values AS MATERIALIZED (
    SELECT value, min(cell_index) AS cell_index, bool_or(is_plain) AS is_plain FROM cell_values GROUP BY value
),
separators AS (
    SELECT unnest(['>', '>>', '->', '=>', '&gt;', '»', '›', '→']) AS separator, true AS is_arrow
    UNION ALL
    SELECT unnest(['|', '::', '/', '\', '.']), false WHERE $is_path
),
matches AS MATERIALIZED (
    SELECT separator, is_arrow, value, cell_index, is_plain, trim(split_part(ltrim(value, separator), separator, 1)) AS top
    FROM distinct_values
    JOIN separators ON contains(trim(value, separator || ' '), separator)
    WHERE is_arrow OR if(separator = '.', regexp_matches(value, '^\S*\pL\pL\.\pL\pL\S*$'), regexp_matches(value, '\pL'))
),
tops AS (
    SELECT
        separator,
        is_arrow,
        min(cell_index) AS cell_index,
        count(*) AS match_count,
        bool_or(is_plain) AS is_plain,
        bool_or(contains(value, ' ' || separator || ' ')) AS is_spaced,
        count(*) > 1 OR top IN (SELECT value FROM distinct_values) AS recurs
    FROM matches
    GROUP BY separator, is_arrow, top
),
shares AS (
    SELECT
        separator,
        is_arrow,
        min(cell_index) AS cell_index,
        bool_or(is_plain) AS is_plain,
        bool_or(is_spaced) AS is_spaced,
        sum(match_count) / (SELECT count(*) FROM distinct_values) AS match_share,
        sum(match_count * recurs::INTEGER) / sum(match_count) AS recurring_share
    FROM tops
    GROUP BY separator, is_arrow
)
SELECT
    separator,
    cell_index,
    is_arrow AND match_share >= if(recurring_share > 0.5, 0.25, 0.5) AS is_certain
FROM shares
WHERE if(
    is_arrow,
    match_share >= 0.5 OR (is_plain AND (recurring_share > 0.5 OR (is_spaced AND match_share >= 0.1))),
    match_share > 0.5 AND (recurring_share > 0.5 OR separator = '|')
)
-- `>` is part of `->`, which wins unless it is much rarer.
ORDER BY is_arrow DESC, round(match_share / max(match_share) OVER ()) DESC, length(separator) DESC, match_share DESC, separator
LIMIT 1;

-- name: infer_value_separator
-- The parts of a list recur alone or at other positions. Those of `Doe, Jane` and `Health, Mind & Body` do not.
WITH distinct_values AS MATERIALIZED (
    SELECT value, min(cell_index) AS cell_index FROM cell_values WHERE is_plain GROUP BY value
),
parts AS MATERIALIZED (
    SELECT
        separator,
        value,
        cell_index,
        trim(unnest(string_split(value, separator))) AS part,
        generate_subscripts(string_split(value, separator), 1) AS position
    FROM (SELECT *, unnest(find_list_separators(value)) AS separator FROM distinct_values)
),
part_usage AS (
    SELECT
        separator,
        part,
        part IN (SELECT value FROM cell_values) AS stands_alone,
        min(position) = 1 AND max(position) > 1 AS changes_position
    FROM parts
    WHERE part <> ''
    GROUP BY separator, part
),
evidence AS (
    SELECT
        separator,
        cell_index,
        count(*) AS part_count,
        bool_and(stands_alone) AS are_all_names,
        NOT contains(value, ', ') OR separator <> ',' OR contains(value, '\,') AS is_unlike_name,
        count(*) FILTER (stands_alone OR changes_position) AS recurring_count,
        recurring_count = part_count OR (is_unlike_name AND recurring_count > 0) AS is_list,
        is_list OR (is_unlike_name AND count(*) OVER (PARTITION BY separator) > 1) OR (
            NOT regexp_matches(value, ',[^,]*( & | and )[^,]*$')
            AND (recurring_count > 0 OR (part_count > 2 AND NOT $is_path))
        ) AS may_be_list
    FROM parts
    JOIN part_usage USING (separator, part)
    GROUP BY separator, value, cell_index
),
counts AS (
    SELECT
        separator,
        arg_min(cell_index, (NOT is_list, NOT may_be_list, cell_index)) AS cell_index,
        (SELECT count(*) FROM distinct_values) AS value_count,
        count(*) AS match_count,
        count(*) FILTER (part_count = 2 AND NOT is_unlike_name) AS pair_count,
        count(*) FILTER (are_all_names) AS known_count,
        count(*) FILTER (is_list) AS list_count,
        count(*) FILTER (may_be_list) AS possible_count
    FROM evidence
    GROUP BY separator
)
SELECT
    separator,
    cell_index,
    -- In a long column of `Surname, Name`, many names are also surnames.
    list_count > 0.5 * match_count AND (pair_count < 0.9 * value_count OR list_count = match_count) AS is_certain
FROM counts
WHERE 3 * known_count >= match_count OR (3 * possible_count >= match_count AND 20 * possible_count >= value_count)
-- In `Doe, Jane; Roe, Jo` the comma belongs to the names.
ORDER BY if(separator = ',', 1, 4) * possible_count DESC, separator
LIMIT 1;

-- name: infer_path_separator
-- A cell holds several paths if a top follows the separator, or if a whole path precedes it.
-- Without such evidence, a comma outside an enumeration gives a row that is not `is_likely`.
WITH distinct_values AS MATERIALIZED (
    SELECT
        list_reduce([trim(name) FOR name IN string_split(value, $level_separator)], lambda path, name: path || chr(1) || name)
            AS value,
        min(cell_index) AS cell_index
    FROM cell_values
    WHERE is_plain
    GROUP BY ALL
),
parts AS MATERIALIZED (
    SELECT
        separator,
        value,
        cell_index,
        trim(unnest(string_split(value, separator))) AS part,
        generate_subscripts(string_split(value, separator), 1) AS position,
        split_part(part, chr(1), 1) AS top,
        trim(split_part(split_part(value, separator, 1), chr(1), 1)) AS first_top
    FROM (SELECT *, unnest(find_list_separators(value)) AS separator FROM distinct_values)
),
known_tops AS (
    SELECT DISTINCT trim(regexp_extract(value, '^[^\x01,;\n]*')) FROM distinct_values
),
evidence AS (
    SELECT
        separator,
        value,
        cell_index,
        contains(value, '\' || separator) OR bool_or(position > 1 AND top = first_top AND part <> top) AS is_list,
        bool_and(is_known_top) AS has_known_tops,
        -- `Health, Mind & Body` is one name.
        separator = ',' AND bool_or(position > 1 AND NOT is_known_top AND regexp_matches(top, ' (&|&amp;|and) '))
            AS has_enumeration,
        is_list OR has_known_tops OR separator <> ',' OR NOT contains(value, ', ') OR (
            NOT has_enumeration AND (bool_or(is_known_path) OR count(*) FILTER (part <> top) > 1)
        ) AS may_be_list
    FROM (
        SELECT *, top IN (FROM known_tops) AS is_known_top, part IN (SELECT value FROM distinct_values) AS is_known_path
        FROM parts
    )
    GROUP BY separator, value, cell_index
)
SELECT
    separator,
    arg_min(cell_index, (NOT is_list, NOT may_be_list, has_enumeration, cell_index)) AS cell_index,
    bool_or(is_list) OR 3 * count(*) FILTER (may_be_list) >= count(*) AS is_likely,
    avg(may_be_list::INTEGER) > 0.5
        AND (bool_or(is_list) OR avg(has_known_tops::INTEGER) > 0.5)
        AND NOT bool_or(has_enumeration AND NOT contains(value, '\,')) AS is_certain
FROM evidence
GROUP BY separator
HAVING is_likely OR avg(has_enumeration::INTEGER) < 0.5
ORDER BY is_certain DESC, is_likely DESC, if(separator = ',', 1, 4) * count(*) FILTER (may_be_list) DESC, separator
LIMIT 1;
