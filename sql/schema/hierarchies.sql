-- Hierarchies, their closure, and the targets that they define.
CREATE TABLE _hiersql.hierarchies (
    hierarchy VARCHAR NOT NULL,
    definition JSON NOT NULL,
    mixed BOOLEAN NOT NULL,
    ordered BOOLEAN NOT NULL,
    cell_format JSON  -- how its cells are read; NULL if it was defined in format 1
);

-- The rows of a hierarchy that came from a file. `cells` holds the path, the attribute, or an edge's
-- parent, child_kind, level, child_label and child_level.
CREATE TABLE _hiersql.hierarchy_rows (
    hierarchy VARCHAR NOT NULL,
    child VARCHAR NOT NULL,
    cells VARCHAR[] NOT NULL,
    order_cells VARCHAR[] NOT NULL
);

-- Every segment that ever existed, since trained models refer to its key. `skipped` counts the empty fields of
-- its path: the type A/x of an item without a category is not the category A/x.
CREATE TABLE _hiersql.segment_keys (
    segment_key INTEGER NOT NULL,
    hierarchy VARCHAR NOT NULL,
    segment_id VARCHAR NOT NULL,
    skipped INTEGER NOT NULL
);

-- Segment keys are negative and never change, so a title's key is its item's or its segment's.
CREATE TABLE _hiersql.segments (
    segment_key INTEGER NOT NULL,
    hierarchy VARCHAR NOT NULL,
    segment_id VARCHAR NOT NULL,
    label VARCHAR,
    level VARCHAR NOT NULL,
    size INTEGER NOT NULL,  -- the number of items under it
    top BOOLEAN NOT NULL DEFAULT false  -- whether it is a title of the target HIERARCHY
);

-- An item and one of its ancestor segments, once. `position` is its rank there, if the hierarchy is ordered.
CREATE TABLE _hiersql.closure (
    hierarchy VARCHAR NOT NULL,
    segment_key INTEGER NOT NULL,
    item_key INTEGER NOT NULL,
    position INTEGER
);

-- `items`, each HIERARCHY and each HIERARCHY.LEVEL, with the defaults of its ratings.
CREATE TABLE _hiersql.targets (
    target VARCHAR NOT NULL,
    hierarchy VARCHAR,
    level VARCHAR,
    mixed BOOLEAN NOT NULL,  -- an item under none of its segments is a title itself
    aggregation VARCHAR NOT NULL DEFAULT 'sum',
    c DOUBLE NOT NULL DEFAULT 1,
    max_val DOUBLE NOT NULL DEFAULT 1,
    min_portion DOUBLE NOT NULL DEFAULT 0.5
);
INSERT INTO _hiersql.targets (target, mixed) VALUES ('items', true);

-- The closure restricted to each target's segments.
CREATE TABLE _hiersql.members (
    target VARCHAR NOT NULL,
    item_key INTEGER NOT NULL,
    segment_key INTEGER NOT NULL,
    size INTEGER NOT NULL
);
