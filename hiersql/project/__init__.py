"""Projects: pipelines of `Warehouse` calls, defined in a TOML file."""

from hiersql.project.runner import run

__all__ = ["run"]
