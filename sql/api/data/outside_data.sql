-- A location of external interactions or recommendations.
CREATE OR REPLACE VIEW outside_data AS
SELECT 'interactions' AS part, NULL::VARCHAR AS recommender, locations.location, sum(loads.loaded)::BIGINT AS rows
FROM _hiersql.outside_logs AS locations
LEFT JOIN _hiersql.loads AS loads USING (load_id)
GROUP BY locations.location
UNION ALL
SELECT 'lists', recommenders.recommender, locations.location, locations.rows
FROM _hiersql.outside_lists AS locations
JOIN _hiersql.recommenders AS recommenders USING (recommender_key);

COMMENT ON VIEW outside_data IS 'Interactions and lists that are Parquet files for Spark, and where they are.';
