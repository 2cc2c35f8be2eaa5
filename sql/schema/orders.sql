-- What a log of orders needs beside the columns that `orders/add_columns` gives `_hiersql.interactions`.

-- A role among basket, quantity, price and status that a source of the interactions had. Empty for any other log.
CREATE TABLE _hiersql.order_roles (role VARCHAR NOT NULL);

-- A row with a basket and no user. It has the columns of an interaction, and the user_key 0.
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

-- The basket counts behind an entry of `weights` of the model `association`.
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
