-- The audience macros, for Python and the command line.

-- name: get
-- A rank in a title's audience.
FROM audience($recommender, $id, n := $top_n, kind := $kind);

-- name: backtest
-- A method of selecting users, with its conversion.
FROM audience_backtest($recommender, $id, n := $top_n, kind := $kind, days := epoch($window::INTERVAL) / 86400);
