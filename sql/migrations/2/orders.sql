-- Format 2 stores baskets, quantities and prices, association rules, and the metric revenue.
ALTER TABLE _hiersql.user_metrics ADD COLUMN revenue DOUBLE;

CREATE TABLE _hiersql.order_roles (role VARCHAR NOT NULL);

CREATE TABLE _hiersql.guest_interactions (
    user_key INTEGER NOT NULL,
    item_key INTEGER NOT NULL,
    portion DOUBLE NOT NULL,
    time TIMESTAMP,
    event VARCHAR,
    basket VARCHAR,
    quantity DOUBLE,
    price DOUBLE,
    loaded_portion DOUBLE,
    returns STRUCT(time TIMESTAMP, net_quantity DOUBLE)[]
);

CREATE TABLE _hiersql.pair_counts (
    recommender_key INTEGER NOT NULL,
    source_key INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    pair_count INTEGER NOT NULL,
    source_count INTEGER NOT NULL,
    title_count INTEGER NOT NULL,
    total_count INTEGER NOT NULL
);
