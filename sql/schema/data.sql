-- The loaded data. Keys are positive, never change and are never reused; ids are the user's own text.
-- Every live call searches the user ids, which would take a tenth of its time if they had to be decompressed.
CREATE TABLE _hiersql.user_keys (user_key INTEGER NOT NULL, user_id VARCHAR NOT NULL USING COMPRESSION uncompressed);

CREATE TABLE _hiersql.item_keys (
    item_key INTEGER NOT NULL,
    item_id VARCHAR NOT NULL,
    label VARCHAR,
    listed BOOLEAN NOT NULL,  -- whether it has a row in the items table
    labelled_at TIMESTAMP DEFAULT NULL  -- the time of the interaction that set the label; infinity for the items table
);

-- An event kind without a row here has weight 1 and counts as seen.
CREATE TABLE _hiersql.event_kinds (event VARCHAR NOT NULL, weight DOUBLE NOT NULL, seen BOOLEAN NOT NULL);

-- Loads add the columns of their sources to both tables.
CREATE TABLE _hiersql.item_attributes (item_id VARCHAR NOT NULL);
CREATE TABLE _hiersql.user_attributes (user_id VARCHAR NOT NULL);

-- A file, frame or query whose rows are in the warehouse, and how it was read.
CREATE TABLE _hiersql.loads (
    load_id INTEGER NOT NULL,
    loaded_at TIMESTAMP NOT NULL,
    part VARCHAR NOT NULL,  -- interactions, items or users
    source VARCHAR NOT NULL,
    encoding VARCHAR,
    rows BIGINT NOT NULL,
    loaded BIGINT NOT NULL,
    duplicate BIGINT NOT NULL,
    anonymous BIGINT NOT NULL,
    returns BIGINT NOT NULL,
    blank BIGINT NOT NULL,
    rejected BIGINT NOT NULL,
    has_portions BOOLEAN,
    portion_scale DOUBLE,
    date_order VARCHAR,
    header VARCHAR NOT NULL,  -- its column names, normalized and sorted
    columns VARCHAR NOT NULL,  -- JSON of the explicit columns by role, which later loads with this header reuse
    content VARCHAR,  -- the digest of its interactions, if they have no times
    signature VARCHAR,  -- a digest of the file's path, size, times and read options, to skip an unchanged file
    erased BIGINT DEFAULT 0,
    rating_scale DOUBLE[],  -- the lowest and the highest rating
    min_rating DOUBLE,  -- rows with a lower rating were stored as the event kind `low_rating`
    anonymous_users VARCHAR[]  -- the explicit ids that mean no user, which later loads reuse
);

-- At most one row: the time after which the log has only a few isolated rows. See `loads/update_time_limit`.
CREATE TABLE _hiersql.time_limit (max_time TIMESTAMP NOT NULL);

CREATE TABLE _hiersql.rejected_rows (
    load_id INTEGER NOT NULL,
    line BIGINT NOT NULL,
    reason VARCHAR NOT NULL,
    text VARCHAR
);
