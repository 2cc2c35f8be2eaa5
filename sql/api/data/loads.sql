-- A file, frame or query that was loaded, with its row count by status.
CREATE OR REPLACE VIEW loads AS
SELECT
    load_id, loaded_at, part, source, encoding, rows, loaded, duplicate, anonymous, returns, blank, rejected,
    portion_scale, date_order, erased, rating_scale, min_rating
FROM _hiersql.loads;

COMMENT ON VIEW loads IS
'Each source that was loaded. rows = loaded + duplicate + anonymous + returns + blank + rejected + erased.';
