"""The SQL side of rules: a view for each, the macros `allowed_items_KEY`, and the variables of the templates."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hiersql.datasets.rules import (
    ALL_USERS,
    SINGLE_USER,
    Rule,
    compile_rules,
    read_warehouse_rules,
    replace_as_of,
    union_user_rules,
)
from hiersql.datasets.training_views import may_read_logs
from hiersql.db import Session, quote_identifier, quote_literal
from hiersql.ranking.parameters import ConstraintParameters
from hiersql.serving.rule_tables import refresh_rule_tables
from hiersql.utils.errors import HiersqlError

WAREHOUSE_KEY = 0
# Rule numbers are unique across recommenders, so that a number names a view.
_MAX_RULES_PER_RECOMMENDER = 1_000_000
_FILTER_MACROS = ("allowed_items", "allowed_users")
_ITEMS_WORD = re.compile(r"\bitems\b", re.IGNORECASE)


def install_rules(db: Session, key: int, config: ConstraintParameters) -> None:
    """Replace the rule views of a recommender. Its macros must be rendered again afterwards."""
    _install_views(db, key, compile_rules(db, config, None, key * _MAX_RULES_PER_RECOMMENDER + 1))
    refresh_rule_tables(db, key)


def install_warehouse_rules(db: Session) -> None:
    """Replace the views of the warehouse rules. The macros of all recommenders must be rendered again afterwards."""
    install_rules(db, WAREHOUSE_KEY, read_warehouse_rules(db))
    install_allowed_items(db, WAREHOUSE_KEY, "items")


def remove_rules(db: Session, key: int) -> None:
    _drop_views(db, key)
    for name in _FILTER_MACROS:
        db.execute("serving_macros/drop_macro", name=quote_identifier(f"{name}_{key}"))
    refresh_rule_tables(db, key)


def upgrade_rules(db: Session) -> None:
    """Replace the rule views of format 1, and render the macro of the warehouse rules, which an upgrade resets."""
    for row in db.fetch_rows("rules/list_uninstalled_recommenders"):
        key, config = (
            row["recommender_key"],
            ConstraintParameters.from_model_params(json.loads(row["params"])),
        )
        rules = []
        for number, (action, query) in enumerate(config.rules, key * _MAX_RULES_PER_RECOMMENDER + 1):
            rules.append(_compile_or_raise_later(db, number, action, query))
        _install_views(db, key, rules)
    install_allowed_items(db, WAREHOUSE_KEY, "items")
    refresh_rule_tables(db)


def install_allowed_items(db: Session, key: int, target: str) -> None:
    # Imported here, so that a process that only loads recommenders does not import Jinja.
    from hiersql.serving.sql_templates import render_template

    rules = _to_template_rules(read_installed_rules(db, key))
    # An audience always has a recommender.
    for name in ("allowed_items",) if key == WAREHOUSE_KEY else _FILTER_MACROS:
        statement = render_template(
            name, macro_name=quote_identifier(f"{name}_{key}"), target=target, rules=rules
        )
        db.execute("serving_macros/create_macro", statement=statement)


def read_installed_rules(db: Session, key: int) -> list[dict[str, Any]]:
    """Return the rows of `installed_rules` that hold for a recommender."""
    return db.fetch_rows("rules/list_installed", key=key)


def get_constraint_variables(
    config: ConstraintParameters, installed_rules: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return the template variables `rules`, `caps` and `balance`.

    `balance` has what reranks a personal list but not one of similar titles, or is None: the calibration, pins
    and `new_share`. Its `shares` is None if the history is needed.
    """
    has_pins = any(rule["action"] == "pin" for rule in installed_rules)
    shares = config.shares if config.is_balanced else {}
    balance = {
        "grouping": config.balance if config.is_balanced else None,
        "group_ids": None if shares is None else list(shares),
        "fixed_shares": None if shares is None else list(shares.values()),
        "shares": None if config.is_balanced_by_repeat else shares,
        "strength": config.balance_strength,
        "has_pins": has_pins,
        "new_share": config.new_share,
    }
    return {
        "rules": _to_template_rules(installed_rules),
        "caps": config.caps,
        "balance": balance if config.is_balanced or has_pins or config.new_share else None,
    }


def _to_template_rules(installed_rules: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Add `attribute`: the identifier of the rule's column of the users table, or None."""
    return [
        {
            **rule,
            "attribute": None
            if rule["user_column"] in (ALL_USERS, SINGLE_USER)
            else quote_identifier(rule["user_column"]),
        }
        for rule in installed_rules
    ]


def _compile_or_raise_later(db: Session, number: int, action: str, query: str) -> Rule:
    """Return the rule or, if it no longer binds, one that raises in each call, so that the upgrade can finish."""
    reason = db.fetch_value(
        "rules/get_bind_error", query=f"FROM query({quote_literal(replace_as_of(query))})"
    )
    if reason is None:
        try:
            return compile_rules(db, ConstraintParameters(**{action: query}), None, number)[0]
        except HiersqlError as error:
            reason = str(error)
    message = (
        f"hiersql: Rule {number % _MAX_RULES_PER_RECOMMENDER} failed when the file was upgraded. Restore what it "
        f"reads and add it again with `hiersql rules`, or remove it. {reason}"
    )
    failing_query = f"SELECT error({quote_literal(message)})::VARCHAR AS item_id"
    return compile_rules(db, ConstraintParameters(deny=failing_query), None, number)[0]


def _install_views(db: Session, key: int, rules: list[Rule]) -> None:
    """Create a view for each rule, except that the rules on user_id share one, which the public macros filter."""
    _drop_views(db, key)
    db.execute("rules/create_view", view=quote_identifier(f"user_rules_{key}"), rows=union_user_rules(rules))
    for rule in rules:
        if rule.user_column != SINGLE_USER:
            db.execute("rules/create_view", view=quote_identifier(f"rule_{rule.number}"), rows=rule.rows)
        db.execute(
            "rules/install",
            key=key,
            number=rule.number,
            action=rule.action,
            user_column=rule.user_column,
            names_only_items=rule.names_only_items,
            reads_items=bool(_ITEMS_WORD.search(rule.query)),
            reads_logs=rule.user_column == SINGLE_USER and may_read_logs(db, rule.query),
        )


def _drop_views(db: Session, key: int) -> None:
    names = [f"rule_{row['number']}" for row in db.fetch_rows("rules/uninstall", key=key)]
    # Format 1 had the view rules_KEY. The view rules_0 is the empty one, which stays.
    for name in [*names, f"user_rules_{key}", *([f"rules_{key}"] if key != WAREHOUSE_KEY else [])]:
        db.execute("rules/drop_view", view=quote_identifier(name))
