-- Format 2 records why a model failed on the current data.
ALTER TABLE _hiersql.recommenders ADD COLUMN scoring_error VARCHAR;
