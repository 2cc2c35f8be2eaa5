-- Format 2 stores the outcome of each trial, and a run's share of repeated titles.
ALTER TABLE _hiersql.trials ADD COLUMN status VARCHAR;
UPDATE _hiersql.trials SET status = CASE
    WHEN note IS NULL THEN 'completed'
    WHEN note = 'Stopped: out of time.' THEN 'timed_out'
    ELSE 'failed'
END;
ALTER TABLE _hiersql.runs ADD COLUMN repeat_share DOUBLE;
