-- Format 2 renames private columns.
ALTER TABLE _hiersql.user_metrics RENAME stranger_id TO unknown_user_id;
