"""`hiersql serve`: a read-only HTTP API over the recommenders of a published copy. It needs the extra `server`."""
