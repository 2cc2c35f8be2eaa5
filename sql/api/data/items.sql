-- An item of the items table or of the interactions, with its label and the user's own columns.
CREATE OR REPLACE VIEW items AS
SELECT
    item_keys.item_id,
    item_keys.label,
    attributes.* EXCLUDE (item_id),
    item_keys.item_key NOT IN (FROM _hiersql.unavailable_titles) AS in_catalog
FROM _hiersql.item_keys AS item_keys
LEFT JOIN _hiersql.item_attributes AS attributes ON attributes.item_id = item_keys.item_id
WHERE item_keys.listed OR item_keys.item_key IN (SELECT DISTINCT item_key FROM _hiersql.unlisted_items);

COMMENT ON VIEW items IS 'Every item of the items table or the interactions: its id, its label, your own columns and in_catalog.';
