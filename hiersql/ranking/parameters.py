"""The ranking parameters, which every model has."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from hiersql.utils.parameters import FREE_TEXT, Parameters

RULE_ACTIONS = ("allow", "deny", "boost", "pin")
BALANCE_BY_KIND = "kind"
BALANCE_BY_REPEAT = "repeat"
_WATCHED_SHARES = "watched"
_PLUS_AFTER_NUMBER = re.compile(r"(?<=\d)\s*\+\s*")


class ConstraintParameters(Parameters):
    """The constraints on a list. They do not affect fitting."""

    allow: tuple[str, ...] = Field(
        (), description="Queries. Only titles that all return are eligible.", json_schema_extra=FREE_TEXT
    )
    deny: tuple[str, ...] = Field(
        (), description="Queries. Titles that any returns are excluded.", json_schema_extra=FREE_TEXT
    )
    boost: tuple[str, ...] = Field(
        (), description="Queries whose column `boost` multiplies a score.", json_schema_extra=FREE_TEXT
    )
    pin: tuple[str, ...] = Field(
        (),
        description="Queries whose column `rank` is a title's rank in a list.",
        json_schema_extra=FREE_TEXT,
    )
    cap: str | None = Field(None, description="The maximum titles per segment in a list: genres:2+actors:1.")
    balance: str | None = Field(None, description="The groups of calibration: kind, repeat, or a target.")
    balance_share: str = Field(
        _WATCHED_SHARES,
        description="Each user's `watched` shares, or fixed ones: 0.3 of segments or repeats, or drama:0.5.",
    )
    balance_strength: float = Field(1.0, ge=0, le=1, description="0 ranks by score only, and 1 by share.")
    new_share: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The share of each list that is reserved for titles without training data.",
    )

    @staticmethod
    def from_model_params(params: Mapping[str, Any]) -> ConstraintParameters:
        """Return the constraints among the stored parameters of a model."""
        return ConstraintParameters(
            **{field: params[field] for field in ConstraintParameters.model_fields if field in params}
        )

    @property
    def rules(self) -> list[tuple[str, str]]:
        """The (action, query) of each rule."""
        return [(action, query) for action in RULE_ACTIONS for query in getattr(self, action)]

    @property
    def caps(self) -> dict[str, int]:
        """The limit per segment, by target name."""
        if self.cap is None:
            return {}
        return {name: int(limit) for name, limit in _parse_named_numbers(self.cap).items()}

    @property
    def shares(self) -> dict[str, float] | None:
        """The fixed target shares by group, or None for `watched`. The group '' is the remainder."""
        if self.balance_share == _WATCHED_SHARES:
            return None
        default_name = BALANCE_BY_REPEAT if self.balance == BALANCE_BY_REPEAT else "segment"
        shares = _parse_named_numbers(self.balance_share, default_name)
        return shares | {"": max(0.0, 1 - sum(shares.values()))}

    @property
    def is_balanced(self) -> bool:
        return self.balance is not None and self.balance_strength > 0

    @property
    def balance_target(self) -> str | None:
        """The target whose segments are the groups of the balance, or None."""
        is_built_in = self.balance in (BALANCE_BY_KIND, BALANCE_BY_REPEAT)
        return self.balance if self.is_balanced and not is_built_in else None

    @property
    def is_balanced_by_repeat(self) -> bool:
        return self.is_balanced and self.balance == BALANCE_BY_REPEAT

    @field_validator(*RULE_ACTIONS, mode="before")
    @classmethod
    def _convert_to_queries(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, str) else value

    @field_validator("cap", "balance_share", mode="before")
    @classmethod
    def _convert_to_text(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return "+".join(f"{name}:{number}" for name, number in value.items())
        return str(value) if isinstance(value, int | float) else value

    @field_validator("cap")
    @classmethod
    def _check_cap(cls, text: str | None) -> str | None:
        limits = {} if text is None else _parse_named_numbers(text)
        if not all(name and 1 <= limit < 2**31 and limit.is_integer() for name, limit in limits.items()):
            raise ValueError("expected a target and an integer of at least 1, as in genres:2")
        return text

    @field_validator("balance_share")
    @classmethod
    def _check_shares(cls, text: str) -> str:
        shares = [] if text == _WATCHED_SHARES else _parse_named_numbers(text).values()
        if not (all(share >= 0 for share in shares) and sum(shares) <= 1 + 1e-9):
            raise ValueError("expected watched, or shares that add up to 1 at most, as in 0.3 or drama:0.5")
        return text

    @model_validator(mode="after")
    def _check_balance(self) -> Self:
        if self.balance == BALANCE_BY_KIND and (self.shares or {}).keys() - {"item", "segment", ""}:
            raise ValueError("The kinds are item and segment. Write balance_share as in 0.3 or segment:0.3.")
        if self.balance == BALANCE_BY_REPEAT and (self.shares or {}).keys() - {BALANCE_BY_REPEAT, ""}:
            raise ValueError("With balance=repeat, balance_share is the share of repeats, as in 0.5.")
        return self


class RankingParameters(ConstraintParameters):
    beta: float = Field(0.0, ge=-4, le=4, description="Scores are divided by popularity to this power.")
    recommend_seen: bool = Field(False, description="Whether a user's seen titles may be recommended.")


def _parse_named_numbers(text: str, default_name: str = "") -> dict[str, float]:
    """Parse `a:1+b:2` into a dict. An invalid number becomes NaN, which fails every validation."""
    numbers = {}
    for part in _PLUS_AFTER_NUMBER.split(text.strip()):
        name, _, number = part.rpartition(":")
        try:
            numbers[name or default_name] = float(number)
        except ValueError:
            numbers[name or default_name] = float("nan")
    return numbers
