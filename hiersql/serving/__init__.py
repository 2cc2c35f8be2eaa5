"""Training recommenders, storing them in the warehouse, and serving their lists."""
