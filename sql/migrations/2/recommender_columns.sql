-- Format 2 renames private columns of the recommenders' tables.
ALTER TABLE _hiersql.recommenders RENAME shape TO scorer_type;
ALTER TABLE _hiersql.recommenders RENAME standing TO rule_overrides;
ALTER TABLE _hiersql.trained_titles RENAME place TO title_index;
ALTER TABLE _hiersql.trained_titles RENAME viewers TO user_count;
