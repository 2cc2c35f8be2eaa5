"""Assignment of source columns to roles such as user, item and time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from hiersql.ingest.options import Columns
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option


def _build_id_names(nouns: str) -> str:
    return " ".join(f"{noun}id {noun}key {noun}no {noun}number {noun}code" for noun in nouns.split())


_USER_NOUNS = (
    "customer household visitor member viewer account client profile shopper subscriber reviewer person "
    "buyer borrower patron reader listener"
)
_SEGMENT_NOUNS = "category cat node term segment genre department group collection taxon productcategory"
ITEM_NOUNS = "product movie video content article book track song film asset title"

_DATE_NAMES = (
    "date eventdate transactiondate orderdate invoicedate purchasedate watchdate viewdate tdat "
    "loandate checkoutdate starttime startedat"
)
# Unlike `total` or `amount`, these are not the total of a whole order.
_LINE_TOTAL_NAMES = (
    "linetotal lineitemtotal lineamount linevalue linerevenue itemtotal itemrevenue productrevenue "
    "salesvalue salesamount netsales extendedprice"
)
_BASKET_NOUNS = "basket order invoice receipt transaction ticket bill"


def _to_single_name_tiers(names: str) -> tuple[str, ...]:
    """Return a tier for each of `names`, so that an export with several of them is not ambiguous."""
    return tuple(names.split())


# The normalized column names of each role, in tiers of descending priority. Two matches in one tier are ambiguous.
_NAME_TIERS_BY_ROLE = {
    "user": (
        "userid",
        "user " + _build_id_names("user"),
        _build_id_names(_USER_NOUNS) + " uid custid",
        _USER_NOUNS + " username",
        "email useremail customeremail",
    ),
    "item": (
        "itemid",
        "item " + _build_id_names("item"),
        _build_id_names(ITEM_NOUNS) + " iid stockcode",
        "sku itemsku productsku variantsku lineitemsku asin isbn upc ean episodeid",
        "product movie video article book track song film",
    ),
    "portion": (
        "portion",
        "portionwatched watchedportion watchedpct watchpct pctwatched percentwatched watchedpercent "
        "watchpercent percentagewatched watchedpercentage watchratio fractionwatched watchedfraction "
        "completionrate completionpct percentcomplete percentviewed progresspct",
        "completion progress fraction",
    ),
    "time": (
        "time timestamp datetime",
        "ts eventtime eventtimestamp transactiontimestamp transactiontime watchedat viewedat playedat "
        "purchasedat orderedat occurredat unixtime epoch lastwatchdt timestampms timestamputc timeutc",
        _DATE_NAMES,
        "createdat",
    ),
    "event": ("event", "eventtype eventkind eventname interactiontype", "action actiontype behaviortype"),
    "label": (
        "label",
        "title",
        "itemname itemtitle productname producttitle movietitle moviename lineitemname",
        "name",
    ),
    "child": (
        "child",
        "childid",
        _build_id_names(_SEGMENT_NOUNS) + " idcategory",
        "id",
        "entityid itemid code key slug",
        _SEGMENT_NOUNS + " categoryname name",
    ),
    "parent": (
        "parent",
        "parentid",
        " ".join(
            f"parent{noun}id {noun}parentid parent{noun}key parent{noun}code"
            for noun in _SEGMENT_NOUNS.split()
        )
        + " idparent parentcode parentkey parentslug",
        " ".join(f"parent{noun} {noun}parent" for noun in _SEGMENT_NOUNS.split())
        + " parentname parentcategoryname",
    ),
    "rating": ("rating",),
    "basket": _to_single_name_tiers(f"basket {_build_id_names(_BASKET_NOUNS)} invoice receipt orderref"),
    "quantity": _to_single_name_tiers(
        "quantity qty lineitemquantity orderquantity orderqty quantityordered qtyordered itemquantity "
        "productquantity units unitssold plays playcount listencount scrobbles count"
    ),
    "price": _to_single_name_tiers(
        "unitprice price lineitemprice itemprice productprice priceperunit priceeach saleprice sellingprice"
    ),
    "revenue": _to_single_name_tiers(f"{_LINE_TOTAL_NAMES} revenue totalprice sales spend"),
    "status": _to_single_name_tiers("financialstatus orderstatus paymentstatus"),
    # Only beside an order role.
    "cancellation": _to_single_name_tiers(
        "cancelledat canceledat cancelledon canceledon cancelleddate canceleddate canceldate cancellationdate "
        "cancelled canceled iscancelled iscanceled voidedat isvoided refunded isrefunded"
    ),
    "watched": (
        "watched watchtime timewatched watchduration watchedduration playtime playduration viewtime",
    ),
    "duration": ("duration runtime", "length videoduration videolength contentduration itemduration"),
}
_SECONDS_BY_UNIT = {
    "milliseconds|millis|ms": 0.001,
    "seconds|secs|sec|s": 1.0,
    "minutes|mins|min": 60.0,
    "hours|hrs|h": 3600.0,
}


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold().replace("%", "pct"))


def get_header_signature(names: Sequence[str]) -> str:
    return ",".join(sorted(map(normalize_column_name, names)))


def is_line_total(name: str) -> bool:
    return normalize_column_name(name) in _LINE_TOTAL_NAMES.split()


def find_date_column(names: Sequence[str], time_index: int) -> int | None:
    """Return the index of the date of the time of day at `time_index`, such as `order_date` for `order_time`."""
    normalized_names = [normalize_column_name(name) for name in names]
    time_name = normalized_names[time_index]
    date_names = [time_name.replace("time", "date"), "date"]
    if time_name == "time":
        date_names += [name for name in _DATE_NAMES.split() if name.endswith("date")]
    return next(
        (
            normalized_names.index(name)
            for name in date_names
            if name != time_name and name in normalized_names
        ),
        None,
    )


def get_name_or_position(names: Sequence[str], index: int) -> str | int:
    name = names[index]
    return name if normalize_column_name(name) and names.count(name) == 1 else index + 1


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a column name, without its type annotation."""
    name = re.sub(r":(token|float)(_seq)?$", "", name).replace("%", " pct ")
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_unit_seconds(name: str) -> float | None:
    """Return the unit that a column name states, in seconds: 60 for `runtime_minutes`."""
    words = set(split_words(name))
    return next(
        (seconds for units, seconds in _SECONDS_BY_UNIT.items() if words & set(units.split("|"))), None
    )


@lru_cache(4096)
def _normalize_for_role(role: str, name: str) -> str:
    """Return the normalized `name` without its unit or type annotation."""
    if role in ("watched", "duration"):
        return "".join(word for word in split_words(name) if parse_unit_seconds(word) is None)
    # RecBole writes `user_id:token`; a unit or time zone may follow in parentheses.
    return normalize_column_name(
        re.sub(r":(token|float)(_seq)?$|\s*\((utc|gmt|ms|s|%|0-1|0-100)\)$", "", name, flags=re.I)
    )


@dataclass(frozen=True)
class Roles:
    """The roles to read from a source, and their explicit columns. The field names are stored as JSON."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    # The explicit columns, by role.
    given: Columns = field(default_factory=dict)
    # Ignore an explicit column that the source lacks, since it may belong to another source of the load.
    lenient: bool = False
    # The explicit columns of previous loads, by `get_header_signature`.
    earlier: dict[str, Columns] = field(default_factory=dict, repr=False)
    # The table being read, if the load has several.
    part: str | None = field(default=None, repr=False)

    @property
    def all(self) -> tuple[str, ...]:
        return self.required + self.optional

    @property
    def is_log(self) -> bool:
        """Whether the source holds interactions to train or test on. Only those are read with ratings."""
        return "rating" in self.optional

    @property
    def may_have_anonymous_rows(self) -> bool:
        """Whether a user such as `NULL` is a placeholder: in logs of interactions and of campaigns."""
        return self.is_log or "campaign" in self.optional

    @property
    def stores_orders(self) -> bool:
        """Whether baskets, quantities and prices are stored. If not, a quantity only marks returns to leave out."""
        return "basket" in self.optional

    def with_stored_choices(self, names: Sequence[str]) -> Roles:
        """Return a copy with the explicit columns of the last load with the same header, unless overridden."""
        assigned_indices = {self.find_explicit_column(role, names) for role in self.given} - {None}
        stored_roles = replace(self, given=self.earlier.get(get_header_signature(names), {}))
        stored_columns = {
            role: column
            for role, column in stored_roles.given.items()
            if stored_roles.find_explicit_column(role, names) not in assigned_indices
        }
        matching_columns = {role: self.given[role] for role in self.get_explicit_columns(names)}
        return replace(self, given={**self.given, **stored_columns, **matching_columns})

    def get_explicit_columns(self, names: Sequence[str]) -> dict[str, str | int]:
        """Return the explicit columns that match the header `names`, by role. A disabled role maps to ""."""
        indices = {role: self.find_explicit_column(role, names) for role in self.all if role in self.given}
        return {
            role: "" if index is None else get_name_or_position(names, index)
            for role, index in indices.items()
            if index is not None or self.is_disabled(role)
        }

    def find_explicit_column(self, role: str, names: Sequence[str]) -> int | None:
        """Return the index in `names` of the explicit column of `role`: by name, normalized name or position."""
        column = self.given.get(role)
        if isinstance(column, str) and column:
            for normalize in (str, normalize_column_name):
                for index, name in enumerate(names):
                    if normalize(name) == normalize(column) != "":
                        return index
        position = self.get_position(role)
        return position - 1 if position and position <= len(names) else None

    def get_position(self, role: str) -> int | None:
        """Return the 1-based position that was specified for `role`, if any."""
        column = str(self.given.get(role))
        return int(column) if column.isdecimal() else None

    def find_candidate_columns(self, role: str, names: Sequence[str]) -> list[int]:
        """Return the indices of the `names` in the first of the role's name tiers that has a match."""
        tiers = _NAME_TIERS_BY_ROLE.get(
            role, (normalize_column_name(role), normalize_column_name(role) + "id")
        )
        if self.required == (role,):
            # `id` is the key of a users or items table. In other files, beside `customer_id`, it may be a row number.
            id_tier = "id" if self.lenient else " ".join(["id", *tiers[2:3]])
            tiers = (*tiers[:2], id_tier, *tiers[2:])
        if role == "label" and "user" in self.required:
            # In interactions, `name` may be the user's or the order's.
            tiers = tuple(tier for tier in tiers if tier != "name")
        normalized_names = [_normalize_for_role(role, name) for name in names]
        if role == "basket" and "lineitemquantity" in normalized_names:
            # Shopify's export has the order's number under `Name`.
            tiers = (*tiers, "name")
        if role == "label" and "stockcode" in normalized_names:
            # Invoice exports have the product's name under `Description`.
            tiers = (*tiers, "description")
        if role == "status" and self._has_order_columns(names):
            tiers = (*tiers, "status")
        if role == "cancellation" and (self.is_disabled("status") or not self._has_order_columns(names)):
            return []
        for tier in tiers:
            if indices := [index for index, name in enumerate(normalized_names) if name in tier.split()]:
                return indices
        return []

    def _has_order_columns(self, names: Sequence[str]) -> bool:
        return any(
            self.find_explicit_column(role, names) is not None
            or (not self.is_disabled(role) and self.find_candidate_columns(role, names))
            for role in ("basket", "quantity", "price", "revenue")
        )

    def recognize_roles(self, fields: Sequence[str]) -> set[str]:
        """Return the roles that `fields` would name as a header."""
        return {
            role
            for role in self.all
            if self.find_candidate_columns(role, fields)
            or (not self.get_position(role) and self.find_explicit_column(role, fields) is not None)
        }

    def assign_columns(self, source_name: str, names: Sequence[str]) -> dict[str, int]:
        """Return the column index of each role that the source has. Raise if a role is missing or ambiguous."""
        indices = {
            role: index for role in self.all if (index := self.find_explicit_column(role, names)) is not None
        }
        for role in self.all:
            if role in indices or self.is_disabled(role):
                continue
            if role in self.given and not self.lenient:
                raise make_unknown_name_error(f"column of {source_name}:", str(self.given[role]), names)
            # Only a label may share its column with another role.
            assigned_indices = {
                index for other_role, index in indices.items() if "label" not in (role, other_role)
            }
            candidates = [
                index for index in self.find_candidate_columns(role, names) if index not in assigned_indices
            ]
            if len(candidates) > 1:
                first, second = (f"{names[index]!r} (column {index + 1})" for index in candidates[:2])
                raise HiersqlError(
                    f"{source_name}: both {first} and {second} could be the {role}. "
                    f"Choose with {format_option('columns', {role: 'NAME'})} or a position."
                )
            if candidates:
                indices[role] = candidates[0]
        if len(names) == len(self.required) == 1:
            indices.setdefault(self.required[0], 0)
        self._check_required_roles(source_name, names, indices)
        return {role: indices[role] for role in self.all if role in indices}

    def is_disabled(self, role: str) -> bool:
        return role in self.given and self.given[role] in (None, "")

    def _check_required_roles(self, source_name: str, names: Sequence[str], indices: dict[str, int]) -> None:
        for role in self.required:
            if role in indices:
                continue
            if self.given.get(role):
                qualified_option = format_option("columns", {f"{self.part}.{role}": "NAME"})
                hint = f"For one table only, pass {qualified_option}." if self.part else ""
                raise make_unknown_name_error(f"column of {source_name}:", str(self.given[role]), names, hint)
            raise HiersqlError(
                f"{source_name} has no column for the {role} among {', '.join(filter(None, names[:20]))}. "
                f"Specify it with {format_option('columns', {role: 'NAME'})}, or by its position."
            )
        if len({indices[role] for role in self.required}) < len(self.required):
            raise InvalidArgumentError(
                f"{source_name}: {' and '.join(self.required)} have the same column. "
                f"Assign distinct ones with {format_option('columns')}."
            )
