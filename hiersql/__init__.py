"""A SQL-first recommender for hierarchical catalogues, in one DuckDB file."""

import lazy_loader

# The exports of __init__.pyi are imported on first use, so that `hiersql --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
