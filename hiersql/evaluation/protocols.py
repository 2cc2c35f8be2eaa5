"""Split protocols: the typed parameters of each train/test split strategy."""

import re
from numbers import Integral
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option
from hiersql.utils.parameters import Parameters
from hiersql.utils.time_types import Days, Timestamp


def _parse_test_users(raw_value: Any) -> Any:
    """Convert text such as "1000", "0.2" or "20%" to a count or fraction. Other values pass through."""
    value = raw_value
    if isinstance(value, str) and (match := re.fullmatch(r"(-?\d+)|(-?\d*\.?\d+)(%?)", value.strip())):
        count, fraction, percent_sign = match.groups()
        value = int(count) if count else float(fraction) / (100 if percent_sign else 1)
    if isinstance(value, Integral):
        value = int(value)
    if (isinstance(value, int) and value < 1) or (isinstance(value, float) and not 0 < value <= 1):
        raise ValueError("give a count such as 1000, a fraction such as 0.2, or a file of ids")
    return value


class Protocol(Parameters):
    name: ClassVar[str]

    test_users: Annotated[Any, BeforeValidator(_parse_test_users)] = Field(
        None, description="A count, a fraction, or the ids: a list, a file, a query or a frame."
    )


class LeaveOneOut(Protocol):
    """Train on a subset of the users. For the others, hold out each title in turn and predict it."""

    name = "loo"

    hide: str | None = Field(None, description="Also hide what shares a top segment of this hierarchy.")


class WindowProtocol(Protocol):
    """The parameters of the protocols that train before `cutoff`, and test on a window that starts there."""

    cutoff: Timestamp | None = None
    folds: int = Field(1, ge=1, le=100, description="The number of consecutive test windows.")
    horizon: Days | None = Field(None, description="The length of a test window.")

    @model_validator(mode="after")
    def _check_horizon(self) -> Self:
        if self.folds > 1 and self.horizon is None:
            raise ValueError(
                f"Several folds require a window length, such as {format_option('horizon', '7d')}."
            )
        return self


class Time(WindowProtocol):
    """Train on the interactions before `cutoff`, and test on a window that starts there. Histories end there too."""

    name = "time"


class Replay(WindowProtocol):
    """Train as `Time` does. Each test user makes one request in the window, with all their earlier interactions."""

    name = "replay"


class LeaveLastOut(Protocol):
    """Test on each user's last interaction, with all that share its time, and train on the remainder."""

    name = "last"


class Given(Protocol):
    """Train on the whole warehouse, and test on the user-item pairs of a file, query or frame."""

    name = "given"

    test: Any


class Holdout(Protocol):
    """Test on a random `share` of each user's titles, and train on the remainder."""

    name = "holdout"

    share: float = Field(0.2, gt=0, lt=1)


class Basket(WindowProtocol):
    """Train as `Time` does. Of one basket per test user, hold out `share` of the items, and give the rest as a cart."""

    name = "basket"

    share: float = Field(0.5, gt=0, lt=1)


PROTOCOLS: dict[str, type[Protocol]] = {
    protocol_class.name: protocol_class
    for protocol_class in (LeaveOneOut, Time, Replay, LeaveLastOut, Given, Holdout, Basket)
}


def create_protocol(
    protocol: str | Protocol | type[Protocol] | None, options: dict[str, Any], default: str = "loo"
) -> Protocol:
    """Return `protocol` with the `options` that are not None.

    If `protocol` is None, an option implies the first of `PROTOCOLS` that has it, unless all have it.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(protocol, type):
        protocol = protocol.name
    if isinstance(protocol, Protocol):
        return protocol.with_params(**options)
    protocols_by_option = {
        option: [name for name, protocol_class in PROTOCOLS.items() if option in protocol_class.model_fields]
        for option in options
    }
    protocol = protocol or next(
        (names[0] for names in protocols_by_option.values() if 0 < len(names) < len(PROTOCOLS)), default
    )
    if protocol not in PROTOCOLS:
        raise make_unknown_name_error("protocol", protocol, PROTOCOLS)
    for option, names in protocols_by_option.items():
        if not names:
            valid_names = {
                field for protocol_class in PROTOCOLS.values() for field in protocol_class.model_fields
            }
            raise make_unknown_name_error(
                "option", option, valid_names, f"Pass model parameters with {format_option('set')}."
            )
        if protocol not in names:
            choices = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            raise InvalidArgumentError(
                f"{format_option(option)} belongs to the protocol {choices}, not to {protocol}. "
                "Remove one of them."
            )
    if protocol == "given" and "test" not in options:
        raise InvalidArgumentError(
            f"The protocol given requires a test set: {format_option('test', 'FILE')}."
        )
    return PROTOCOLS[protocol](**options)
