-- An item to play or buy within a segment. An item returns itself, so any row of `recommend` is a valid input.
CREATE OR REPLACE MACRO next_items(
    target, "user", id, n := NULL, kind := NULL, scored_by := NULL,
    recent := NULL, user_attributes := NULL, user_id := NULL
) AS TABLE
FROM _hiersql.rank_next_items(
    target, _hiersql.select_user("user", user_id), id, n, kind, scored_by, recent, user_attributes
);

COMMENT ON MACRO TABLE next_items IS
'What to play or buy inside a segment: the episode to go on with, or the user''s best items. rank, kind, id, label, score, source.';
