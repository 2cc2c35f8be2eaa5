"""The conditions under which an evaluation has the metric `revenue`, which `_hiersql.score_users` defines."""

from hiersql.datasets.loader import check_has_prices
from hiersql.evaluation.runs import Evaluation
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

# The protocols whose test data are rows of the log, with their prices.
_PRICED_PROTOCOLS = ("time", "replay", "last", "basket")


def check_measures_revenue(evaluation: Evaluation) -> None:
    option = format_option("metric", "revenue")
    check_has_prices(evaluation.target_state, option)
    if evaluation.splitter.protocol not in _PRICED_PROTOCOLS:
        raise InvalidArgumentError(
            f"The protocol {evaluation.splitter.protocol} does not measure revenue. "
            f"With {option}, set {format_option('protocol')} to one of: {', '.join(_PRICED_PROTOCOLS)}."
        )
