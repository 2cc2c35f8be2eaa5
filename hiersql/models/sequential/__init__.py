"""Models that read the order of interactions."""
