"""Inference of a log's time, portion and rating from the columns that have none of the usual names.

A column is used if its name and its values agree on a role, and no other column's do. Any other column that
suggests a missing role raises, so that a log never loads without that role unnoticed.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from hiersql.db import Session, Sql
from hiersql.ingest.roles import (
    ITEM_NOUNS,
    Roles,
    find_date_column,
    get_header_signature,
    get_name_or_position,
    normalize_column_name,
    split_words,
)
from hiersql.ingest.table import SourceTable, attribute_errors_to
from hiersql.ingest.times import infer_number_unit
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

SAMPLE_ROW_COUNT = 1000
_MIN_MATCH_SHARE = 0.9
# A column is an item's attribute if independent users would have disagreed so many times, and none does.
_MIN_EXPECTED_DISAGREEMENTS = 10
# The larger sample is read only if no item of the smaller one has two values, and too few have two users.
_RATING_SAMPLE_ROW_COUNTS = (SAMPLE_ROW_COUNT, 200_000)
# Either of these gives the portions.
_PORTION_ROLES = {"portion", "watched"}

_PLAYBACK = r"(watch|view|play|listen|read|stream|dwell)(ed|ing)?|spent"
_ACTION = (
    rf"{_PLAYBACK}|(review|rat|purchas|order|click|visit|creat|add)(e|ed|ing)?|transaction|event|interaction"
)
_UNIT = r"ms|(milli)?sec(ond)?s?|millis|min(ute)?s?|hours|hrs"
_LENGTH = rf"time|dur(ation)?|{_UNIT}"
_SHARE = r"pct|perc(ent(age)?)?|ratio|frac(tion)?|share|rate"
_TIME = r"(unix|date)?time(stamp)?|date|stamp|ts|dt|epoch|unix|utc"
_ITEM = "|".join(["item", *ITEM_NOUNS.split()])
_OWNER = f"user|my|{_ITEM}"
# Words that make a rate or a percentage a financial one.
_MONEY = r"price|cost|discount|tax|vat|fee|commission|margin|markup|profit|exchange|fx|currency|shipping"
# Words of columns whose values can resemble a role, but mean something else.
_OTHER_QUANTITY = (
    rf"{_MONEY}|\w*id|no|number|code|key|index|row|isbn|ean|upc|sku|phone|mobile|zone|version|amount|"
    r"plays|season|episode|position|rank|age|month|weekday|dow|hour|category|type|level"
)

_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_CLOCK = re.compile(r"\d+:\d\d(:\d\d(\.\d+)?)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"\d{{4}}([-/.])\d\d?\1\d\d?(\D.*)?|\d\d?([-/.])\d\d?\3(19|20)\d\d(\D.*)?|\d\d?/\d\d?/\d\d(\D.*)?"
    rf"|(\w+,? )?(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?)[ ,-]+\d\d.*",
    re.IGNORECASE,
)
# Unlike `watch_time` or `delivery_time`, these are the time of the interaction itself.
_TIME_OF_DAY_NAME = re.compile(
    r"(order|invoice|purchase|sales?|trans(action)?|receipt|checkout|loan|review|visit)time"
)
# A time of day, alone or after its date.
_TIME_OF_DAY = re.compile(r"(\S{8,10}[ T])?\d\d?:\d\d.*")
_NONZERO_CLOCK = re.compile(r"\d[ T](?!0?0:00(:00)?(\.0+)?$)\d\d?:")
# Seconds, milliseconds, microseconds or nanoseconds from 2001 to 2033.
_EPOCH = re.compile(r"1\d{9}(\d{3}){0,3}(\.\d+)?")


def _has_words(words: list[str], *patterns: str) -> bool:
    """Return whether each of `patterns` matches one of `words`."""
    return all(any(re.fullmatch(pattern, word) for word in words) for pattern in patterns)


def _is_mostly(values: list[str], predicate: Callable[[str], object]) -> bool:
    return sum(bool(predicate(value)) for value in values) >= _MIN_MATCH_SHARE * len(values) > 0


def _parse_numbers(values: list[str]) -> list[float]:
    """Return the numbers among `values`, or none unless most are numbers."""
    if not _is_mostly(values, _NUMBER.fullmatch):
        return []
    return [float(value.replace(",", ".")) for value in values if _NUMBER.fullmatch(value)]


def _is_time(value: str) -> bool:
    if _NUMBER.fullmatch(value):
        return infer_number_unit(float(value.replace(",", "."))) is not None
    return bool(_DATE.fullmatch(value))


def _are_shares(values: list[str]) -> bool:
    numbers = _parse_numbers(values)
    if not numbers:
        return _is_mostly(values, re.compile(r"[\d.,]+ ?%").fullmatch)
    return min(numbers) >= 0 and 0.5 < max(numbers) <= 1 and any(number % 1 for number in numbers)


def _are_stars(values: list[str]) -> bool:
    """Return whether `values` are half steps up to 5 or 10. Unlike counts, ratings are not mostly low."""
    numbers = _parse_numbers(values)
    is_row_number = len(numbers) > 3 and numbers == sorted(set(numbers))
    return (
        len(set(numbers)) > 2
        and not is_row_number
        and all(number >= 0 and number % 0.5 == 0 for number in numbers)
        and max(numbers) in (5, 10)
        and sum(numbers) / len(numbers) >= 0.45 * max(numbers)
    )


@dataclass(frozen=True)
class _RoleSigns:
    """What suggests a role. The strings are patterns of one word of a column name."""

    description: str
    # A name states the role if it has all the words of one of these, and only `qualifiers` besides.
    phrases: tuple[tuple[str, ...], ...]
    qualifiers: str
    # A word that only suggests the role.
    hints: str
    is_valid_value: Callable[[str], object]
    are_typical_values: Callable[[list[str]], bool]

    def matches_name(self, words: list[str], use_hints: bool) -> bool:
        return any(_has_words(words, *phrase) for phrase in self.phrases) or (
            use_hints and _has_words(words, self.hints)
        )

    def is_stated_by(self, words: list[str]) -> bool:
        vocabulary = "|".join(
            [self.qualifiers, "of|in", *(word for phrase in self.phrases for word in phrase)]
        )
        return any(_has_words(words, *phrase) for phrase in self.phrases) and all(
            re.fullmatch(vocabulary, word) for word in words
        )


# In order of precedence: `time_spent` is a time watched, and no time.
_SIGNS_BY_ROLE = {
    "portion": _RoleSigns(
        "the portion",
        (("portion|progress|completion",), (_SHARE, rf"{_PLAYBACK}|completed?")),
        _OWNER,
        r"pct|percent(age)?|ratio|completed|finished",
        re.compile(r"[\d.,]+ ?%?").fullmatch,
        _are_shares,
    ),
    "watched": _RoleSigns(
        "the time watched",
        ((_PLAYBACK, _LENGTH), (rf"({_PLAYBACK})({_LENGTH})",)),
        f"{_OWNER}|total",
        r"dur(ation)?|bookmark|hours|minutes|seconds",
        re.compile(r"[\d.,:]+").fullmatch,
        lambda values: _is_mostly(values, _CLOCK.fullmatch),
    ),
    "time": _RoleSigns(
        "the time",
        ((rf"({_ACTION})?({_TIME})",), (_ACTION, "at|on"), ("created",)),
        f"{_ACTION}|{_UNIT}|gmt|local",
        r"\w*(?<!run)(?<!life)time|\w*(?<!up)date|\w*timestamp|at|when|day|week",
        _is_time,
        lambda values: _is_mostly(values, lambda value: _DATE.fullmatch(value) or _EPOCH.fullmatch(value)),
    ),
    "rating": _RoleSigns(
        "a rating",
        ((rf"({_OWNER}|review|star)?(ratings?|stars?)|overall",),),
        f"{_OWNER}|review|customer|score|value|given",
        r"\w*(?<!ope)rating|score|grade|rated|rate|voted?|thumbs?|(dis)?liked?|recommend(ed)?",
        re.compile(r"-?\d+([.,][05]0*)?( ?/.*| out of .*| stars?)?").fullmatch,
        _are_stars,
    ),
}


def infer_log_roles(db: Session, table: SourceTable, roles: Roles, has_item_duration: bool) -> Roles:
    """Return `roles` with the inferred columns of `table` as explicit ones. Raise if a column is uncertain."""
    stored_roles = roles.with_stored_choices(table.names)
    inferred_roles = _infer_missing_roles(db, table, stored_roles, has_item_duration)
    if get_header_signature(table.names) not in roles.earlier and "rating" not in stored_roles.given:
        _check_rating_column(db, table, stored_roles)
    # Appended rows must have the times that they would have had in the first load of their header.
    if "time" in stored_roles.given or get_header_signature(table.names) in roles.earlier:
        return inferred_roles
    return _with_time_of_day(db, table, inferred_roles)


def _check_rating_column(db: Session, table: SourceTable, roles: Roles) -> None:
    """Raise if the column with the usual name of the rating is an attribute of the items."""
    indices = roles.assign_columns(table.name, table.names)
    if "rating" in indices and _is_item_attribute(db, table, indices, indices["rating"]):
        column = get_name_or_position(table.names, indices["rating"])
        raise HiersqlError(
            f"{table.name}: all users of an item have the same {table.names[indices['rating']]!r}, so it may be the "
            f"item's average. Pass {format_option('columns', {'rating': ''})} to load without it, "
            f"or {format_option('columns', {'rating': column})} if it is each user's own."
        )


def _with_time_of_day(db: Session, table: SourceTable, roles: Roles) -> Roles:
    """If the time is a date such as `order_date`, and `order_time` has its time of day, make that the time column."""
    names = table.names
    date_index = roles.assign_columns(table.name, names).get("time")
    for index, name in enumerate(names):
        if date_index is None or not _TIME_OF_DAY_NAME.fullmatch(normalize_column_name(name)):
            continue
        if find_date_column(names, index) != date_index:
            continue
        samples = _read_samples(db, table, [date_index, index])
        has_only_dates = not any(map(_NONZERO_CLOCK.search, samples.get(date_index, [])))
        if has_only_dates and _is_mostly(samples.get(index, []), _TIME_OF_DAY.fullmatch):
            return replace(roles, given={**roles.given, "time": get_name_or_position(names, index)})
    return roles


def _infer_missing_roles(db: Session, table: SourceTable, roles: Roles, has_item_duration: bool) -> Roles:
    names = table.names
    indices = roles.assign_columns(table.name, names)
    has_duration = "duration" in indices or has_item_duration
    settled_roles = {*indices, *filter(roles.is_disabled, roles.all)}
    if "portion" in settled_roles or roles.is_disabled("watched") or ("watched" in indices and has_duration):
        settled_roles |= _PORTION_ROLES
    missing_roles = [role for role in _SIGNS_BY_ROLE if role in roles.all and role not in settled_roles]
    if "watched" in missing_roles and "duration" not in roles.given:
        # A duration without a time watched may be the time watched itself.
        indices.pop("duration", None)
    unused_indices = [index for index, name in enumerate(names) if name and index not in indices.values()]
    if not (missing_roles and unused_indices):
        return roles
    samples = _read_samples(db, table, unused_indices)
    classes = {
        index: _classify_column(split_words(names[index]), values) for index, values in samples.items()
    }
    for index, column_class in classes.items():
        if column_class == ("rating", True) and _is_item_attribute(db, table, indices, index):
            classes[index] = ("rating", False)
    columns: dict[str, str | int] = {}
    questions = {}
    for role in missing_roles:
        candidates = [index for index in classes if classes[index][0] == role]
        certain_indices = [index for index in candidates if classes[index][1]]
        if len(certain_indices) == 1:
            columns[role] = get_name_or_position(names, certain_indices[0])
        # The first load of a header answered its questions. A day's few rows must not raise new ones.
        elif candidates and get_header_signature(names) not in roles.earlier:
            questions[role] = _format_question(names, role, candidates, samples)
    if "portion" in columns:
        columns.pop("watched", None)
    if "portion" in columns or ("watched" in columns and has_duration):
        questions = {role: text for role, text in questions.items() if role not in _PORTION_ROLES}
    if questions:
        raise HiersqlError(f"{table.name}: " + "\n".join(questions.values()))
    return replace(roles, given={**roles.given, **columns})


def _read_samples(db: Session, table: SourceTable, indices: list[int]) -> dict[int, list[str]]:
    """Return the first values of the columns at `indices`, except those that are empty in the entire source."""
    db.execute("parsing/create_macros")
    with attribute_errors_to(table.name):
        rows = db.fetch_rows(
            "staging/sample_columns",
            relation=table.relation,
            source_columns=Sql(", ".join(f"c{index}" for index in range(len(table.names)))),
            fields=Sql(", ".join(f"c{index}::VARCHAR AS c{index}" for index in indices)),
            row_count=SAMPLE_ROW_COUNT,
            **table.frames,
        )
    samples = {index: [row[f"c{index}"] for row in rows if row[f"c{index}"] is not None] for index in indices}
    return {index: values for index, values in samples.items() if values or len(rows) == SAMPLE_ROW_COUNT}


def _is_item_attribute(db: Session, table: SourceTable, indices: dict[str, int], index: int) -> bool:
    """Return whether the column at `index` is constant per item, as its average rating is."""
    db.execute("parsing/create_macros")
    for row_count in _RATING_SAMPLE_ROW_COUNTS:
        with attribute_errors_to(table.name):
            is_constant = db.fetch_value(
                "staging/is_constant_per_item",
                relation=table.relation,
                source_columns=Sql(", ".join(f"c{column_index}" for column_index in range(len(table.names)))),
                user=Sql(f"c{indices['user']}"),
                item=Sql(f"c{indices['item']}"),
                column=Sql(f"c{index}"),
                row_count=row_count,
                min_disagreements=_MIN_EXPECTED_DISAGREEMENTS,
                **table.frames,
            )
        if is_constant is not None:
            return is_constant
    return False


def _classify_column(words: list[str], values: list[str]) -> tuple[str | None, bool]:
    """Return the role that a column suggests, if any, and whether its name and its values both state it."""
    if _has_words(words, "count|num"):
        return None, False
    is_other_quantity = _has_words(words, _OTHER_QUANTITY)
    has_times = _SIGNS_BY_ROLE["time"].are_typical_values(values)
    signs_by_role = {role: signs for role, signs in _SIGNS_BY_ROLE.items() if role == "time" or not has_times}
    for role, signs in signs_by_role.items():
        if not signs.matches_name(words, use_hints=role == "time" or not _has_words(words, _MONEY)):
            continue
        has_valid_values = _is_mostly(values, signs.is_valid_value)
        if signs.is_stated_by(words) and (has_valid_values or not values):
            return role, True
        # A time has a digit: `Monday` and `Europe/Paris` are none.
        is_possible = role != "time" or any(re.search(r"\d", value) for value in values)
        if has_valid_values or (values and is_possible and not is_other_quantity):
            return role, False
    typical_roles = (role for role, signs in signs_by_role.items() if signs.are_typical_values(values))
    return None if is_other_quantity else next(typical_roles, None), False


def _format_question(names: list[str], role: str, indices: list[int], samples: dict[int, list[str]]) -> str:
    columns = " or ".join(
        repr(names[index]) + "".join(f" (as in {value!r})" for value in samples[index][:1])
        for index in indices[:4]
    )
    column = get_name_or_position(names, indices[0]) if len(indices) == 1 else "NAME"
    return (
        f"The column {columns} may be {_SIGNS_BY_ROLE[role].description}. "
        f"Pass {format_option('columns', {role: column})} to use it, "
        f"or {format_option('columns', {role: ''})} to load without it."
    )
