"""Hierarchies over the items, their transitive closure, and the targets that they define."""

from hiersql.hierarchies.closure import drop_hierarchy, refresh_hierarchies

__all__ = ["drop_hierarchy", "refresh_hierarchies"]
