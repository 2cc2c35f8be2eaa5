-- The state that persists after an erasure.

-- An erased user, as the SHA-256 of the salt and the id. All rows have the same salt.
CREATE TABLE _hiersql.erasures (salt VARCHAR NOT NULL, user_hash VARCHAR NOT NULL);

-- The one row of counters that never decrease: a user key is not reused, and a command detects a concurrent erasure.
CREATE TABLE _hiersql.counters (last_user_key INTEGER NOT NULL, erasure_count INTEGER NOT NULL);
INSERT INTO _hiersql.counters VALUES (0, 0);
