-- An item and the number of users with a qualified interaction of at least `min_portion`, for `next_items`.
-- `publish` fills it in the copy, and any change of the data empties it.
CREATE TABLE _hiersql.item_user_counts (min_portion DOUBLE NOT NULL, item_key INTEGER NOT NULL, user_count INTEGER NOT NULL);
