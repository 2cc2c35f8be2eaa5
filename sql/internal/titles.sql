-- Titles, the catalog and the fingerprints of targets.

-- An item or a segment. Items have positive keys, and segments negative keys.
CREATE OR REPLACE VIEW _hiersql.titles AS
SELECT item_key AS title_key, 'item' AS kind, item_id AS id, coalesce(label, item_id) AS label
FROM _hiersql.item_keys
UNION ALL
SELECT segment_key, 'segment', segment_id, coalesce(label, segment_id)
FROM _hiersql.segments;

-- A title of the target and one of its items.
CREATE OR REPLACE MACRO _hiersql.title_items(target_name) AS TABLE
SELECT coalesce(members.segment_key, item_keys.item_key) AS title_key, item_keys.item_key
FROM _hiersql.item_keys
LEFT JOIN (SELECT * FROM _hiersql.members WHERE members.target = target_name) AS members USING (item_key)
WHERE members.segment_key IS NOT NULL OR (SELECT target_row.mixed FROM _hiersql.target(target_name) AS target_row);

-- A title of the target and a segment of the target `grouping_name` that contains any of its items.
CREATE OR REPLACE MACRO _hiersql.title_groups(target_name, grouping_name) AS TABLE
SELECT DISTINCT title_items.title_key, members.segment_key
FROM _hiersql.title_items(target_name) AS title_items
JOIN _hiersql.members USING (item_key)
WHERE members.target = grouping_name;

-- A target and a digest of the data that every model reads. `inputs` lists the parts that only some models read.
CREATE OR REPLACE VIEW _hiersql.target_fingerprints AS
SELECT
    targets.target,
    md5(coalesce(string_agg(part || fingerprint ORDER BY part), '')) AS fingerprint,
    (
        SELECT list(part || '=' || coalesce(fingerprint, '') ORDER BY part)
        FROM (SELECT 'users' AS part UNION ALL SELECT 'hierarchy ' || hierarchy FROM _hiersql.hierarchies)
        LEFT JOIN _hiersql.fingerprints USING (part)
    ) AS inputs
FROM _hiersql.targets
LEFT JOIN _hiersql.fingerprints
    ON part IN ('interactions', 'event_kinds', 'catalog') OR part = 'hierarchy ' || targets.hierarchy
GROUP BY targets.target;

-- One row: whether an item that was never in the items table is outside the catalog.
CREATE OR REPLACE VIEW _hiersql.catalog_state AS
SELECT
    unlisted_items,
    unlisted_items IS DISTINCT FROM 'offer' AND EXISTS (FROM _hiersql.item_attributes) AS excludes_unlisted
FROM _hiersql.catalog_settings;

-- A user who gets batch recommendations and mailings: in the users table or the interactions, and not delisted.
CREATE OR REPLACE VIEW _hiersql.current_users AS
SELECT user_key, user_id
FROM _hiersql.user_keys
ANTI JOIN _hiersql.delisted_users USING (user_key)
WHERE user_id IN (SELECT user_id FROM _hiersql.user_attributes)
    OR user_key IN (SELECT DISTINCT user_key FROM _hiersql.unlisted_users);
