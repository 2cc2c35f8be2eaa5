"""Loading of a warehouse's ratings and side data into the arrays that models read."""

from hiersql.datasets.loader import apply_target_defaults, load_dataset

__all__ = ["apply_target_defaults", "load_dataset"]
