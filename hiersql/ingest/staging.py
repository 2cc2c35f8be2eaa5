"""One pass over a source into the temporary table `staged`, and the checks that set each row's status."""

import re
from dataclasses import replace
from itertools import count

from hiersql.db import Session, Sql, quote_identifier, quote_literal
from hiersql.ingest import anonymous, keys, order_status, orders, portions, ratings, times
from hiersql.ingest.options import ReadOptions
from hiersql.ingest.role_inference import infer_log_roles
from hiersql.ingest.roles import get_header_signature, is_line_total, normalize_column_name
from hiersql.ingest.staged_source import ExtraColumn, InferredFormats, StagedSource, StagingRequest
from hiersql.ingest.table import SourceTable, attribute_errors_to
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

_NUMERIC_ROLES = ("portion", "watched", "duration", "quantity", "rating", *orders.MONEY_ROLES)
_PARSED_ROLES = (*_NUMERIC_ROLES, "time")
_TEXT_ROLES = ("label", "event", "status", "cancellation")
_AMOUNT_ROLES = ("quantity", *orders.MONEY_ROLES)
# Each float type represents all integers below this bound exactly.
_EXACT_INTEGER_BOUNDS = {"FLOAT": 2.0**24, "DOUBLE": 2.0**53}


def stage_source(
    db: Session, table: SourceTable, request: StagingRequest, previous_formats: InferredFormats
) -> StagedSource:
    """Create the table `staged`. A row's `row_status` is NULL if it is valid, and else names the first failed check."""
    if request.roles.is_log and not request.has_inferred_roles:
        request = with_inferred_roles(db, table, request)
    indices = resolve_column_indices(table, request)
    extra_columns = _list_extra_columns(table, indices) if request.keep_others else []
    staged = StagedSource(table, indices, extra_columns, request.roles.with_stored_choices(table.names))
    _stage_rows(db, staged, request)
    for role in indices:
        if role not in (*_PARSED_ROLES, *_TEXT_ROLES):
            _normalize_ids(db, staged, role)
    if request.roles.may_have_anonymous_rows:
        _clear_placeholder_users(db, staged, request.options, previous_formats)
    if request.roles.is_log:
        _drop_review_headlines(db, staged)
    has_baskets = "basket" in staged.order_roles
    if has_baskets:
        db.execute("orders/clear_missing_baskets")
    required_roles = request.roles.required
    if required_roles and table.is_untyped and len(table.names) > 1:
        leftmost_role = min(required_roles, key=lambda role: indices[role])
        db.execute("staging/mark_totals", role=quote_identifier(leftmost_role))
    for role in reversed(required_roles):
        if role == "user" and has_baskets:
            db.execute("orders/mark_anonymous")
        # An edge without a parent is a root.
        elif role not in (*_PARSED_ROLES, "parent"):
            status = "anonymous" if role == "user" and request.anonymous else f"no {role}"
            db.execute("staging/mark_missing", role=quote_identifier(role), status=status)
    _parse_values(db, staged, request, previous_formats)
    if "status" in staged.order_roles:
        order_status.cancel_staged_rows(db, staged)
    if has_baskets:
        # Only now, since the values of a row that has a status are not parsed.
        db.execute("staging/mark_missing", role=quote_identifier("user"), status="guest")
    for role in set(required_roles) & set(_PARSED_ROLES):
        db.execute("staging/mark_missing", role=quote_identifier(role), status=f"no {role}")
    if table.is_untyped:
        for extra in extra_columns:
            _normalize_locale_formats(
                db, table, extra, request.options.date_order or previous_formats.date_order
            )
    return staged


def with_inferred_roles(db: Session, table: SourceTable, request: StagingRequest) -> StagingRequest:
    roles = infer_log_roles(db, table, request.roles, request.item_duration is not None)
    return replace(request, roles=roles, has_inferred_roles=True)


def resolve_column_indices(table: SourceTable, request: StagingRequest) -> dict[str, int]:
    """Return the column index of each role to read: either `portion`, or `watched` and `duration`, never both."""
    roles = request.roles.with_stored_choices(table.names)
    indices = roles.assign_columns(table.name, table.names)
    explicit_roles = {role for role in indices if roles.find_explicit_column(role, table.names) is not None}
    _resolve_money_roles(indices, explicit_roles, table.names)
    if request.item_duration and roles.given.get("duration"):
        explicit_roles.add("duration")
    if {"portion", "duration"} <= explicit_roles and "watched" not in explicit_roles:
        indices["watched"] = indices.pop("portion")
    if "watched" in explicit_roles or ("duration" in explicit_roles and "watched" in indices):
        indices.pop("portion", None)
    if "portion" in indices or "watched" not in indices:
        return {role: index for role, index in indices.items() if role not in ("watched", "duration")}
    if "duration" not in indices and not request.item_duration:
        name = table.names[indices["watched"]]
        raise HiersqlError(
            f"{table.name}: {name!r} looks like the time watched, but no column has the duration. Specify one with "
            f"{format_option('columns', {'duration': 'NAME'})}, pass {format_option('columns', {'portion': name})}, "
            f"or count every row as a complete view with {format_option('columns', {'watched': ''})}."
        )
    return indices


def _resolve_money_roles(indices: dict[str, int], explicit_roles: set[str], names: list[str]) -> None:
    """Leave either `price` or `revenue` in `indices`. A line total has precedence, since it includes discounts."""
    if "price" in explicit_roles and "revenue" not in explicit_roles:
        indices.pop("revenue", None)
        if is_line_total(names[indices["price"]]):
            indices["revenue"] = indices.pop("price")
    elif "price" in indices and "revenue" in indices:
        # `total_price` may be the total of the order.
        is_certain = "revenue" in explicit_roles or is_line_total(names[indices["revenue"]])
        del indices["price" if is_certain else "revenue"]


def _list_extra_columns(table: SourceTable, indices: dict[str, int]) -> list[ExtraColumn]:
    """Return the columns without a role, with unique names. The label's column is included, for use in hierarchies."""
    used_indices = {
        index
        for role, index in indices.items()
        if role != "label" or normalize_column_name(table.names[index]) == "label"
    }
    used_names: set[str] = set()
    extra_columns = []
    for index, name in enumerate(table.names):
        if index in used_indices:
            continue
        base_name = name.strip() or f"column{index + 1}"
        candidates = (base_name if number == 1 else f"{base_name}_{number}" for number in count(1))
        unique_name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
        used_names.add(unique_name.casefold())
        sql_type = "VARCHAR" if table.types[index].startswith("ENUM") else table.types[index]
        extra_columns.append(ExtraColumn(unique_name, index, sql_type))
    return extra_columns


def _stage_rows(db: Session, staged: StagedSource, request: StagingRequest) -> None:
    """Read the source with the fast-path parsers. A value that they cannot parse stays in the column ROLE_text."""
    table = staged.table
    indices = staged.column_index_by_role
    expressions: dict[str, str] = {}
    if "watched" in indices:
        expressions |= {"portion": "NULL::DOUBLE", "portion_text": "NULL::VARCHAR"}
    if "rating" in indices:
        expressions |= {"portion": "NULL::DOUBLE", "event": "NULL::VARCHAR"}
    if "price" in staged.order_roles:
        expressions |= {"quantity": "NULL::DOUBLE", "price": "NULL::DOUBLE"}
    if request.keep_others:
        expressions["label"] = "NULL::VARCHAR"
    unparsed_texts = []
    for role, index in indices.items():
        if role in _NUMERIC_ROLES:
            expressions |= {role: f"try_parse_number(c{index})", f"{role}_text": f"c{index}"}
            keeps_text = f"{role} IS NULL OR NOT isfinite({role})"
            if role in _AMOUNT_ROLES and table.types[index] == "VARCHAR":
                # The column's other values decide whether 1.299 is 1299.
                keeps_text += f" OR rtrim({role}_text::VARCHAR) LIKE '%.___'"
            unparsed_texts.append(f"CASE WHEN {keeps_text} THEN {role}_text::VARCHAR END AS {role}_text")
        elif role == "time":
            time_expression = times.build_time_expression(table, index)
            uses_fast_path = not request.options.time_format or re.match("TIMESTAMP|DATE", table.types[index])
            expressions["time"] = (
                f"try_parse_time({time_expression})" if uses_fast_path else "NULL::TIMESTAMP"
            )
            expressions["time_text"] = time_expression
            unparsed_texts.append("CASE WHEN time IS NULL THEN time_text::VARCHAR END AS time_text")
        elif role == "label":
            expressions[role] = f"nullif(trim_whitespace(c{index}::VARCHAR), '')"
        else:
            expressions[role] = f"c{index}::VARCHAR"
    if request.event is not None:
        event_expression = expressions.get("event", "NULL")
        expressions["event"] = f"coalesce(nullif({event_expression}, ''), {quote_literal(request.event)})"
    for extra in staged.extra_columns:
        expressions[extra.staged_column] = _build_extra_expression(extra, table.is_untyped)
    source_columns = [f"c{index}" for index in range(len(table.names))]
    is_repeated_header = "false"
    if table.is_untyped and table.has_header and len(table.names) > 1:
        is_repeated_header = " AND ".join(
            f"c{index} = {quote_literal(name)}" for index, name in enumerate(table.names)
        )
    db.execute("parsing/create_macros")
    with attribute_errors_to(table.name):
        db.execute(
            "staging/stage_rows",
            relation=table.relation,
            expressions=Sql(
                ", ".join(f"{sql} AS {quote_identifier(name)}" for name, sql in expressions.items())
            ),
            replace_clause=Sql(f"REPLACE ({', '.join(unparsed_texts)})" if unparsed_texts else ""),
            source_columns=Sql(", ".join(source_columns)),
            source_texts=Sql(", ".join(f"{column}::VARCHAR" for column in source_columns)),
            first_text=Sql(f"c{next(iter(indices.values()), 0)}::VARCHAR"),
            is_repeated_header=Sql(is_repeated_header),
            **table.frames,
        )
    db.execute("staging/create_valid_rows_macro")
    if "event" in indices:
        _normalize_ids(db, staged, "event")


def _build_extra_expression(extra: ExtraColumn, is_untyped: bool) -> str:
    column = extra.staged_column
    if extra.type in _EXACT_INTEGER_BOUNDS:
        return f"CASE WHEN NOT isnan({column}) THEN try_parse_number({column}) END"
    if extra.type == "VARCHAR":
        text = f"trim_whitespace({column})" if is_untyped else f"{column}::VARCHAR"
        return f"nullif(nfc_normalize({text}), '')"
    return column


def _normalize_locale_formats(
    db: Session, table: SourceTable, extra: ExtraColumn, date_order: str | None
) -> None:
    """Rewrite a column of dates such as 31/01/2024 as ISO 8601, and one of numbers such as 9,99 with decimal points."""
    profile = db.fetch_rows("staging/infer_column_format", column=extra.staged_column)[0]
    if profile["has_numeric_dates"] and not (profile["day_first_example"] and profile["month_first_example"]):
        date_order = times.infer_date_order(f"{table.name}, column {extra.name!r}", profile, None, date_order)
        source_format = "%m-%d-%Y" if date_order == "month-first" else "%d-%m-%Y"
    elif profile["has_unambiguous_dates"]:
        source_format = "unambiguous_date"
    elif profile["has_decimal_commas"] and table.delimiter == ";":
        source_format = "decimal_comma"
    else:
        return
    db.execute("staging/normalize_column", column=extra.staged_column, source_format=source_format)


def _normalize_ids(db: Session, staged: StagedSource, role: str) -> None:
    sql_type = staged.table.types[staged.column_index_by_role[role]]
    db.execute(
        "staging/normalize_ids",
        role=quote_identifier(role),
        id_variants=keys.get_id_variants_table(role),
        role_name=role,
        is_untyped=staged.table.is_untyped,
        # Baskets are nearly as many as rows, and get no keys. A float's text is always checked for lost digits.
        skips_plain_ids=role == "basket" and sql_type not in _EXACT_INTEGER_BOUNDS,
        is_float_type=sql_type in _EXACT_INTEGER_BOUNDS,
        exact_integer_bound=_EXACT_INTEGER_BOUNDS.get(sql_type, _EXACT_INTEGER_BOUNDS["DOUBLE"]),
    )


def _clear_placeholder_users(
    db: Session, staged: StagedSource, options: ReadOptions, previous_formats: InferredFormats
) -> None:
    ids = staged.formats.anonymous_users = options.get_anonymous_users()
    anonymous.clear_placeholder_users(
        db, staged.table.name, previous_formats.anonymous_users if ids is None else ids
    )


def _drop_review_headlines(db: Session, staged: StagedSource) -> None:
    """Beside ratings, `title` may be the review's. It stays the label only if an item's rows agree on it."""
    names = staged.table.names
    if (
        "label" in staged.column_index_by_role
        and normalize_column_name(staged.get_column_name("label")) == "title"
        and staged.roles.find_explicit_column("label", names) is None
        and ratings.has_rating_name(get_header_signature(names))
        and not db.fetch_value("staging/are_labels_consistent")
    ):
        db.execute("staging/drop_labels")
        del staged.column_index_by_role["label"]


def _parse_values(
    db: Session, staged: StagedSource, request: StagingRequest, previous_formats: InferredFormats
) -> None:
    """Parse the numbers and times that the fast path left as text, and compute the portions."""
    source_name = staged.table.name
    options = request.options
    names = {role: staged.get_column_name(role) for role in staged.column_index_by_role}
    if "watched" in names and "duration" not in names and request.item_duration:
        names["duration"] = request.item_duration
        db.execute("values/add_item_durations", column=quote_identifier(request.item_duration))
    if "rating" in names:
        db.execute("values/parse_rating_texts")
    for role in reversed(_NUMERIC_ROLES):
        if role in names:
            if role in _AMOUNT_ROLES:
                db.execute("orders/confirm_decimal_points", role=Sql(role), text_column=Sql(f"{role}_text"))
            if role in orders.MONEY_ROLES:
                db.execute("orders/remove_currencies", text_column=Sql(f"{role}_text"))
            db.execute(
                "values/parse_numbers", role=Sql(role), text_column=Sql(f"{role}_text"), role_name=role
            )
    if staged.order_roles:
        orders.compute_amounts(db, staged, has_events="event" in names or request.event is not None)
    elif "quantity" in names:
        db.execute("staging/mark_returns")
    if "time" in names:
        description = f"{source_name}, column {names['time']!r}"
        staged.formats.date_order = times.parse_times(db, description, options, previous_formats.date_order)
        times.mark_implausible_times(db, description, options, may_be_scheduled=not request.roles.is_log)
    if "portion" in names:
        description = f"{source_name}: the portion {names['portion']!r}"
        staged.formats.portion_scale = portions.scale_portions(
            db, description, options, previous_formats.portion_scale
        )
    elif "watched" in names:
        portions.divide_watched(db, source_name, names["watched"], names["duration"], options)
    if "rating" in names:
        staged.formats.rating_scale, staged.formats.min_rating = ratings.mark_dislikes(
            db,
            f"{source_name}: the rating {names['rating']!r}",
            options,
            previous_formats.rating_scale,
            previous_formats.min_rating,
        )
