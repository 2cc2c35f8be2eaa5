-- Format 2 reads ratings and placeholder user ids, and keeps isolated late rows from setting the reference time.
CREATE TABLE _hiersql.time_limit (max_time TIMESTAMP NOT NULL);

ALTER TABLE _hiersql.loads ADD COLUMN rating_scale DOUBLE[];
ALTER TABLE _hiersql.loads ADD COLUMN min_rating DOUBLE;
ALTER TABLE _hiersql.loads ADD COLUMN anonymous_users VARCHAR[];

-- The roles that format 1 did not find under a header stay disabled for it, so an append reads it as before.
CREATE TEMP TABLE format_1_headers AS
SELECT
    header,
    bool_and(content IS NOT NULL) OR (SELECT latest IS NULL FROM _hiersql.log_span) AS lacks_times,
    NOT bool_or(has_portions) AS lacks_portions
FROM _hiersql.loads
WHERE part = 'interactions' AND loaded > 0
GROUP BY header;

UPDATE _hiersql.loads
SET
    columns = json_merge_patch(
        '{"rating": ""}',
        if(lacks_times, '{"time": ""}', '{}'),
        if(lacks_portions, '{"portion": ""}', '{}'),
        columns
    ),
    -- A placeholder that is a stored user stays one.
    anonymous_users = CASE WHEN EXISTS (
        FROM _hiersql.user_keys
        WHERE regexp_full_match(
            lower(user_id),
            '\(?null\)?|none|nil|nan|#?n/a|<na>|undefined|\(not set\)|guest|anon(ymous)?|unknown|\[deleted\]|-1|[?0-]+'
        )
    ) THEN [] END
FROM format_1_headers
WHERE loads.part = 'interactions' AND loads.header = format_1_headers.header;

DROP TABLE format_1_headers;
