-- Format 2 remembers erasures, and counts user keys so that none is reused.
CREATE TABLE _hiersql.erasures (salt VARCHAR NOT NULL, user_hash VARCHAR NOT NULL);

-- A training that overlapped an erasure may have stored rows under a key that no user has.
CREATE TABLE _hiersql.counters (last_user_key INTEGER NOT NULL, erasure_count INTEGER NOT NULL);
INSERT INTO _hiersql.counters
SELECT coalesce(max(user_key), 0), 0
FROM (
    SELECT user_key FROM _hiersql.user_keys
    UNION ALL SELECT user_key FROM _hiersql.candidates
    UNION ALL SELECT user_key FROM _hiersql.user_vectors
    UNION ALL SELECT user_key FROM _hiersql.trained_ratings
    UNION ALL SELECT user_key FROM _hiersql.recommendations
);

ALTER TABLE _hiersql.loads ADD COLUMN erased BIGINT DEFAULT 0;
