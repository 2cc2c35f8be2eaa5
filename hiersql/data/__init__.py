"""The in-memory dataset that models and the ranker read."""
