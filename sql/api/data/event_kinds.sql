-- An event kind that occurs in the interactions or has stored settings.
CREATE OR REPLACE VIEW event_kinds AS
SELECT
    event,
    coalesce(kinds.weight, 1) AS weight,
    coalesce(kinds.seen, true) AS seen,
    coalesce(counts.interactions, 0) AS interactions
FROM _hiersql.event_counts AS counts
FULL JOIN _hiersql.event_kinds AS kinds USING (event);

COMMENT ON VIEW event_kinds IS 'Each kind of event, with its weight and whether it makes a title seen.';
