-- A title in one row of a home page. `row_recommender` selects the segments that become rows, and `title_recommender`
-- fills each row with titles that no earlier row has.
CREATE OR REPLACE MACRO home_page(
    row_recommender, title_recommender, "user", rows := 3, n := 5, because_rows := 0, continue_watching := false,
    recent := NULL, user_attributes := NULL, user_id := NULL
) AS TABLE
FROM _hiersql.build_page(
    row_recommender, title_recommender, _hiersql.select_user("user", user_id), rows, n, because_rows,
    continue_watching, recent, user_attributes
);

COMMENT ON MACRO TABLE home_page IS
'Rows of titles, none twice: row, row_id, row_label, rank, kind, id, label, score, source, row_kind, item_id, portion.';
