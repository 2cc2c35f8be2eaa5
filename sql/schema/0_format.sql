-- The private schema, and a one-row table with the format version and the digest of the installed definitions.
CREATE SCHEMA _hiersql;

CREATE TABLE _hiersql.format (format_version INTEGER, definitions VARCHAR);
INSERT INTO _hiersql.format VALUES (NULL, NULL);

-- One row per public view or macro that hiersql installed.
-- Replacing an object drops its comment, which identifies it as user-defined.
CREATE TABLE _hiersql.installed (name VARCHAR NOT NULL, kind VARCHAR NOT NULL, comment VARCHAR);

-- One row per part of the data (interactions, items, users, event_kinds, 'hierarchy ' || name), with its digest.
CREATE TABLE _hiersql.fingerprints (part VARCHAR NOT NULL, fingerprint VARCHAR NOT NULL);
