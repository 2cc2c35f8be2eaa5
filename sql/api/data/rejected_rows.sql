-- A row that could not be read and was skipped.
CREATE OR REPLACE VIEW rejected_rows AS
SELECT rejects.load_id, loads.source, rejects.line, rejects.reason, rejects.text
FROM _hiersql.rejected_rows AS rejects
JOIN _hiersql.loads AS loads USING (load_id);

COMMENT ON VIEW rejected_rows IS 'Rows that --skip-bad-rows skipped, with their line and the reason.';
