-- Every kind of object that a user may add to a warehouse.
CREATE SCHEMA mine;
CREATE TYPE mood AS ENUM ('good', 'bad');
CREATE SEQUENCE numbers;
CREATE TABLE mine.shelves (id INTEGER PRIMARY KEY DEFAULT nextval('numbers'), mood mood, twice INTEGER AS (2 * id));
INSERT INTO mine.shelves (mood) VALUES ('good'), ('bad');
CREATE TABLE mine.books (shelf INTEGER REFERENCES mine.shelves (id));
INSERT INTO mine.books VALUES (2);
CREATE TABLE mine.tree (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES mine.tree (id));
INSERT INTO mine.tree VALUES (3, NULL); INSERT INTO mine.tree VALUES (2, 3); INSERT INTO mine.tree VALUES (1, 2);
CREATE TABLE "my ""notes"";" AS SELECT 7 AS user_key, 1 AS run_id, '=1' AS note;
CREATE INDEX by_note ON "my ""notes"";" (note);
CREATE VIEW busy_days AS SELECT time::DATE AS day, count(*) AS views FROM interactions GROUP BY ALL;
CREATE MACRO doubled(x) AS 2 * x;
COMMENT ON VIEW busy_days IS 'my view';
COMMENT ON MACRO doubled IS 'my macro';
COMMENT ON COLUMN mine.shelves.mood IS 'my column';
