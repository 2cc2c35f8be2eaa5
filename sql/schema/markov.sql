-- The scorer of `markov`. A source is a title of a history or a segment of one. Its source_index is the title's
-- title_index, or for a segment a number after those. A title's prior is its `trained_titles.shared_score`.

-- An edge from a source to a title, with the weight by which each of the source's activations is multiplied.
CREATE TABLE _hiersql.markov_edges (
    recommender_key INTEGER NOT NULL,
    source_index INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    primary_weight FLOAT NOT NULL,
    secondary_weight FLOAT NOT NULL,
    walk_weight FLOAT NOT NULL
);

-- A title and one of its segments at training time.
CREATE TABLE _hiersql.markov_memberships (
    recommender_key INTEGER NOT NULL,
    title_key INTEGER NOT NULL,
    source_index INTEGER NOT NULL,
    segment_key INTEGER NOT NULL,
    membership FLOAT NOT NULL,  -- 1 / the number of the title's segments in that level
    segment_share FLOAT NOT NULL  -- the segment's share of all ratings
);
