"""Listing and updating the rules of the warehouse, and a recommender's rules, caps and balance, without retraining."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from hiersql.datasets.constraints import validate_constraints
from hiersql.datasets.rules import (
    SINGLE_USER,
    Rule,
    compile_rules,
    name_rule_in_errors,
    read_warehouse_rules,
    validate_rule_rows,
)
from hiersql.db import Session, quote_identifier
from hiersql.models.base import Model
from hiersql.ranking.parameters import RULE_ACTIONS, ConstraintParameters, RankingParameters
from hiersql.serving.derived_state import refresh_outdated_users, refresh_serving_macros
from hiersql.serving.repository import get_recommender_row, install_macros, read_title_keys, reinstall_macros
from hiersql.serving.rule_macros import install_warehouse_rules
from hiersql.serving.scorer_storage import delete_rows
from hiersql.utils.errors import InvalidArgumentError, NotFoundError
from hiersql.utils.interface import format_command
from hiersql.utils.logging import format_count, logger


def list_rules(db: Session, name: str | None) -> pl.DataFrame:
    """Return number, setting and value of the recommender `name`, or of the warehouse. Only a rule has a number."""
    warehouse_config = read_warehouse_rules(db)
    config = warehouse_config if name is None else _load_constraint_config(get_recommender_row(db, name))
    rows: list[tuple[int | None, str, str]] = [(number, *rule) for number, rule in enumerate(config.rules, 1)]
    fields = ["cap"] if config.cap else []
    if config.balance:
        fields += ["balance", "balance_share", "balance_strength"]
    if config.new_share:
        fields += ["new_share"]
    rows += [(None, field, str(getattr(config, field))) for field in fields]
    if name is not None:
        rows += [(None, f"warehouse {action}", query) for action, query in warehouse_config.rules]
    return pl.DataFrame(rows, {"number": pl.Int32, "setting": pl.String, "value": pl.String}, orient="row")


def update_rules(
    db: Session,
    name: str | None,
    added: Mapping[str, Any],
    values: Mapping[str, Any],
    remove: Sequence[int],
    clear: bool,
) -> None:
    """Apply `clear` or `remove`, then set the parameter `values`, then append the `added` queries by action.

    Without a `name`, it changes the rules of the warehouse.
    """
    row = None if name is None else get_recommender_row(db, name)
    old_config = read_warehouse_rules(db) if row is None else _load_constraint_config(row)
    if unknown_numbers := set(remove) - set(range(1, len(old_config.rules) + 1)):
        raise NotFoundError(
            f"{'The warehouse' if name is None else repr(name)} has no rule {min(unknown_numbers)}. "
            f"{format_command('rules')} lists the rule numbers."
        )
    config = ConstraintParameters() if clear else _remove_rules(old_config, remove)
    additions = ConstraintParameters(**added)
    config = _append_rules(config.with_params(**values), additions)
    if row is None:
        _update_warehouse(db, config, old_config)
    else:
        _update_recommender(
            db, row, config, old_config, {*values, *(action for action, _ in additions.rules)}
        )
    for rule in compile_rules(db, config, None):
        if (rule.action, rule.query) not in old_config.rules:
            _warn_about_unmatched_ids(db, rule)
            _warn_about_unnamed_users(db, rule)


def reinstall_rules(db: Session) -> None:
    """Compile all rules again, and render the macros that apply any."""
    if has_warehouse_rules := bool(read_warehouse_rules(db).rules):
        install_warehouse_rules(db)
    for row in db.fetch_rows("recommenders/list"):
        if has_warehouse_rules or _load_constraint_config(row).rules:
            install_macros(db, row["recommender"])


def get_rule_overrides(db: Session, name: str, model: Model) -> dict[str, Any]:
    """Return the parameters that `update_rules` set for `name`, except those that `model` sets explicitly."""
    rows = [row for row in db.fetch_rows("recommenders/list") if row["recommender"] == name]
    stored_overrides = json.loads(rows[0]["rule_overrides"]) if rows else {}
    explicit_params = model.get_explicit_params()
    overrides = {field: value for field, value in stored_overrides.items() if field not in explicit_params}
    if overrides:
        logger.info(f"Keeping what {format_command('rules')} set for {name!r}: {', '.join(overrides)}.")
    return overrides


def _update_warehouse(db: Session, config: ConstraintParameters, old_config: ConstraintParameters) -> None:
    if settings := config.model_dump(exclude=set(RULE_ACTIONS), exclude_defaults=True):
        raise InvalidArgumentError(
            f"{min(settings)} is a setting of one recommender, and the warehouse has only rules. Name a recommender."
        )
    for rule in compile_rules(db, config, None):
        # All rows of a rule on user_id may be too many. `publish` checks them.
        if rule.user_column != SINGLE_USER:
            with name_rule_in_errors(rule.action, rule.query):
                validate_rule_rows(db, rule)
    db.execute(
        "rules/replace_warehouse_rules",
        actions=[action for action, _ in config.rules],
        queries=[query for _, query in config.rules],
    )
    install_warehouse_rules(db)
    for row in db.fetch_rows("recommenders/list"):
        reinstall_macros(db, row["recommender"])
        if config.rules != old_config.rules:
            _delete_stored_lists(db, row)


def _update_recommender(
    db: Session,
    row: dict[str, Any],
    config: ConstraintParameters,
    old_config: ConstraintParameters,
    changed_fields: set[str],
) -> None:
    name, key, params = row["recommender"], row["recommender_key"], json.loads(row["params"])
    new_params = config.model_dump(mode="json")
    ranking_config = RankingParameters(**new_params, recommend_seen=params["recommend_seen"])
    validate_constraints(db, row["target"], ranking_config, read_title_keys(db, row))
    overridden_fields = {*json.loads(row["rule_overrides"]), *changed_fields}
    db.execute(
        "recommenders/update_rules",
        key=key,
        params=json.dumps(params | new_params),
        rule_overrides=json.dumps(
            config.model_dump(mode="json", include=overridden_fields, exclude_defaults=True)
        ),
    )
    install_macros(db, name)
    if config.is_balanced_by_repeat != old_config.is_balanced_by_repeat and row["scorer_type"] == "lists":
        # Under a balance of repeats, the stored candidates include each user's best other titles.
        with refresh_serving_macros(db):
            db.execute("rules/mark_all_users", key=key)
            refresh_outdated_users(db, name)
    if new_params != old_config.model_dump(mode="json"):
        _delete_stored_lists(db, row)


def _delete_stored_lists(db: Session, row: dict[str, Any]) -> None:
    if db.fetch_value("recommenders/count_stored_rows", key=row["recommender_key"]):
        delete_rows(db, row["recommender_key"], "recommendations")
        logger.warning(
            f"Deleted the stored lists of {row['recommender']!r}, which followed the old rules. "
            f"Run {format_command('recommend')}."
        )


def _remove_rules(config: ConstraintParameters, numbers: Sequence[int]) -> ConstraintParameters:
    queries: dict[str, list[str]] = {action: [] for action in RULE_ACTIONS}
    for number, (action, query) in enumerate(config.rules, 1):
        if number not in numbers:
            queries[action].append(query)
    return config.with_params(**queries)


def _append_rules(config: ConstraintParameters, additions: ConstraintParameters) -> ConstraintParameters:
    distinct_queries = {
        action: tuple(dict.fromkeys(getattr(config, action) + getattr(additions, action)))
        for action in RULE_ACTIONS
    }
    return config.with_params(**distinct_queries)


def _warn_about_unmatched_ids(db: Session, rule: Rule) -> None:
    """Without the warning, a mistyped id would silently have no effect."""
    (counts,) = db.fetch_rows("rules/count_unmatched_ids", rows=rule.rows)
    if counts["unmatched_count"]:
        logger.warning(
            f"Rule {rule.number} has ids that name no item or segment: {counts['unmatched_count']:,} of "
            f"{counts['id_count']:,}, such as {counts['example_id']!r}. "
            "The views `items` and `segments` list the valid ids."
        )


def _warn_about_unnamed_users(db: Session, rule: Rule) -> None:
    """Warn if an `allow` rule leaves the requests without a user empty."""
    if rule.action != "allow":
        return
    if rule.user_column == SINGLE_USER:
        logger.info(
            f"Rule {rule.number} allows titles by user_id, so a request without a user gets none. "
            "To serve those, name groups of users, as in `SELECT item_id, language AS user_language FROM items`."
        )
    elif rule.selects_by_attribute:
        column = quote_identifier(rule.user_column)
        (counts,) = db.fetch_rows("rules/find_unnamed_groups", rows=rule.rows, column=column)
        if counts["user_count"]:
            logger.warning(
                f"Rule {rule.number} has no row for the {rule.user_column} of "
                f"{format_count(counts['user_count'], 'user')}, such as {counts['example_value']!r}. "
                f"They get no titles, and neither does a request without a {rule.user_column}."
            )


def _load_constraint_config(row: dict[str, Any]) -> ConstraintParameters:
    return ConstraintParameters.from_model_params(json.loads(row["params"]))
