-- The steps of `home_page`. Its rows have an index before the empty ones are dropped: 0 for "Continue watching",
-- from 1 for "because you watched", and from 101 for segments.

-- The query for the rows of a page, which the generated macro `home_page` runs on its candidates. Each row is a CTE
-- that adds its titles to those of the previous one, since it must not repeat them. # stands for the recommender's key:
-- a macro call inside a lambda crashes DuckDB 1.4.2 if another argument is a column.
CREATE OR REPLACE MACRO _hiersql.build_page_query(segment_count, because_count, has_continue_row) AS
CASE
    WHEN segment_count BETWEEN 0 AND 20
        AND because_count BETWEEN 0 AND 20
        AND segment_count + because_count + has_continue_row::INTEGER > 0
    THEN concat(
        'WITH shown_0 AS (FROM hiersql_continue_row)',
        list_aggregate(list_transform(
            range(1, least(because_count, 20) + 1) || range(101, least(segment_count, 20) + 101),
            lambda row_index, step: concat(
                ', shown_', step, ' AS MATERIALIZED (FROM shown_', step - 1, ' UNION ALL BY NAME FROM _hiersql.',
                CASE WHEN row_index > 100 THEN 'segment_row_#' ELSE 'because_row_#' END,
                CASE WHEN row_index > 100 THEN '(''row_segments''' ELSE '(''row_seeds''' END,
                ', ''shown_', step - 1, ''', ', row_index, '))'
            )
        ), 'string_agg', ''),
        ' FROM shown_', segment_count + because_count
    )
    ELSE error('hiersql: A page has from 1 to 20 rows of a kind. Check rows, because_rows and continue_watching.')
END;

-- No row: the row "Continue watching" of a page without it.
CREATE OR REPLACE VIEW _hiersql.no_started_titles AS
SELECT 0 AS rank, 0 AS title_key, '' AS item_id, 0::DOUBLE AS portion, '' AS reason WHERE false;

-- No row: the segment rows of the call that selects them.
CREATE OR REPLACE VIEW _hiersql.no_row_segments AS SELECT 0::BIGINT AS row_index, 0 AS segment_key WHERE false;

-- The result of `page_query` on a recommender's candidates for the request of `build_page`.
CREATE OR REPLACE MACRO _hiersql.run_page_query(recommender, "user", segments_table, page_query) AS TABLE
WITH hiersql_user_rules AS (FROM _hiersql.read_user_rules(_hiersql.get_recommender_key(recommender), "user"))
FROM query(replace(
    concat(
        'FROM _hiersql.home_page_#(''hiersql_arguments'', ''hiersql_user_rules'', ''hiersql_recent'', ''',
        segments_table, ''', $$', page_query, '$$)'
    ),
    '#',
    _hiersql.get_recommender_key(recommender)::VARCHAR
));

-- A title in one row of the page.
CREATE OR REPLACE MACRO _hiersql.build_page(
    row_recommender, title_recommender, "user", segment_count, n, because_count, has_continue_row,
    recent, user_attributes
) AS TABLE
WITH hiersql_arguments AS NOT MATERIALIZED (
    SELECT
        "user"::VARCHAR AS arg_user,
        user_attributes::MAP(VARCHAR, VARCHAR) AS arg_user_attributes,
        _hiersql.validate_top_n(n) AS arg_n
),
hiersql_recent AS (FROM _hiersql.resolve_recent(recent)),
hiersql_started_titles AS (
    FROM _hiersql.rank_started_titles(title_recommender, "user", 'hiersql_arguments', 'hiersql_recent')
),
hiersql_continue_row AS (
    SELECT
        0 AS row_index,
        started.title_key AS row_key,
        started.rank,
        started.title_key,
        NULL::FLOAT AS score,
        started.reason AS source,
        started.item_id,
        started.portion
    FROM query_table(
        CASE WHEN has_continue_row THEN 'hiersql_started_titles' ELSE '_hiersql.no_started_titles' END
    ) AS started
    JOIN hiersql_arguments ON started.rank <= hiersql_arguments.arg_n
),
hiersql_row_segments AS MATERIALIZED (
    FROM _hiersql.run_page_query(row_recommender, "user", '_hiersql.no_row_segments', concat(
        'FROM _hiersql.row_segments_#(''hiersql_arguments'', ', segment_count::BIGINT, ')'
    ))
),
hiersql_shown AS (
    FROM _hiersql.run_page_query(title_recommender, "user", 'hiersql_row_segments', _hiersql.build_page_query(
        segment_count::BIGINT, because_count::BIGINT, has_continue_row::BOOLEAN
    ))
),
-- The keys pass through a list, so that the optimizer expects few and pushes them into the scan of the titles.
hiersql_titles AS MATERIALIZED (
    SELECT titles.*
    FROM _hiersql.titles
    JOIN (
        SELECT unnest(list_distinct(list(hiersql_shown.title_key) || list(hiersql_shown.row_key))) AS title_key
        FROM hiersql_shown
    ) AS page_keys ON page_keys.title_key = titles.title_key
)
SELECT
    dense_rank() OVER (ORDER BY hiersql_shown.row_index)::INTEGER AS row,
    CASE WHEN hiersql_shown.row_index > 0 THEN row_titles.id END AS row_id,
    CASE WHEN hiersql_shown.row_index > 0 THEN row_titles.label ELSE 'Continue watching' END AS row_label,
    hiersql_shown.rank::INTEGER AS rank,
    titles.kind,
    titles.id,
    titles.label,
    hiersql_shown.score,
    hiersql_shown.source,
    CASE
        WHEN hiersql_shown.row_index > 100 THEN 'segment'
        WHEN hiersql_shown.row_index > 0 THEN 'because'
        ELSE 'continue_watching'
    END AS row_kind,
    hiersql_shown.item_id,
    hiersql_shown.portion
FROM hiersql_shown
JOIN hiersql_titles AS titles ON titles.title_key = hiersql_shown.title_key
JOIN hiersql_titles AS row_titles ON row_titles.title_key = hiersql_shown.row_key
ORDER BY hiersql_shown.row_index, hiersql_shown.rank;
