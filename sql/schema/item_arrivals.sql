-- The item keys that one load added, and the log's latest time after that load. `continue_watching` finds new
-- episodes by it, so rows are recorded only while an ordered hierarchy exists.
CREATE TABLE _hiersql.item_arrivals (first_item_key INTEGER NOT NULL, last_item_key INTEGER NOT NULL, time TIMESTAMP);
