-- Temporary macros that parse one field.

-- name: create_macros
-- `try_parse_number` and `try_parse_time` are the fast path: they run on every source row and recognize only common
-- formats. values.sql parses the remaining text, once per distinct value.
--
-- The test of both ends spares most fields `trim`, which takes six times as long.
CREATE OR REPLACE TEMP MACRO trim_whitespace(field) AS
CASE
    WHEN ascii(field) BETWEEN 33 AND 159 AND ascii(substring(field, -1)) BETWEEN 33 AND 159 THEN field
    ELSE trim(field, ' ' || chr(9) || chr(10) || chr(160) || chr(65279))
END;

CREATE OR REPLACE TEMP MACRO is_missing(field) AS
lower(trim_whitespace(field)) IN ('', 'nan', 'nat', 'na', 'n/a', '#n/a', '<na>', 'null', 'none', '\n', '-');

-- Whether text needs no trimming or Unicode normalization, and is neither a float nor a marker of a missing value.
CREATE OR REPLACE TEMP MACRO is_plain_id(field) AS
coalesce(regexp_full_match(field, '[0-9A-Za-z_#-]{5,}|[0-9]+'), false);

CREATE OR REPLACE TEMP MACRO try_parse_number(field) AS
CASE
    WHEN typeof(field) = 'FLOAT' THEN try_cast(field::VARCHAR AS DOUBLE)
    WHEN typeof(field) = 'INTERVAL' THEN epoch(try_cast(field AS INTERVAL))
    ELSE try_cast(field AS DOUBLE)
END;

-- From 1980 to 2030 the magnitude of an epoch determines its unit, and it cannot be a date without separators.
CREATE OR REPLACE TEMP MACRO try_parse_epoch(number) AS
make_timestamp(
    CASE
        WHEN number BETWEEN 3e8::BIGINT AND 19e8::BIGINT THEN number * 1000000
        WHEN number BETWEEN 3e11::BIGINT AND 19e11::BIGINT THEN number * 1000
        WHEN number BETWEEN 3e14::BIGINT AND 19e14::BIGINT THEN number
        WHEN number BETWEEN 3e17::BIGINT AND 19e17::BIGINT THEN number // 1000
    END
);

CREATE OR REPLACE TEMP MACRO try_parse_time(field) AS
CASE
    WHEN typeof(field) LIKE 'TIMESTAMP%' OR typeof(field) = 'DATE' THEN try_cast(field AS TIMESTAMP)
    WHEN typeof(field) IN ('INTEGER', 'BIGINT', 'UINTEGER') THEN try_parse_epoch(try_cast(field AS BIGINT))
    WHEN typeof(field) <> 'VARCHAR' THEN NULL
    -- A cast to TIMESTAMP silently drops an offset, a zone or a PM, so only exact patterns are cast.
    -- LIKE covers the usual ones, at a third of the cost of a regular expression.
    WHEN CASE strlen(field::VARCHAR)
        WHEN 19 THEN field::VARCHAR LIKE '____-__-_____:__:__'
        WHEN 20 THEN field::VARCHAR LIKE '____-__-_____:__:__Z'
        WHEN 22 THEN field::VARCHAR LIKE '____-__-_____:__:__+00'
        WHEN 24 THEN field::VARCHAR LIKE '____-__-_____:__:__.___Z'
        WHEN 25 THEN field::VARCHAR LIKE '____-__-_____:__:__+00:00'
        WHEN 10 THEN field::VARCHAR LIKE '____-__-__'
    END THEN try_cast(field AS TIMESTAMP)
    WHEN field::VARCHAR LIKE '____-%' THEN
        CASE
            WHEN regexp_full_match(field::VARCHAR, '.{11}\d\d:\d\d(:\d\d(\.\d+)?Z?)?') THEN try_cast(field AS TIMESTAMP)
            WHEN regexp_full_match(field::VARCHAR, '.{11}\d\d:\d\d:\d\d(\.\d+)?[+-]\d\d(:?\d\d)?')
                THEN make_timestamp(epoch_us(try_cast(field::VARCHAR AS TIMESTAMPTZ)))
        END
    WHEN NOT contains(field::VARCHAR, '.') AND NOT contains(field::VARCHAR, '/')
        THEN try_parse_epoch(try_cast(field AS BIGINT))
END;

-- The H:MM[:SS] [AM|PM] after a short date. The two are parsed separately, since there are few distinct dates.
CREATE OR REPLACE TEMP MACRO try_parse_time_of_day(field) AS
CASE
    WHEN NOT (instr(field, ' ') BETWEEN 6 AND 14 AND instr(field, ':') - instr(field, ' ') BETWEEN 2 AND 3) THEN NULL
    WHEN suffix(field, 'M') THEN CASE strlen(field) - instr(field, ':')
        WHEN 5 THEN try_strptime(substring(field, instr(field, ' ') + 1), '%I:%M %p')
        WHEN 8 THEN try_strptime(substring(field, instr(field, ' ') + 1), '%I:%M:%S %p')
    END
    ELSE CASE strlen(field) - instr(field, ':')
        WHEN 2 THEN try_strptime(substring(field, instr(field, ' ') + 1), '%H:%M')
        WHEN 5 THEN try_strptime(substring(field, instr(field, ' ') + 1), '%H:%M:%S')
    END
END::TIME;

CREATE OR REPLACE TEMP MACRO strip_time_of_day(field, keep_time) AS
if(keep_time OR try_parse_time_of_day(field) IS NULL, field, left(field, instr(field, ' ') - 1));

-- Moves the year of `Sun Jul 30 07:44:10 -0700 2017` before the time, and removes a zone's name after an offset.
CREATE OR REPLACE TEMP MACRO rewrite_verbose_time(field) AS
CASE WHEN NOT contains(field, ':') THEN field ELSE regexp_replace(
    regexp_replace(field, '^(\D+\d\d? )(\d\d?:\d\d.*) (\d{4})$', '\1\3 \2'),
    '(:\d\d.*[+-]\d\d:?\d\d) ?[ (\[][^:]+$',
    '\1'
) END;

-- The abbreviation of a time zone directly after a time of day, or ''.
CREATE OR REPLACE TEMP MACRO extract_zone(field) AS
regexp_extract(field, ':\d\d(?:[.,]\d+)? ?(?:[AP]M )?([A-Z]{3,4})\b', 1);

-- The hours by which a zone is ahead of UTC. NULL for an abbreviation that is unknown or, like IST, ambiguous.
CREATE OR REPLACE TEMP MACRO get_zone_offset(zone, is_american) AS
CASE WHEN zone = 'CST' AND is_american THEN -6 WHEN zone <> '' THEN MAP {
    'UTC': 0, 'GMT': 0, 'WET': 0, 'WEST': 1, 'BST': 1, 'CET': 1, 'CEST': 2, 'EET': 2, 'EEST': 3, 'MSK': 3,
    'HKT': 8, 'SGT': 8, 'JST': 9, 'KST': 9, 'AEST': 10, 'AEDT': 11, 'NZST': 12, 'NZDT': 13,
    'EDT': -4, 'EST': -5, 'CDT': -5, 'MDT': -6, 'MST': -7, 'PDT': -7, 'PST': -8, 'AKDT': -8, 'AKST': -9, 'HST': -10
}[zone] END;

-- A date with a month name, such as 31 Jan 2024 or January 31, 2024.
CREATE OR REPLACE TEMP MACRO parse_month_name_date(field) AS
try_strptime(
    trim(regexp_replace(field, '[ ,./-]+', ' ', 'g')), ['%d %b %y', '%d %b %Y', '%d %B %Y', '%b %d %Y', '%B %d %Y']
);

-- A date with the year first, or with a month name and a four-digit year.
CREATE OR REPLACE TEMP MACRO parse_unambiguous_date(field) AS
CASE
    WHEN regexp_full_match(field, '\d{4}[./]\d\d?[./]\d\d?') THEN try_cast(translate(field, './', '--') AS DATE)
    WHEN regexp_full_match(field, '[\w ,./-]{5,15}\D\d{4}') THEN parse_month_name_date(field)::DATE
END;

-- 0.5, 0,5, 50% or 1:30:00 (in seconds). 1.299 is 1299, unless other values of its column show `has_decimal_points`.
CREATE OR REPLACE TEMP MACRO parse_formatted_number(field, has_decimal_points) AS
CASE
    WHEN regexp_full_match(field, '\d+:\d\d(:\d\d(\.\d+)?)?')
        THEN list_reduce(string_split(field, ':')::DOUBLE[], lambda total, part: total * 60 + part)
    WHEN suffix(field, '%') THEN round(try_cast(replace(trim_whitespace(field[:-2]), ',', '.') AS DOUBLE) / 100, 12)
    WHEN has_decimal_points AND regexp_full_match(field, '-?\d+\.\d+') THEN field::DOUBLE
    WHEN regexp_full_match(field, '-?\d{1,3}([''’]\d{3})+(\.\d+)?') THEN regexp_replace(field, '[''’]', '', 'g')::DOUBLE
    WHEN regexp_full_match(field, '-?\d{1,3}([ .\x{A0}\x{202F}]\d{3})+(,\d+)?')
        THEN replace(regexp_replace(field, '[^\d,-]', '', 'g'), ',', '.')::DOUBLE
    ELSE try_cast(replace(field, ',', '.') AS DOUBLE)
END;

CREATE OR REPLACE TEMP MACRO format_parse_error(role_name, field) AS concat('unreadable ', role_name, ' ''', field, '''');
