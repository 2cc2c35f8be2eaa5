-- The interactions, and their aggregates.
-- For external interactions, `external/register_interactions` makes the table a view that raises, and the views tables.

-- Each load is sorted by user, so that one user's history lies in few row groups. Times are UTC.
-- Explicit compression methods save a load from analyzing all the others. `orders/add_columns` adds columns.
CREATE OR REPLACE TABLE _hiersql.interactions (
    user_key INTEGER NOT NULL USING COMPRESSION rle,
    item_key INTEGER NOT NULL USING COMPRESSION bitpacking,
    portion DOUBLE NOT NULL USING COMPRESSION alp,
    time TIMESTAMP USING COMPRESSION bitpacking,
    event VARCHAR USING COMPRESSION dict_fsst
);

CREATE OR REPLACE VIEW _hiersql.user_counts AS
SELECT user_key, count(*) AS interactions FROM _hiersql.interactions GROUP BY user_key;

CREATE OR REPLACE VIEW _hiersql.item_counts AS
SELECT item_key, count(*) AS interactions FROM _hiersql.interactions GROUP BY item_key;

CREATE OR REPLACE VIEW _hiersql.event_counts AS
SELECT event, count(*) AS interactions FROM _hiersql.interactions WHERE event IS NOT NULL GROUP BY event;

CREATE OR REPLACE VIEW _hiersql.log_span AS
SELECT min(time) AS earliest, max(time) AS latest, count(*) - count(time) AS untimed FROM _hiersql.interactions;

-- Ids that occur only in interactions. If there are none, the scan is skipped, so a rule on `items` or `users` is fast.
-- There is a row per interaction, so a hash join needs DISTINCT to keep its table small.
CREATE OR REPLACE VIEW _hiersql.unlisted_items AS
SELECT item_key FROM _hiersql.interactions JOIN _hiersql.item_keys USING (item_key) WHERE NOT listed;

CREATE OR REPLACE VIEW _hiersql.unlisted_users AS
SELECT user_key
FROM _hiersql.interactions
JOIN (FROM _hiersql.user_keys ANTI JOIN _hiersql.user_attributes USING (user_id)) USING (user_key);
