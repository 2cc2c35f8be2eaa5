"""Recommenders that are loaded once from a published copy, and serve requests from memory."""
