"""The arguments that `evaluate` and `tune` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from hiersql.evaluation.protocols import Protocol, create_protocol
from hiersql.ingest import ReadOptions, Source
from hiersql.ingest.options import Columns
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

MAX_TOP_N = 10_000


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    target: str
    protocol: Protocol
    top_ns: Sequence[int]
    seed: int
    subsets: Mapping[str, Source] = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        if not self.top_ns or not all(1 <= top_n <= MAX_TOP_N for top_n in self.top_ns):
            raise InvalidArgumentError(
                f"{format_option('top_n')} takes list lengths from 1 to {MAX_TOP_N:,}."
            )

    @staticmethod
    def from_options(
        protocol: str | Protocol | None, default_protocol: str, options: Mapping[str, Any], **arguments: Any
    ) -> EvaluationRequest:
        """`options` has the fields of the protocol and those of `ReadOptions`."""
        read_names = {read_field.name for read_field in fields(ReadOptions)}
        read_options = ReadOptions(**{name: value for name, value in options.items() if name in read_names})
        protocol_options = {name: value for name, value in options.items() if name not in read_names}
        return EvaluationRequest(
            protocol=create_protocol(protocol, protocol_options, default_protocol),
            read_options=read_options,
            **arguments,
        )
