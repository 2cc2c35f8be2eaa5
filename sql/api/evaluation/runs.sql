-- One configuration of one model, evaluated under one protocol.
CREATE OR REPLACE VIEW runs AS
SELECT
    runs.run_id,
    runs.created_at,
    runs.target,
    runs.protocol,
    runs.split,
    runs.model,
    runs.params,
    runs.seed,
    runs.fingerprint,
    runs.fingerprint IS DISTINCT FROM target_fingerprints.fingerprint
        OR NOT list_has_all(target_fingerprints.inputs, runs.inputs) AS stale,
    runs.version,
    runs.duration
FROM _hiersql.runs
LEFT JOIN _hiersql.target_fingerprints USING (target);

COMMENT ON VIEW runs IS
'Every evaluation, with its parameters, split, seed, data fingerprint and seconds. stale: its data has changed since.';
