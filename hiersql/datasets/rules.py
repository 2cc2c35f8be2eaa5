"""Compiling the queries that allow, deny, boost or pin titles into one normalized form."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from hiersql.datasets.training_views import TrainingViews
from hiersql.db import Session, Sql, quote_identifier, quote_literal, quote_timestamp, render_statement
from hiersql.db.session import StatementError
from hiersql.ranking.parameters import RULE_ACTIONS, ConstraintParameters
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, make_unknown_name_error

ALL_USERS = ""
SINGLE_USER = "user_id"

_NOW = Sql("make_timestamp(epoch_us(now()))")
_NULL = Sql("NULL")
# The columns that can identify a title, in order of precedence, and the kind that each implies.
_KIND_BY_ID_COLUMN = {"item_id": quote_literal("item"), "segment_id": quote_literal("segment"), "id": _NULL}
# Literals, quoted identifiers and comments are matched too, so that an `as_of` inside them is not replaced.
_AS_OF = re.compile(
    r"""'[^']*'|"[^"]*"|\$\$.*?\$\$|--[^\n]*|/\*.*?\*/|(?<![\w.])(\$?as_of)\b""", re.DOTALL | re.IGNORECASE
)
# The column that holds a row's value, by action, and an example of it.
_VALUE_COLUMNS = {"boost": ("boost", 2), "pin": ("rank", 1)}


@dataclass(frozen=True)
class Rule:
    number: int
    action: str
    query: str
    user_column: str  # ALL_USERS, SINGLE_USER or a column of the users table
    names_only_items: bool
    rows: Sql  # a query with the columns of the statement rules/normalize_rows

    @property
    def selects_by_attribute(self) -> bool:
        return self.user_column not in (ALL_USERS, SINGLE_USER)


def read_warehouse_rules(db: Session) -> ConstraintParameters:
    """Return the rules that hold for every recommender."""
    rows = db.fetch_rows("rules/list_warehouse_rules")
    return ConstraintParameters(
        **{action: [row["query"] for row in rows if row["action"] == action] for action in RULE_ACTIONS}
    )


def describe_warehouse_rules(db: Session) -> dict[str, str]:
    """Return what a run adds to its split, so that only runs under the same warehouse rules are compared."""
    rules = read_warehouse_rules(db).rules
    return {"warehouse_rules": sha256(repr(rules).encode()).hexdigest()[:12]} if rules else {}


def compile_rules(
    db: Session,
    config: ConstraintParameters,
    as_of: datetime | None,
    first_number: int = 1,
    views: TrainingViews | None = None,
) -> list[Rule]:
    """Return the rules of `config`. `as_of` is the cutoff, or None for the time at which they are evaluated.

    With `views` the rules read only the training data, and are valid while it is open.
    """
    rules = []
    for number, (action, query) in enumerate(config.rules, first_number):
        with name_rule_in_errors(action, query):
            rules.append(_compile_rule(db, number, action, query, as_of, views))
    return rules


def compile_applicable_rules(
    db: Session, config: ConstraintParameters, as_of: datetime | None, views: TrainingViews | None = None
) -> list[Rule]:
    """Return the rules of the warehouse, and then those of `config`."""
    warehouse_rules = compile_rules(db, read_warehouse_rules(db), as_of, views=views)
    return warehouse_rules + compile_rules(db, config, as_of, len(warehouse_rules) + 1, views)


def validate_rule_rows(db: Session, rule: Rule) -> None:
    """Evaluate every row of the rule, for all users. A request evaluates only the rows of its own user."""
    result = db.fetch_rows("rules/find_invalid_row", rows=rule.rows)[0]
    if row := result["first_row"]:
        user_column = SINGLE_USER if rule.user_column == SINGLE_USER else f"user_{rule.user_column}"
        user = "" if rule.user_column == ALL_USERS else f" and {user_column} {row['user_value']!r}"
        name, _ = _VALUE_COLUMNS[rule.action]
        valid_values = "the integers 1" if rule.action == "pin" else "0"
        raise InvalidArgumentError(
            f"For id {row['id']!r}{user}, it gives the {name} {row['value']}, outside {valid_values} to 1,000,000 "
            f"(invalid rows: {result['invalid_count']:,}). Correct the data, or bound the {name} in the query."
        )


def read_attribute_columns(db: Session) -> dict[str, str]:
    """Return the columns of the users table other than user_id, keyed by their lower case."""
    columns = _get_column_names(db, "rules/describe_users")
    return {key: name for key, name in columns.items() if key != SINGLE_USER}


@contextmanager
def name_rule_in_errors(action: str, query: str) -> Iterator[None]:
    try:
        yield
    except HiersqlError as error:
        raise InvalidArgumentError(
            f"Cannot use the {action} rule {_abbreviate_query(query)}: {_get_message(error)}"
        ) from error


def union_user_rules(rules: Iterable[Rule]) -> Sql:
    """Return a query for the rows of the rules on user_id."""
    queries = [rule.rows for rule in rules if rule.user_column == SINGLE_USER]
    return Sql("\nUNION ALL\n".join(queries) or "FROM _hiersql_rules.rules_0")


def replace_as_of(query: str, timestamp: Sql = _NOW) -> str:
    return _AS_OF.sub(lambda match: timestamp if match[1] else match[0], query)


def _compile_rule(
    db: Session, number: int, action: str, query: str, as_of: datetime | None, views: TrainingViews | None
) -> Rule:
    timestamp = _NOW if as_of is None else quote_timestamp(as_of)
    timed_query = replace_as_of(query, timestamp)
    query_literal = quote_literal(timed_query)
    columns = _get_column_names(db, "rules/describe_query", query=query_literal)
    id_column = next((name for name in _KIND_BY_ID_COLUMN if name in columns), None)
    if id_column is None:
        raise InvalidArgumentError("It needs a column item_id, or segment_id, or both kind and id.")
    value_name, example_value = _VALUE_COLUMNS.get(action, ("", 0))
    if value_name and value_name not in columns:
        raise InvalidArgumentError(
            f"It needs a column {value_name}, as in `SELECT item_id, {example_value} AS {value_name} FROM …`."
        )
    user_column, user_value = _get_user_selector(db, columns)
    expressions = {
        name: quote_identifier(name) if name in columns else _NULL for name in ("kind", "hierarchy")
    }
    if id_column != "id":
        expressions["kind"] = _KIND_BY_ID_COLUMN[id_column]
    rows = (
        views.restrict_query(timed_query, user_column == SINGLE_USER)
        if views
        else Sql(f"query({query_literal})")
    )
    normalized_rows = render_statement(
        "rules/normalize_rows",
        rows=rows,
        number=quote_literal(str(number)),
        action=quote_literal(action),
        user_column=quote_literal(user_column),
        user_value=user_value,
        id=quote_identifier(id_column),
        value=quote_identifier(value_name) if value_name else _NULL,
        value_name=quote_literal(value_name),
        **expressions,
    )
    return Rule(number, action, query, user_column, id_column == "item_id", normalized_rows)


def _get_user_selector(db: Session, columns: dict[str, str]) -> tuple[str, Sql]:
    """Return the `user_column` of a rule with these `columns`, and the expression of its user value."""
    if SINGLE_USER in columns:
        return SINGLE_USER, quote_identifier(SINGLE_USER)
    rule_columns = [name for name in columns if name.startswith("user_")]
    if not rule_columns:
        return ALL_USERS, quote_literal(ALL_USERS)
    attribute_columns = read_attribute_columns(db)
    if len(rule_columns) > 1:
        raise InvalidArgumentError(
            f"It selects users by both {rule_columns[0]} and {rule_columns[1]}. Keep one, or give user_id."
        )
    if (name := rule_columns[0].removeprefix("user_")) not in attribute_columns:
        valid_names = [f"user_{column}" for column in (*attribute_columns, "id")]
        raise make_unknown_name_error("column", rule_columns[0], valid_names)
    return attribute_columns[name], Sql(f"_hiersql.to_attribute_text({quote_identifier(rule_columns[0])})")


def _get_column_names(db: Session, statement: str, **values: Sql) -> dict[str, str]:
    """Return the column names of a DESCRIBE statement, keyed by their lower case."""
    return {row["column_name"].lower(): row["column_name"] for row in db.fetch_rows(statement, **values)}


def _abbreviate_query(query: str) -> str:
    line = " ".join(query.split())
    return f"`{line if len(line) <= 60 else line[:59] + '…'}`"


def _get_message(error: HiersqlError) -> str:
    return (
        re.sub(r" \(in statement \S+\)$", "", str(error)) if isinstance(error, StatementError) else str(error)
    )
