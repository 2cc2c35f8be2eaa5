-- A segment of a hierarchy.
CREATE OR REPLACE VIEW segments AS
SELECT hierarchy, level, segment_id, label, size, top, segment_key NOT IN (FROM _hiersql.unavailable_titles) AS in_catalog
FROM _hiersql.segments;

COMMENT ON VIEW segments IS
'Each series, genre or other segment. size counts its items; top marks the top level; in_catalog is true if one of its items is in the catalog.';
