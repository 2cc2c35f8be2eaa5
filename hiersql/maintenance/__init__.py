"""Warehouse maintenance: the summary of its contents, dropping objects and erasing users."""
