-- Which items can be recommended, and which users are still served.

-- The one row with the load option `unlisted_items`: offer, exclude, or NULL if it was never set.
CREATE TABLE _hiersql.catalog_settings (unlisted_items VARCHAR);
INSERT INTO _hiersql.catalog_settings VALUES (NULL);

-- An item that left the items table. Its last attributes, by normalized column name, keep it in its segments.
CREATE TABLE _hiersql.delisted_items (item_id VARCHAR NOT NULL, attributes MAP(VARCHAR, VARCHAR) NOT NULL);

-- An item that is not in the catalog, or a segment that has only such items. `catalog/refresh` derives it.
CREATE TABLE _hiersql.unavailable_titles (title_key INTEGER NOT NULL);

-- A user who left the users table.
CREATE TABLE _hiersql.delisted_users (user_key INTEGER NOT NULL);
