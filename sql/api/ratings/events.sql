-- A qualified interaction under the title that it counts for. Repeats are kept.
CREATE OR REPLACE MACRO events(target, min_portion := NULL, since := NULL, before := NULL) AS TABLE
WITH parameters AS MATERIALIZED (
    SELECT
        defaults.target AS target_name,
        defaults.mixed,
        coalesce(min_portion, defaults.min_portion) AS resolved_min_portion
    FROM _hiersql.target(target) AS defaults
),
windowed AS NOT MATERIALIZED (FROM _hiersql.filter_window('_hiersql.interactions', since, before))
SELECT user_keys.user_id, titles.kind, titles.id, title_events.portion, title_events.time
FROM _hiersql.title_events(
    'windowed',
    (SELECT target_name FROM parameters),
    (SELECT mixed FROM parameters),
    (SELECT resolved_min_portion FROM parameters)
) AS title_events
JOIN _hiersql.user_keys USING (user_key)
JOIN _hiersql.titles USING (title_key);

COMMENT ON MACRO TABLE events IS
'Qualified interactions under the titles of a target, repeats kept: user_id, kind, id, portion, time.';
