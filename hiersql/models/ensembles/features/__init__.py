"""The feature extractors of the blend and the selector."""
