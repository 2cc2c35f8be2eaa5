"""Reading the staged cells of a hierarchy as names, lists and paths, and inferring their format."""

import shlex
from dataclasses import dataclass, replace
from typing import Any

from hiersql.db import Session
from hiersql.hierarchies.definition import CellFormat, Definition, is_sequence_column
from hiersql.hierarchies.records import NameReader, UnknownFieldError
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option, is_command_line
from hiersql.utils.logging import logger

_BATCH_SIZE = 20_000
_MAX_CELL_LENGTH_SHOWN = 100
_MAX_KEYS_SHOWN = 10


@dataclass
class CellReader:
    """Turns `staged_hierarchy_rows` into a row per path, or into `staged_item_values` for an attribute."""

    db: Session
    name: str
    definition: Definition
    columns: list[str]  # the source's names of `definition.cell_columns`
    # The format that was stored with the hierarchy, or None while it is being defined.
    stored_format: CellFormat | None

    @property
    def is_path(self) -> bool:
        return self.definition.form == "path"

    def read_cells(self) -> CellFormat:
        """Return the format in which the cells were read. Raise if a cell is malformed or ambiguous."""
        counts = self.db.fetch_rows("hierarchy_cells/stage_cells", verbatim=self.definition.verbatim)[0]
        if len(self.columns) > 1:
            if counts["special_count"]:
                self._stage_lists(CellFormat())
                self._check_single_names()
                self.db.execute("hierarchy_cells/replace_level_cells")
            return CellFormat()
        cell_format = self.stored_format or self._create_format(counts)
        self._stage_lists(cell_format)
        self._stage_values(cell_format)
        if not self.definition.verbatim:
            cell_format = self._infer_separators(cell_format, counts)
        if not self.is_path:
            self.db.execute("hierarchy_cells/stage_attribute_rows")
            return cell_format
        if not cell_format.has_lists and not cell_format.level_separator:
            if self.stored_format or counts["unquoted_count"]:
                self._check_single_names()
            elif self.db.fetch_value("hierarchy_cells/find_list_cell"):
                cell_format = replace(cell_format, has_lists=True)
        self.db.execute("hierarchy_cells/stage_path_rows", level_separator=cell_format.level_separator)
        return cell_format

    def _create_format(self, counts: dict[str, Any]) -> CellFormat:
        definition = self.definition
        # One cell such as `[REC]` does not make a column of lists.
        bracketed_count = counts["unquoted_count"] + counts["enclosed_count"]
        has_lists = counts["list_count"] > 0 or (
            2 * bracketed_count > counts["cell_count"]
            and (counts["unquoted_count"] > 0 or bracketed_count > 1)
        )
        if self.is_path:
            return CellFormat(definition.separator, definition.list_separator, has_lists)
        list_separator = definition.separator
        has_other_separator = has_lists or counts["pipe_count"] or counts["comma_count"]
        if is_sequence_column(self.columns[0]) and not (definition.verbatim or has_other_separator):
            list_separator = list_separator or " "
        return CellFormat(None, list_separator, has_lists)

    def _stage_lists(self, cell_format: CellFormat) -> None:
        has_nested_cells = self.db.fetch_value(
            "hierarchy_cells/stage_lists",
            has_lists=cell_format.has_lists,
            is_path=self.is_path,
            list_separator=cell_format.list_separator,
        )
        if has_nested_cells:
            for batch in self.db.fetch_arrow("hierarchy_cells/list_nested_cells").to_batches(_BATCH_SIZE):
                self._insert_nested_cells(batch.to_pylist())

    def _insert_nested_cells(self, cells: list[dict[str, Any]]) -> None:
        import pyarrow as pa

        reader = NameReader(
            self.definition.field, prefers_id=self.definition.form == "edges", is_path=self.is_path
        )
        rows = []
        for row in cells:
            paths, is_flat = self._read_nested_cell(reader, row["cell"])
            rows += [{"cell_index": row["cell_index"], "names": names, "is_flat": is_flat} for names in paths]
        schema = pa.schema({"cell_index": pa.int64(), "names": pa.list_(pa.string()), "is_flat": pa.bool_()})
        self.db.execute("hierarchy_cells/insert_lists", parsed_lists=pa.Table.from_pylist(rows, schema))

    def _read_nested_cell(self, reader: NameReader, cell: str) -> tuple[list[list[str]], bool]:
        try:
            return reader.read_paths(cell)
        except UnknownFieldError as error:
            raise self._make_error(
                cell,
                f"has a record with the fields {', '.join(error.keys[:_MAX_KEYS_SHOWN])}",
                f"Pass the one that names the segment as {format_option('field', 'NAME')}. For a map, pass "
                f"{format_option('field', 'keys')} or {format_option('field', 'values')}.",
            ) from None
        except ValueError, RecursionError:
            raise self._make_error(
                cell,
                "looks like a list or a record, but cannot be read as one",
                f"Correct it, or pass {format_option('verbatim', True)} if the cells are plain names.",
            ) from None

    def _check_single_names(self) -> None:
        if cell := self.db.fetch_value("hierarchy_cells/find_list_cell"):
            raise self._make_error(
                cell,
                "holds several names, but its column is one level",
                f"Pass that column alone as {format_option('path')} or {format_option('attribute')}, "
                f"or pass {format_option('verbatim', True)} if the cells are plain names.",
            )

    def _stage_values(self, cell_format: CellFormat) -> None:
        splits_at_pipes = not self.definition.verbatim and (
            not self.is_path or "|" not in (cell_format.level_separator or "|")
        )
        list_separator = cell_format.list_separator or ("|" if splits_at_pipes else None)
        self.db.execute("hierarchy_cells/stage_values", list_separator=list_separator, is_path=self.is_path)

    def _infer_separators(self, cell_format: CellFormat, counts: dict[str, Any]) -> CellFormat:
        candidates = self.db.fetch_rows("hierarchy_separators/list_candidates")[0]
        if self.is_path:
            lacks_level_separator = cell_format.level_separator is None and (
                candidates["has_arrow"] or candidates["has_other_separator"]
            )
        else:
            lacks_level_separator = (
                candidates["has_arrow"]
                and self.definition.form == "attribute"
                and not self.definition.separator
            )
        if lacks_level_separator:
            cell_format = self._infer_level_separator(cell_format)
        if candidates["has_list_separator"] and cell_format.list_separator is None:
            infer_separator = (
                self._infer_path_separator if cell_format.level_separator else self._infer_value_separator
            )
            cell_format = infer_separator(cell_format, has_pipes=counts["pipe_count"] > 0)
        is_unsplit = not (cell_format.level_separator or cell_format.list_separator or cell_format.has_lists)
        if is_unsplit and is_sequence_column(self.columns[0]) and self.is_path and counts["spaced_example"]:
            raise self._make_error(
                counts["spaced_example"],
                "is a sequence of tokens according to its header",
                f"Pass {_format_options(separator=' ')} if they are levels, {format_option('attribute')} if they "
                f"are values, or {format_option('verbatim', True)} if the cells are plain names.",
            )
        return cell_format

    def _infer_level_separator(self, cell_format: CellFormat) -> CellFormat:
        for row in self.db.fetch_rows("hierarchy_separators/infer_level_separator", is_path=self.is_path):
            column = self.definition.cell_columns[0]
            options = _format_options(path=column, separator=row["separator"])
            if row["separator"] == "|":
                options += f"; for several values, {_format_options(attribute=column)}"
            alternative = format_option("verbatim", True) if self.is_path else _format_options(separator="|")
            self._accept_separator(row, row["is_certain"] and self.is_path, "a path", options, alternative)
            cell_format = replace(cell_format, level_separator=row["separator"])
            self._stage_values(cell_format)
        return cell_format

    def _infer_path_separator(self, cell_format: CellFormat, has_pipes: bool) -> CellFormat:
        for row in self.db.fetch_rows(
            "hierarchy_separators/infer_path_separator", level_separator=cell_format.level_separator
        ):
            options = _format_options(list_separator=row["separator"])
            if row["is_likely"]:
                alternative = _format_options(list_separator="|")
                self._accept_separator(
                    row, row["is_certain"] and not has_pipes, "several paths", options, alternative
                )
                cell_format = replace(cell_format, list_separator=row["separator"])
                self._stage_values(cell_format)
            elif not self.stored_format:
                logger.warning(
                    f"{self.name}: read cells such as {shorten_cell(self._get_cell(row))} as one path. "
                    f"If they hold several, pass {options}."
                )
        return cell_format

    def _infer_value_separator(self, cell_format: CellFormat, has_pipes: bool) -> CellFormat:
        for row in self.db.fetch_rows("hierarchy_separators/infer_value_separator", is_path=self.is_path):
            options = _format_options(attribute=self.definition.cell_columns[0], separator=row["separator"])
            alternative = _format_options(**{"list_separator" if self.is_path else "separator": "|"})
            is_certain = row["is_certain"] and not has_pipes and not self.is_path
            self._accept_separator(row, is_certain, "several values", options, alternative)
            cell_format = replace(cell_format, list_separator=row["separator"])
            self._stage_values(cell_format)
        return cell_format

    def _get_cell(self, row: dict[str, Any]) -> str:
        return self.db.fetch_value("hierarchy_cells/get_cell", cell_index=row["cell_index"])

    def _accept_separator(
        self, row: dict[str, Any], is_certain: bool, content: str, options: str, alternative: str
    ) -> None:
        """Log an inferred separator. Raise if it is uncertain, or would change how a stored hierarchy is read."""
        cell = self._get_cell(row)
        if not is_certain or self.stored_format:
            raise self._make_error(
                cell,
                f"may hold {content}",
                f"If so, pass {options}. If {row['separator']!r} is part of the names, pass {alternative}.",
            )
        logger.warning(
            f"{self.name}: read cells such as {shorten_cell(cell)} as {content}, as with {options}. "
            f"If {row['separator']!r} is part of the names, pass {alternative}."
        )

    def _make_error(self, cell: str, problem: str, remedy: str) -> HiersqlError:
        location = self.db.fetch_rows("hierarchy_cells/locate_cell", cell=cell)[0]
        message = (
            f"The cell {shorten_cell(cell)} in the column {self.columns[location['column_index'] - 1]!r} "
            f"of the item {location['item_id']!r} {problem}. {remedy}"
        )
        if self.stored_format:
            message += (
                f" These are options of the hierarchy {self.name!r}, which reads that column: "
                "define it again or drop it, then repeat the load. Nothing was loaded."
            )
        return HiersqlError(message)


def shorten_cell(cell: str) -> str:
    return repr(cell if len(cell) <= _MAX_CELL_LENGTH_SHOWN else cell[:_MAX_CELL_LENGTH_SHOWN] + "…")


def _format_options(**values: str) -> str:
    """Return arguments that can be pasted: the shell interprets `>`, `;` and `|`."""
    if is_command_line():
        # Unquoted, `,` and `.` would read as the message's own punctuation.
        return " ".join(
            format_option(keyword, f"'{value}'" if value in (",", ".") else shlex.quote(value))
            for keyword, value in values.items()
        )
    return ", ".join(format_option(keyword, value) for keyword, value in values.items())
