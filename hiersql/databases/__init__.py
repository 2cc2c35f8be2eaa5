"""Tables and queries of PostgreSQL and SQLite, through the ADBC drivers, which are imported on first use."""
