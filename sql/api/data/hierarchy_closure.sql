-- An item and one of its ancestor segments, once.
CREATE OR REPLACE VIEW hierarchy_closure AS
SELECT closure.hierarchy, segments.level, segments.segment_id, items.item_id, closure.position
FROM _hiersql.closure AS closure
JOIN _hiersql.segments AS segments USING (segment_key)
JOIN _hiersql.item_keys AS items USING (item_key);

COMMENT ON VIEW hierarchy_closure IS
'Each item under each ancestor segment, at any depth. position is its rank there, if the hierarchy is ordered.';
