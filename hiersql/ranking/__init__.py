"""Top-N ranking for all models: popularity penalty, exclusions, tie-breaking, rules and calibration."""
