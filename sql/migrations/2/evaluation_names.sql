-- Format 2 renames a column of the runs, and the report's private views.
DROP VIEW IF EXISTS _hiersql.contenders;
DROP VIEW IF EXISTS _hiersql.standings;
ALTER TABLE _hiersql.runs RENAME cell TO config_digest;
