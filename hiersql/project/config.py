"""Parsing of project files. A section names a `Warehouse` method, and its keys are that method's keywords."""

import inspect
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from hiersql.databases.output import check_output
from hiersql.evaluation.protocols import PROTOCOLS
from hiersql.ingest import ReadOptions
from hiersql.ingest.options import Columns
from hiersql.project.steps import add_output, run_query
from hiersql.utils.device import Device
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, NotFoundError, make_unknown_name_error
from hiersql.utils.parameters import Parameters
from hiersql.warehouse import Warehouse
from hiersql.warehouse.arguments import Queries


class ProjectSettings(Parameters):
    warehouse: str | None = None
    threads: int | None = Field(None, ge=1)
    memory: str | None = None
    engine: str | None = None
    master: str | None = None
    device: Device | None = None
    seed: int = 0


def run_generate_step(
    warehouse: Warehouse,
    users: int = 4000,
    films: int = 600,
    series: int = 200,
    views: int = 300_000,
    seed: int = 0,
) -> None:
    """Load generated streaming data, unless the warehouse already has interactions."""
    from hiersql.demo import streaming

    if warehouse.path.exists() and warehouse.sql("SELECT count(*) FROM interactions").item():
        return
    warehouse.load(*streaming.generate_tables(users, films, series, views, seed))


def run_recommend_step(
    warehouse: Warehouse,
    name: str,
    output: str | None = None,
    top_n: int = 10,
    users: Any = None,
    output_dir: str | None = None,
    exact_text: bool = False,
    columns: Columns | None = None,
    **read_options: Any,
) -> None:
    warehouse.recommend(
        name,
        users,
        top_n,
        output=output,
        exact_text=exact_text,
        output_dir=output_dir,
        columns=columns,
        **read_options,
    )


def run_rules_step(
    warehouse: Warehouse,
    name: str | None = None,
    allow: Queries | None = None,
    deny: Queries | None = None,
    boost: Queries | None = None,
    pin: Queries | None = None,
    set: Mapping[str, Any] | None = None,
    clear: bool = False,
) -> None:
    """Replace the rules of each action that is set. Appending would leave an edited rule's old text in force."""
    queries_by_action = {"allow": allow, "deny": deny, "boost": boost, "pin": pin}
    queries = {action: value for action, value in queries_by_action.items() if value is not None}
    warehouse.rules(name, set={**(set or {}), **queries}, clear=clear)


# In execution order.
STEP_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "generate": run_generate_step,
    "load": Warehouse.load,
    "hierarchy": Warehouse.hierarchy,
    "target": Warehouse.target,
    "evaluate": Warehouse.evaluate,
    "tune": Warehouse.tune,
    "train": Warehouse.train,
    "rules": run_rules_step,
    "recommend": run_recommend_step,
    "audience": add_output(Warehouse.audience, is_required=True),
    "campaign_load": Warehouse.campaign_load,
    "campaign_send": add_output(Warehouse.campaign_send, is_required=False),
    "sql": add_output(run_query, is_required=False),
    "export": Warehouse.export,
    "report": Warehouse.report,
    "publish": Warehouse.publish,
}
_READ_KEYS = [field.name for field in fields(ReadOptions)]
_PROTOCOL_KEYS = [name for protocol in PROTOCOLS.values() for name in protocol.model_fields]
# The keys that a step function accepts through its `**` parameter, by that parameter's name.
_VARIADIC_KEYS = {"read_options": _READ_KEYS, "options": _READ_KEYS + _PROTOCOL_KEYS}


@dataclass(frozen=True)
class Step:
    section: str
    keywords: dict[str, Any]
    after: str | None = None  # the section that a SQL step follows

    def __str__(self) -> str:
        keys = ("name",) if "name" in self.keywords else ("model", "target", "recommender", "id")
        values = [self.keywords[key] for key in keys if key in self.keywords]
        labels = [",".join(map(str, value)) if isinstance(value, list) else str(value) for value in values]
        return " ".join([self.section, *labels])

    @property
    def sort_key(self) -> tuple[int, int]:
        sections = list(STEP_FUNCTIONS)
        if self.section == "rules" and "name" not in self.keywords:
            # Warehouse rules hold in evaluation and tuning too.
            return sections.index("evaluate"), -1
        return sections.index(self.after or self.section), self.after is not None

    def apply(self, warehouse: Warehouse) -> Any:
        return STEP_FUNCTIONS[self.section](warehouse, **self.keywords)


def read_project(path: Path) -> tuple[ProjectSettings, list[Step]]:
    """Parse and validate all sections before any step runs. `model_checks` validates their models."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise NotFoundError(f"There is no project file at {path}.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(
            f"{path} is not valid TOML: {error}. Strings need quotes, and Windows paths single quotes."
        ) from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for name in document.keys() - STEP_FUNCTIONS.keys() - ProjectSettings.model_fields.keys():
        raise make_unknown_name_error(
            f"entry of {path}:", name, [*STEP_FUNCTIONS, *ProjectSettings.model_fields]
        )
    settings = ProjectSettings(
        **{name: value for name, value in document.items() if name not in STEP_FUNCTIONS}
    )
    steps = []
    today = datetime.now(UTC).date()
    for section in STEP_FUNCTIONS:
        tables = document.get(section, [])
        for keywords in tables if isinstance(tables, list) else [tables]:
            try:
                steps.append(_parse_step(section, keywords, settings, today))
            except HiersqlError as error:
                raise type(error)(f"{path}, [{section}]: {error}") from None
    if not steps:
        raise InvalidArgumentError(f"{path} has no step. Add a section, such as [load] or [[train]].")
    return settings, sorted(steps, key=lambda step: step.sort_key)


def _parse_step(section: str, keywords: Any, settings: ProjectSettings, today: date) -> Step:
    if not isinstance(keywords, dict):
        raise InvalidArgumentError(f"This must be a section, headed [[{section}]].")
    after = keywords.pop("after", None) if section == "sql" else None
    if after is not None and after not in list(STEP_FUNCTIONS):
        raise make_unknown_name_error("section", str(after), STEP_FUNCTIONS)
    for name in ("output", "name") if section == "campaign_send" else ("output",):
        if isinstance(keywords.get(name), str):
            keywords[name] = _replace_date_placeholders(keywords[name], today)
    parameters = dict(list(inspect.signature(STEP_FUNCTIONS[section]).parameters.items())[1:])
    variadic_name = next(
        (name for name, parameter in parameters.items() if parameter.kind == parameter.VAR_KEYWORD), ""
    )
    valid_keys = [
        *(name for name in parameters if name not in _VARIADIC_KEYS),
        *_VARIADIC_KEYS.get(variadic_name, []),
    ]
    for name in keywords.keys() - valid_keys:
        raise make_unknown_name_error("key", name, valid_keys)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name != variadic_name and name not in keywords:
            raise InvalidArgumentError(f"The key {name!r} is missing.")
    for name in ("set", "columns", "subsets", "lists"):
        if not isinstance(keywords.get(name, {}), dict):
            raise InvalidArgumentError(f"{name} must be a table, as in {name} = {{ name = value }}.")
    if "exact_text" in parameters and section != "export" and "output" in keywords:
        check_output(keywords["output"])
    defaults: dict[str, Any] = {"seed": settings.seed} if "seed" in parameters else {}
    if section == "load":
        defaults["append"] = not keywords.get("replace")
    return Step(section, defaults | keywords, after)


def _replace_date_placeholders(text: str, today: date) -> str:
    return text.replace("{date}", today.isoformat()).replace("{week}", today.strftime("%G-W%V"))
