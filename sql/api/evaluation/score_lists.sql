-- A list metric of the table named `lists` (user_id, kind, id, rank), against `relevant` (user_id, kind, id).
CREATE OR REPLACE MACRO score_lists(lists, relevant, n := 10) AS TABLE
WITH keyed_lists AS (
    SELECT
        0 AS config_id,
        list_rows.user_id::VARCHAR AS user_key,
        list_rows.kind || ' ' || list_rows.id AS title_key,
        row_number() OVER (
            PARTITION BY list_rows.user_id ORDER BY min(list_rows.rank), list_rows.kind, list_rows.id::VARCHAR
        ) AS rank
    FROM query_table(lists) AS list_rows
    GROUP BY list_rows.user_id, list_rows.kind, list_rows.id
),
keyed_relevant AS (
    SELECT DISTINCT
        'all' AS subset,
        relevant_rows.user_id::VARCHAR AS user_key,
        relevant_rows.kind || ' ' || relevant_rows.id AS title_key
    FROM query_table(relevant) AS relevant_rows
),
single_cutoff AS (
    SELECT 0 AS config_id, n AS top_n
),
scores_by_user AS (
    SELECT * EXCLUDE (user_key) FROM _hiersql.score_users('keyed_lists', 'keyed_relevant', 'single_cutoff')
)
SELECT metric, value, low, high, users FROM _hiersql.compute_means('scores_by_user') ORDER BY metric;

COMMENT ON MACRO TABLE score_lists IS
'Precision, recall, MAP, NDCG, MRR and hit rate of any lists, by the evaluator that hiersql itself uses.';
