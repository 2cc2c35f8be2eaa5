-- An interaction with at least the default min_portion of the target `items`.
CREATE OR REPLACE VIEW qualified_interactions AS
SELECT user_keys.user_id, item_keys.item_id, qualified.portion, qualified.time, qualified.event
FROM _hiersql.qualify('_hiersql.interactions', (SELECT min_portion FROM _hiersql.target('items'))) AS qualified
JOIN _hiersql.user_keys USING (user_key)
JOIN _hiersql.item_keys USING (item_key);

COMMENT ON VIEW qualified_interactions IS
'Interactions of at least min_portion, each portion times the weight of its kind of event.';
