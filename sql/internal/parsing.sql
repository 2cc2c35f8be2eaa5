-- Parsing of item attributes, and tests for erased ids.

-- A value of any type as text, or NULL if it is empty. A nested value becomes JSON, and the float 12.0 becomes 12.
CREATE OR REPLACE MACRO _hiersql.to_text(field) AS
CASE
    WHEN trim(field::VARCHAR) IN ('', 'NaN', 'nan') THEN NULL
    WHEN regexp_matches(typeof(field), '\]$|^(STRUCT|MAP)') THEN to_json(field)::VARCHAR
    WHEN typeof(field) IN ('FLOAT', 'DOUBLE') THEN regexp_replace(field::VARCHAR, '\.0$', '')
    ELSE trim(field::VARCHAR)
END;

-- The natural sort key of a list of text values: numbers compare as numbers, also inside text (S2 < S10); NULL is last.
CREATE OR REPLACE MACRO _hiersql.sort_key(fields) AS
list_transform(fields, lambda field: {
    'number': try_cast(field AS DOUBLE),
    'words': list_transform(
        regexp_extract_all(field, '\d+|\D+'),
        lambda word: CASE WHEN regexp_matches(word, '^\d') THEN lpad(word, 40, '0') ELSE lower(word) END
    )
});

-- Names without padding, and without those that mark a missing value.
CREATE OR REPLACE MACRO _hiersql.clean_names(names) AS
list_filter(
    list_transform(names, lambda name: trim(name)), lambda name: name NOT IN ('', 'NaN', 'nan', 'null', 'NULL', '\N')
);

-- The names in a field: a|b, ['a', 'b'], a JSON array, or names delimited by `separator`. A comma splits
-- only inside brackets. NaN and an empty field give an empty list.
CREATE OR REPLACE MACRO _hiersql.parse_list(field, separator := NULL) AS
_hiersql.clean_names(
    CASE
        WHEN field IS NULL THEN []::VARCHAR[]
        WHEN regexp_matches(field, '^\s*\[') AND json_valid(field) THEN json_extract_string(field, '$[*]')
        -- A list, tuple or set as Python prints it. NumPy omits the commas.
        WHEN regexp_full_match(
            field, '\s*[\[({]\s*((''([^''\\]|\\.)*''|"([^"\\]|\\.)*"|nan|None)\s*,?\s*)*[\])}]\s*'
        )
            THEN list_transform(
                regexp_extract_all(field, '''([^''\\]|\\.)*''|"([^"\\]|\\.)*"'),
                lambda quoted: regexp_replace(quoted[2:-2], '\\([''"\\])', '\1', 'g')
            )
        WHEN separator IS NOT NULL THEN string_split(field, separator::VARCHAR)
        WHEN regexp_full_match(field, '\s*(\[[^\[\]|]*\]|\{[^{}|:]*\})\s*')
            THEN list_transform(
                regexp_extract_all(trim(field)[2:-2], '\s*"[^"]*"|[^,]+'), lambda name: trim(name, ' "')
            )
        ELSE string_split(field, '|')
    END
);

-- Whether a text contains `word` with no adjacent letter or digit.
CREATE OR REPLACE MACRO _hiersql.contains_word(text, word) AS
CASE WHEN contains(text, word) THEN regexp_matches(text, '(^|[^\pL\pN])' || regexp_escape(word) || '($|[^\pL\pN])') END;

-- Whether a user id is erased. Without erasures the salt is NULL, so nothing is hashed.
CREATE OR REPLACE MACRO _hiersql.is_erased(id) AS
coalesce(
    sha256((SELECT any_value(salt) FROM _hiersql.erasures) || id) IN (SELECT user_hash FROM _hiersql.erasures), false
);
