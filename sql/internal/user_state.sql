-- The per-user state of recommenders, and the data that it derives from.

-- Whether SQL serves a scorer of this type from stored candidates or vectors, which writes must keep current.
CREATE OR REPLACE MACRO _hiersql.has_user_state(scorer_type) AS scorer_type IN ('vectors', 'lists');

-- One row: a digest of all loaded data and hierarchies.
CREATE OR REPLACE VIEW _hiersql.data_fingerprint AS
SELECT md5(string_agg(part || fingerprint ORDER BY part)) AS fingerprint FROM _hiersql.fingerprints;
