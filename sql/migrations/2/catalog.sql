-- Format 2 offers only the items of the catalog, and its fingerprints cover only what a model reads.
CREATE TABLE _hiersql.catalog_settings (unlisted_items VARCHAR);
CREATE TABLE _hiersql.delisted_items (item_id VARCHAR NOT NULL, attributes MAP(VARCHAR, VARCHAR) NOT NULL);
CREATE TABLE _hiersql.unavailable_titles (title_key INTEGER NOT NULL);
CREATE TABLE _hiersql.delisted_users (user_key INTEGER NOT NULL);

CREATE TEMP TABLE format_1_catalog AS
SELECT
    EXISTS (FROM _hiersql.item_attributes) AS is_loaded,
    coalesce(sum(interactions) FILTER (NOT listed) / sum(interactions), 0) AS unlisted_share
FROM _hiersql.item_counts
JOIN _hiersql.item_keys USING (item_key);

-- An items table that lacks most of the log is no catalog.
INSERT INTO _hiersql.catalog_settings
SELECT CASE WHEN is_loaded AND unlisted_share > 0.5 THEN 'offer' END FROM format_1_catalog;

CREATE TEMP TABLE fingerprint_changes AS
WITH parts AS (
    FROM _hiersql.fingerprints
    UNION ALL
    SELECT 'catalog', concat(bit_xor(md5_number(item_id)), (SELECT unlisted_items IS NULL FROM _hiersql.catalog_settings))
    FROM _hiersql.item_attributes
    HAVING count(*) > 0
)
SELECT
    target,
    md5(coalesce(string_agg(part || fingerprint ORDER BY part) FILTER (part <> 'catalog'), '')) AS old_fingerprint,
    md5(coalesce(string_agg(part || fingerprint ORDER BY part) FILTER (part NOT IN ('items', 'users')), '')) AS new_fingerprint
FROM _hiersql.targets
LEFT JOIN parts ON part NOT LIKE 'hierarchy %' OR part = 'hierarchy ' || targets.hierarchy
GROUP BY target;

-- Only the models that are known to read nothing but the log get no inputs.
CREATE TEMP MACRO format_1_inputs(model) AS
CASE
    WHEN model IN (
        'popular', 'repeat', 'user_knn', 'item_knn', 'rp3beta', 'ease', 'svd', 'funk_svd', 'als', 'word2vec', 'next_item'
    ) THEN []
    ELSE ['users=' || coalesce((SELECT fingerprint FROM _hiersql.fingerprints WHERE part = 'users'), '')] || coalesce(
        (SELECT list(part || '=' || fingerprint) FROM _hiersql.fingerprints WHERE part LIKE 'hierarchy %'), []
    )
END;

ALTER TABLE _hiersql.recommenders ADD COLUMN inputs VARCHAR[] DEFAULT [];
ALTER TABLE _hiersql.runs ADD COLUMN inputs VARCHAR[] DEFAULT [];

UPDATE _hiersql.recommenders
SET fingerprint = new_fingerprint, inputs = format_1_inputs(model)
FROM fingerprint_changes
WHERE recommenders.target = fingerprint_changes.target AND fingerprint = old_fingerprint;

-- A run stays behind as stale if it counted titles as relevant or unseen that no longer are.
UPDATE _hiersql.runs
SET fingerprint = new_fingerprint, inputs = format_1_inputs(model)
FROM fingerprint_changes, format_1_catalog
WHERE runs.target = fingerprint_changes.target
    AND fingerprint = old_fingerprint
    AND NOT (is_loaded AND unlisted_share > 0 AND unlisted_share <= 0.5)
    AND NOT EXISTS (FROM _hiersql.event_kinds WHERE weight = 0 AND seen);
