-- A target, with the defaults of its ratings.
CREATE OR REPLACE VIEW targets AS
SELECT
    targets.target,
    targets.hierarchy,
    targets.level,
    targets.mixed,
    (
        SELECT count(DISTINCT members.segment_key)
        FROM _hiersql.members AS members
        WHERE members.target = targets.target
    ) AS segments,
    targets.aggregation,
    targets.c,
    targets.max_val,
    targets.min_portion
FROM _hiersql.targets AS targets;

COMMENT ON VIEW targets IS 'What can be recommended: items, HIERARCHY or HIERARCHY.LEVEL, with its stored defaults.';
