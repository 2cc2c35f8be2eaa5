"""Rendering the Jinja templates of `sql/templates/`. Every printed value is quoted, unless it is `Sql`."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket
from jinja2.runtime import Context, Macro

from hiersql.db import Sql, queries, quote_literal
from hiersql.utils import disk_cache


def get_template(name: str) -> jinja2.Template:
    return _get_environment(queries.ROOT).get_template(f"{name}.sql.j2")


def render_template(name: str, /, **variables: Any) -> Sql:
    return Sql(get_template(name).render(variables))


def to_sql_constant(value: Any) -> Sql:
    """Return `value` as a SQL constant. A list becomes a LIST, and a tuple a STRUCT without field names."""
    match value:
        case Sql():
            return value
        case str():
            return quote_literal(value)
        case None:
            return Sql("NULL")
        case bool():
            return Sql(str(value).lower())
        case int():
            # After a minus sign in a template, a bare negative number would start a comment.
            return Sql(value if value >= 0 else f"({value})")
        case float():
            # DuckDB parses an unquoted literal as DECIMAL, and has none for infinity.
            return Sql(f"{quote_literal(repr(float(value)))}::DOUBLE")
        case list():
            return Sql(f"[{', '.join(map(to_sql_constant, value))}]")
        case tuple():
            return Sql(f"({', '.join(map(to_sql_constant, value))})")
    # Formatting a StrictUndefined raises the UndefinedError that names the variable.
    raise TypeError(f"A template cannot print the {type(value).__name__} {value} as SQL.")


def _to_cte_name(name: str) -> Sql:
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not a CTE name.")
    return Sql(name)


class _SqlContext(Context):
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Mark the output of a Jinja macro as `Sql`, since its values are quoted already."""
        result = super().call(function, *args, **kwargs)
        return Sql(result) if isinstance(function, Macro) else result


class _DiskBytecodeCache(jinja2.BytecodeCache):
    """Compiling the templates takes ten times as long as rendering them."""

    def load_bytecode(self, bucket: Bucket) -> None:
        if bytecode := disk_cache.read_entry(self._compute_key(bucket)):
            bucket.bytecode_from_string(bytecode)

    def dump_bytecode(self, bucket: Bucket) -> None:
        disk_cache.write_entry(self._compute_key(bucket), bucket.bytecode_to_string())

    def _compute_key(self, bucket: Bucket) -> str:
        # The bytecode also depends on the options of the environment, which this file sets.
        inputs = [
            bucket.key,
            bucket.checksum,
            Path(__file__).read_text("utf-8"),
            jinja2.__version__,
            sys.version,
        ]
        return disk_cache.compute_key("template", inputs)


@cache
def _get_environment(root: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(root / "templates"),
        undefined=jinja2.StrictUndefined,
        finalize=to_sql_constant,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        bytecode_cache=_DiskBytecodeCache(),
    )
    environment.context_class = _SqlContext
    environment.globals["cte"] = _to_cte_name
    return environment
