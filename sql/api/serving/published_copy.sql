-- The publication time: one row in a published copy, and none in a warehouse.
CREATE OR REPLACE VIEW published_copy AS
SELECT published_at FROM _hiersql.publication;

COMMENT ON VIEW published_copy IS 'The UTC time at which `publish` wrote this copy. A warehouse has no row.';
