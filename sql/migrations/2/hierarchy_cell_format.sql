-- A hierarchy of format 1 has no cell format, and keeps its segments.
ALTER TABLE _hiersql.hierarchies ADD COLUMN cell_format JSON;
