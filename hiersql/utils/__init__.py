"""General utilities: errors, logging, thread pools and file output."""
