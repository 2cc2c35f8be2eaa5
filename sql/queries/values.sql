-- Parsing and validating the staged numbers, portions, ratings and times.

-- name: parse_numbers
-- Parses the numbers that the fast path left as text. The text is kept if it has a unit (% or HH:MM).
UPDATE staged
SET
    {{role}} = CASE WHEN isfinite(parsed.number) THEN parsed.number END,
    {{text_column}} = CASE WHEN parsed.has_unit THEN parsed.field END,
    row_status = CASE WHEN NOT parsed.is_missing_value AND NOT coalesce(isfinite(parsed.number), false)
        THEN format_parse_error($role_name, parsed.field)
    END
FROM (
    SELECT
        field,
        parse_formatted_number(CASE
            -- In a column without a decimal comma, the comma of 1,200 is a thousands separator.
            WHEN $role_name <> 'portion'
                AND bool_and(regexp_full_match(signed_text, '[^,]*|-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?')) OVER ()
                THEN replace(signed_text, ',', '')
            ELSE signed_text
        END, bool_or(regexp_full_match(signed_text, '-?(0\.\d+|[\d,]+\.(\d\d?|\d{4,}))')) OVER ()) AS number,
        regexp_matches(field, '[%:]') AS has_unit,
        is_missing(field) AS is_missing_value
    FROM (
        -- Accounting writes a negative number as (5) or 5-.
        SELECT field, regexp_replace(replace(trim_whitespace(field), '−', '-'), '^\((\d.*)\)$|^(\d.*)-$', '-\1\2') AS signed_text
        FROM (SELECT DISTINCT {{text_column}} AS field FROM staged WHERE {{text_column}} IS NOT NULL)
    )
) AS parsed
WHERE staged.{{text_column}} = parsed.field AND staged.row_status IS NULL;

-- name: add_item_durations
-- Adds the duration of its item to each staged row.
ALTER TABLE staged ADD COLUMN duration DOUBLE;
ALTER TABLE staged ADD COLUMN duration_text VARCHAR;

UPDATE staged
SET duration = durations.number, duration_text = CASE WHEN durations.number IS NULL THEN durations.field END
FROM (
    SELECT item_id, try_parse_number({{column}}) AS number, {{column}}::VARCHAR AS field FROM _hiersql.item_attributes
) AS durations
WHERE staged.item = durations.item_id;

-- name: profile_portions
-- The one row with statistics of the portions that are unitless numbers.
SELECT
    count(*) AS value_count,
    count(*) FILTER (portion > 1) AS above_one_count,
    count(*) FILTER (portion > 2) AS above_two_count,
    count(*) FILTER (portion > 100) AS above_hundred_count,
    coalesce(bool_and(portion = floor(portion)), true) AS are_all_integers,
    max(portion) AS max_portion
FROM staged
WHERE portion >= 0 AND portion_text IS NULL AND row_status IS NULL;

-- name: scale_portions
-- Rescales the portions that are unitless numbers to the range 0 to 1.
UPDATE staged SET portion = round(portion / $scale, 12) WHERE portion_text IS NULL;

-- name: mark_invalid_portions
-- Rejects the rows whose portion is out of range, or NULL although its event kind has portions.
UPDATE staged
SET row_status = CASE
    WHEN portion < 0 THEN concat('negative portion ', portion)
    ELSE concat('portion ', portion, ' is too large for a rewatch (see ', $scale_option, ')')
END
WHERE (portion < 0 OR portion > $max_portion) AND row_status IS NULL;

UPDATE staged
SET row_status = 'no portion'
WHERE portion IS NULL
    AND row_status IS NULL
    AND rowid IN (
        SELECT row_index
        FROM valid_rows()
        WHERE portion IS NULL
            AND (
                event IS NULL
                OR event IN (SELECT event FROM valid_rows() WHERE portion IS NOT NULL AND event IS NOT NULL)
            )
    );

-- name: divide_watched
-- Sets portion = watched / duration. A value such as 1:30:00 is already in seconds.
UPDATE staged SET row_status = 'no duration' WHERE watched IS NOT NULL AND coalesce(duration, 0) <= 0 AND row_status IS NULL;

UPDATE staged
SET portion = round(
    watched * if(watched_text IS NULL, $watched_unit, 1) / (duration * if(duration_text IS NULL, $duration_unit, 1)), 12
)
WHERE row_status IS NULL;

-- The one row that says which columns have only such values, and whether a row has one beside a unitless number.
SELECT
    bool_and(watched_text IS NOT NULL) AS is_watched_formatted,
    bool_and(duration_text IS NOT NULL) AS is_duration_formatted,
    bool_or((watched_text IS NULL) <> (duration_text IS NULL)) AS has_mixed_formats,
    max(duration) AS max_duration
FROM staged
WHERE portion IS NOT NULL;

-- name: parse_rating_texts
-- Parses ratings such as 4/5, `4.0 out of 5 stars` or ★★★★☆, and verdicts as 1 or 0.
UPDATE staged
SET rating = parsed.number, rating_text = NULL
FROM (
    SELECT
        rating_text,
        CASE
            WHEN regexp_full_match(field, 'true|yes|liked?|(thumbs?[ _])?up|positive|recommended') THEN 1
            WHEN regexp_full_match(field, 'false|no|disliked?|(thumbs?[ _])?down|negative|not recommended') THEN 0
            WHEN regexp_full_match(field, '★+½?☆*') THEN len(trim(field, '½☆')) + contains(field, '½')::INTEGER / 2
            ELSE try_cast(
                replace(regexp_extract(field, '^([\d.,]+) ?((/|(out )?of) ?[\d.]+)? ?(stars?)?$', 1), ',', '.') AS DOUBLE
            )
        END AS number
    FROM (SELECT DISTINCT rating_text, lower(trim_whitespace(rating_text)) AS field FROM staged WHERE rating_text IS NOT NULL)
) AS parsed
WHERE staged.rating_text = parsed.rating_text AND parsed.number IS NOT NULL;

-- name: count_ratings
-- A rating, rounded up to a half step, with its number of valid rows. The bounds limit the number of steps.
SELECT
    ceil(2 * greatest(least(rating, 1e5), -1e5)) / 2 AS step,
    sum(row_count)::BIGINT AS row_count,
    bool_or(rating % 0.5 <> 0) AS has_fractions
FROM (SELECT rating, count(*) AS row_count FROM staged WHERE rating IS NOT NULL AND row_status IS NULL GROUP BY rating)
GROUP BY step;

-- name: mark_dislikes
-- Rejects the rows whose rating is outside the scale. Below the scale, 0 and -1 mean no rating.
UPDATE staged
SET row_status = concat('the rating ', rating, $reason)
WHERE (rating > $highest OR (rating < least($lowest, 0) AND rating <> -1)) AND row_status IS NULL;

-- A dislike is complete, so that it is never an abandoned view, whatever the min_portion.
UPDATE staged
SET event = $event, portion = 1
WHERE rating < $min_rating AND NOT (rating < $lowest AND rating IN (0, -1)) AND row_status IS NULL;

-- name: split_times
-- A distinct time that the fast path left as text, split into its parts.
CREATE OR REPLACE TEMP TABLE unparsed_times AS
WITH trimmed_times AS (
    SELECT time_text, if($has_pattern, trim_whitespace(time_text), rewrite_verbose_time(trim_whitespace(time_text))) AS field
    FROM (
        SELECT DISTINCT strip_time_of_day(time_text, $has_pattern) AS time_text
        FROM staged
        WHERE time_text IS NOT NULL AND row_status IS NULL
        OFFSET 0  -- keeps the filter below from being pushed down to every row
    )
    WHERE NOT is_missing(time_text)
),
split AS (
    SELECT
        time_text,
        field,
        CASE WHEN regexp_full_match(field, '-?\d+([.,]\d+)?') THEN replace(field, ',', '.')::DOUBLE END AS number,
        regexp_extract(
            field,
            '^(\d{4}|\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d?)\.?(?:$|[T, ]+(.*))',
            ['part1', 'part2', 'part3', 'time_of_day']
        ) AS parts
    FROM trimmed_times
)
SELECT time_text, field, number, parts.part1, parts.part2, parts.part3, parts.time_of_day FROM split;

-- The one row with examples of each date order, and statistics of the values that are numbers.
SELECT
    min(field) FILTER (len(part1) <= 2 AND try_cast(part1 AS INT) BETWEEN 13 AND 31
        AND try_cast(part2 AS INT) <= 12) AS day_first_example,
    min(field) FILTER (len(part1) <= 2 AND try_cast(part2 AS INT) BETWEEN 13 AND 31
        AND try_cast(part1 AS INT) <= 12) AS month_first_example,
    min(field) FILTER (try_cast(part1 AS INT) <= 12 AND try_cast(part2 AS INT) <= 12
        AND try_cast(part1 AS INT) <> try_cast(part2 AS INT)) AS ambiguous_example,
    min(field) FILTER (number IS NOT NULL) AS number_example,
    median(number) AS median_number,
    count(number) AS number_count,
    count(*) AS value_count,
    (SELECT count(time) FROM staged) AS parsed_count
FROM unparsed_times;

-- name: parse_times
-- Parses the times that the fast path left as text, with the column's date order, pattern or unit.
CREATE OR REPLACE TEMP TABLE parsed_times AS
WITH with_zones AS (
    SELECT
        *,
        CASE WHEN coalesce(contains($pattern::VARCHAR, '%Z'), true) THEN extract_zone(field) END AS zone
    FROM unparsed_times
),
-- A known abbreviation becomes UTC, and its offset is applied last. Other rows may show that CST is not China's.
in_utc AS (
    SELECT
        * REPLACE (
            if(offset_hours IS NULL, field, replace(field, zone, 'UTC')) AS field,
            if(offset_hours IS NULL, time_of_day, replace(time_of_day, zone, 'UTC')) AS time_of_day
        )
    FROM (
        SELECT *, get_zone_offset(zone, (SELECT bool_or(zone SIMILAR TO '[CEMP]DT|[EMP]ST') FROM with_zones)) AS offset_hours
        FROM with_zones
    )
),
with_dates AS (
    SELECT
        time_text,
        field,
        number,
        offset_hours,
        CASE
            WHEN len(part1) = 4 THEN try_strptime(concat_ws('-', part1, part2, part3), '%Y-%m-%d')
            WHEN part1 <> '' THEN try_strptime(
                CASE $date_order
                    WHEN 'month-first' THEN concat_ws('-', part3, part1, part2)
                    WHEN 'year-first' THEN concat_ws('-', part1, part2, part3)
                    ELSE concat_ws('-', part3, part2, part1)
                END,
                ['%y-%m-%d', '%Y-%m-%d']
            )
            WHEN number IS NULL THEN parse_month_name_date(
                regexp_replace(field, '^(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*|(at )?\d\d?:\d\d.*$', '', 'g')
            )
        END AS day,
        upper(CASE WHEN part1 <> '' THEN time_of_day ELSE regexp_extract(field, '\d\d?:\d\d.*$') END) AS time_of_day
    FROM in_utc
),
with_time_parts AS (
    SELECT
        *,
        regexp_extract(
            time_of_day,
            '^(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))?[ \x{202F}]*([AP])?(?:\.?M\.?)? *(?:Z|UTC|GMT)? *(?:([+-])(\d\d?):?(\d\d)?)?$',
            ['hour', 'minute', 'second', 'meridiem', 'sign', 'zone_hours', 'zone_minutes']
        ) AS parts
    FROM with_dates
),
with_times AS (
    SELECT
        time_text,
        CASE
            -- %Z guesses at abbreviations, so only a known one, a name such as Europe/Paris or an offset is passed to it.
            WHEN contains($pattern::VARCHAR, '%Z') AND offset_hours IS NULL
                AND NOT regexp_matches(field, '[a-z]/[A-Z]|:\d\d[.\d]* ?(Z|[+-]\d\d)') THEN NULL
            WHEN $pattern IS NOT NULL THEN try_strptime(field, coalesce($pattern, '%Y'))::TIMESTAMP
            WHEN number IS NOT NULL THEN CASE $unit
                WHEN 'digits' THEN try_strptime(rpad(regexp_replace(field, '\.0$', ''), 14, '0'), '%Y%m%d%H%M%S')
                WHEN 'excel' THEN try(TIMESTAMP '1899-12-30' + to_seconds(round(number * 86400)))
                ELSE try(make_timestamp(round(number * $microseconds)::BIGINT))
            END
            WHEN time_of_day = '' AND day IS NOT NULL THEN day
            WHEN day IS NULL THEN try_strptime(field, ['%Y%m%dT%H%M%S', '%Y%m%dT%H%M%SZ'])
            ELSE day::DATE + try_cast(concat_ws(
                ':',
                CASE parts.meridiem
                    WHEN '' THEN try_cast(parts.hour AS INT)
                    ELSE try_cast(parts.hour AS INT) % 12 + if(parts.meridiem = 'P', 12, 0)
                END,
                parts.minute,
                coalesce(nullif(replace(parts.second, ',', '.'), ''), '00')
            ) AS TIME) - to_minutes(
                if(parts.sign = '-', -1, 1) * (('0' || parts.zone_hours)::INT * 60 + ('0' || parts.zone_minutes)::INT)
            )
        END - to_hours(coalesce(offset_hours, 0)) AS time
    FROM with_time_parts
)
SELECT time_text, CASE WHEN year(time) BETWEEN 1000 AND 2200 THEN time END AS time FROM with_times;

UPDATE staged
SET
    time = if(parsed.time_text = staged.time_text, parsed.time, parsed.time::DATE + try_parse_time_of_day(staged.time_text)),
    row_status = CASE WHEN parsed.time IS NULL THEN format_parse_error('time', staged.time_text) END
FROM parsed_times AS parsed
WHERE strip_time_of_day(staged.time_text, $pattern IS NOT NULL) = parsed.time_text AND staged.row_status IS NULL;

-- name: find_date_like_epoch
-- At most one row: one of the first times as an epoch, if all of them are also valid as YYMMDDHHMM.
-- Real epochs are not, unless they are few or within a few minutes.
SELECT min(digits)
FROM (
    SELECT digits, try_strptime(digits, '%y%m%d%H%M') AS time
    FROM (SELECT DISTINCT lpad(epoch(time)::BIGINT::VARCHAR, 10, '0') AS digits FROM (FROM staged LIMIT 1000) WHERE isfinite(time))
)
HAVING count(time) = count(*) AND count(*) >= 10 AND count(DISTINCT time::DATE) >= 3;

-- name: mark_implausible_times
-- Rejects the rows with a future time, or with the zero of a program's calendar.
-- January 1970 holds zeros and epochs of the wrong unit, unless the whole log is counted from there.
UPDATE staged
SET row_status = concat('the time ', time, if(time > $max_time, ' is in the future', ' is a placeholder'))
WHERE row_status IS NULL AND (
    time > $max_time
    OR time < '1800-01-01'
    OR time BETWEEN '1899-12-29' AND '1900-01-02'
    OR time BETWEEN '1901-12-13' AND '1901-12-15'
    OR time = '1904-01-01'
    OR (
        time BETWEEN '1969-12-31' AND '1970-02-01'
        AND (SELECT max(time) >= '1990-01-01' OR (max(time) <= '1970-02-01' AND NOT $has_unit) FROM staged)
    )
);
