-- The titles of recommenders, including those that were loaded after training.

-- A title that a recommender serves. It is new if user_count is 0.
CREATE OR REPLACE VIEW _hiersql.recommender_titles AS
FROM _hiersql.served_titles
UNION ALL
SELECT recommender_key, title_key, title_index, popularity, user_count, id
FROM _hiersql.trained_titles
WHERE recommender_key NOT IN (SELECT served_titles.recommender_key FROM _hiersql.served_titles WHERE title_index = 0);

-- One row: a digest of the data that determines the new titles and their segments.
CREATE OR REPLACE VIEW _hiersql.new_title_fingerprint AS
SELECT md5(concat(
    (SELECT max(item_key) FROM _hiersql.item_keys), ':', string_agg(part || fingerprint ORDER BY part)
)) AS fingerprint
FROM _hiersql.fingerprints
WHERE part = 'catalog' OR starts_with(part, 'hierarchy ');
