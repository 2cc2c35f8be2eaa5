-- A hierarchy, with its definition and its size.
CREATE OR REPLACE VIEW hierarchies AS
SELECT
    hierarchies.hierarchy,
    hierarchies.definition ->> 'form' AS form,
    hierarchies.mixed,
    hierarchies.ordered,
    (SELECT count(*) FROM _hiersql.segments AS segments WHERE segments.hierarchy = hierarchies.hierarchy) AS segments,
    (
        SELECT count(DISTINCT closure.item_key)
        FROM _hiersql.closure AS closure
        WHERE closure.hierarchy = hierarchies.hierarchy
    ) AS items,
    hierarchies.definition
FROM _hiersql.hierarchies AS hierarchies;

COMMENT ON VIEW hierarchies IS 'Each hierarchy: its form (path, attribute or edges), its size and its definition.';
