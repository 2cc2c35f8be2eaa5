"""Offline evaluation: split protocols, folds, parameter grids and stored runs."""
