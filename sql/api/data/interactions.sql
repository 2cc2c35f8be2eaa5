-- An interaction under the original ids. The last three columns exist only in a log of orders.
CREATE OR REPLACE VIEW interactions AS
SELECT users.user_id, items.item_id, COLUMNS('^(portion|time|event|basket|quantity|price)$')
FROM _hiersql.interactions AS interactions
JOIN _hiersql.user_keys AS users USING (user_key)
JOIN _hiersql.item_keys AS items USING (item_key);

COMMENT ON VIEW interactions IS
'The interactions as loaded: portions from 0 to 1, times in UTC, repeats kept. A return and a fully returned purchase have the portion 0.';
