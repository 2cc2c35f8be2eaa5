-- External data: Parquet files on a file system that Spark reads.

-- A load whose interactions are external.
CREATE TABLE _hiersql.outside_logs (
    load_id INTEGER NOT NULL,
    location VARCHAR NOT NULL,
    source VARCHAR NOT NULL  -- JSON: its files with their sizes and modification times, and the read options
);

-- A recommender whose lists for all users were written to an output directory.
CREATE TABLE _hiersql.outside_lists (
    recommender_key INTEGER NOT NULL,
    location VARCHAR NOT NULL,
    rows BIGINT NOT NULL
);
