"""Demo datasets."""
