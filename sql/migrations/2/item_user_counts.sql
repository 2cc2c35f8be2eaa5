-- The table of schema/item_user_counts.sql, which stays empty until the next `publish`.
CREATE TABLE _hiersql.item_user_counts (min_portion DOUBLE NOT NULL, item_key INTEGER NOT NULL, user_count INTEGER NOT NULL);
