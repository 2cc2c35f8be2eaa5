-- Format 2 records which load added an item.
CREATE TABLE _hiersql.item_arrivals (first_item_key INTEGER NOT NULL, last_item_key INTEGER NOT NULL, time TIMESTAMP);
