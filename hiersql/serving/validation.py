"""Checks that a copy serves every recommender with nothing but its own file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hiersql.datasets.constraints import build_base_constraints
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.rules import Rule, compile_applicable_rules, name_rule_in_errors, validate_rule_rows
from hiersql.db import Session
from hiersql.ranking.parameters import ConstraintParameters
from hiersql.serving.repository import read_title_keys
from hiersql.serving.scorer_storage import load_model_config
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_command, format_option

BUILT_IN_EXTENSIONS = ["core_functions", "icu", "json", "parquet"]


def read_portable_rules(db: Session, row: dict[str, Any]) -> list[Rule]:
    """Return the rules that hold for a recommender. Raise if one does not bind, or needs an extension."""
    model = load_model_config(row)
    with _name_recommender_in_errors(row["recommender"]):
        rules = compile_applicable_rules(db, model, None)
        for rule in rules:
            with name_rule_in_errors(rule.action, rule.query):
                values = {"query": str(rule.rows), "built_in": BUILT_IN_EXTENSIONS}
                if extension := db.fetch_value("rules/list_required_extensions", **values):
                    raise HiersqlError(f"It needs the extension {extension!r}. {_format_dependency_hint()}")
    return rules


def validate_recommenders(db: Session, recommenders: list[dict[str, Any]]) -> None:
    """Check every hierarchy and rule row in the isolated copy. The rules must bind in the warehouse."""
    valid_rules: set[tuple[str, str]] = set()
    for row in recommenders:
        with _name_recommender_in_errors(row["recommender"]):
            model = load_model_config(row)
            _validate_hierarchies(db, row, model)
            _validate_rules(db, model, valid_rules)


def run_sample_requests(db: Session, recommenders: list[dict[str, Any]]) -> None:
    request = db.fetch_rows("publishing/get_sample_request")[0]
    for row in recommenders:
        with _name_recommender_in_errors(row["recommender"]):
            if request["has_interactions"]:
                db.execute("publishing/try_recommend", recommender=row["recommender"], **request)
            db.execute("publishing/try_recommend_for", recommender=row["recommender"], **request)


def _format_dependency_hint() -> str:
    return (
        "Readers have only the copy, so a rule cannot use a file, an extension or a database name. Read a table of "
        f"the warehouse instead. To create one, run {format_command('sql')} with {format_option('write', True)} on "
        "\"CREATE OR REPLACE TABLE feed AS FROM 'feed.csv'\"."
    )


@contextmanager
def _name_recommender_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except HiersqlError as error:
        raise HiersqlError(
            f"Nothing was published, because the recommender {name!r} fails. {error}"
        ) from error


def _validate_hierarchies(db: Session, row: dict[str, Any], config: ConstraintParameters) -> None:
    """Check the target, cap and balance. A sample request misses these if its user has no candidate."""
    get_target_state(db, row["target"])
    if config.cap or config.is_balanced:
        build_base_constraints(db, row["target"], config, read_title_keys(db, row))


def _validate_rules(db: Session, config: ConstraintParameters, valid_rules: set[tuple[str, str]]) -> None:
    """Skip and extend `valid_rules`, so that a rule that recommenders share is evaluated once."""
    try:
        rules = compile_applicable_rules(db, config, None)
    except HiersqlError as error:
        raise HiersqlError(f"{str(error).rstrip('.')}. {_format_dependency_hint()}") from error
    for rule in rules:
        if (rule.action, rule.query) not in valid_rules:
            with name_rule_in_errors(rule.action, rule.query):
                validate_rule_rows(db, rule)
            valid_rules.add((rule.action, rule.query))
