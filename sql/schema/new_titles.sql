-- The titles that a recommender has no training rating of. `new_titles/refresh` derives these tables.

-- A recommender, and the state of the catalog that its rows below were derived from.
CREATE TABLE _hiersql.new_title_inputs (
    recommender_key INTEGER NOT NULL,
    last_item_key INTEGER NOT NULL,  -- at training. An item with a higher key was loaded afterwards.
    fingerprint VARCHAR,  -- of `new_title_fingerprint`; NULL before the first refresh
    digest UBIGINT  -- of the rows below; NULL if there are none
);

-- A title of a recommender that has titles from after its training: those, and the rows of `trained_titles`.
CREATE TABLE _hiersql.served_titles (
    recommender_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    title_index INTEGER NOT NULL,  -- among all these titles; breaks score ties
    popularity DOUBLE NOT NULL,
    user_count INTEGER NOT NULL,
    id VARCHAR NOT NULL
);

-- A title and one of its segments, if that segment has a new title and another title.
CREATE TABLE _hiersql.title_segments (
    recommender_key INTEGER NOT NULL,
    segment_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    is_new BOOLEAN NOT NULL,
    weight FLOAT NOT NULL  -- the title's relevance per share of a history in the segment
);
