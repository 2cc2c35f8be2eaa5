"""A sheet of a workbook as a source table."""

from pathlib import Path
from typing import TYPE_CHECKING

from hiersql.ingest import layout
from hiersql.ingest.frames import FRAME_RELATION
from hiersql.ingest.options import ReadOptions
from hiersql.ingest.roles import Roles
from hiersql.ingest.table import SourceTable
from hiersql.utils.errors import HiersqlError, make_unknown_name_error
from hiersql.utils.interface import format_option

if TYPE_CHECKING:
    import fastexcel
    import polars as pl


def open_sheet(path: Path, roles: Roles, options: ReadOptions) -> SourceTable:
    """Open `options.sheet`, or else the only sheet that matches `roles`. Values are read as text, so none is lost."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(path)
        if options.sheet is not None and options.sheet not in workbook.sheet_names:
            raise make_unknown_name_error(f"sheet of {path}:", options.sheet, workbook.sheet_names)
        sheets = {
            name: workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            for name in ([options.sheet] if options.sheet else workbook.sheet_names)
        }
    except fastexcel.FastExcelError as error:
        reason = str(error).splitlines()[0]
        raise HiersqlError(f"{path} is not a readable workbook ({reason}). Save it again.") from error
    samples = {
        name: [[(field or "").strip() for field in row] for row in sheet.head(layout.SAMPLE_ROW_COUNT).rows()]
        for name, sheet in sheets.items()
    }
    sheet_name = _select_sheet(path, samples, roles)
    sheet_layout = layout.infer_layout(str(path), samples[sheet_name], roles, options.header)
    return SourceTable(
        str(path),
        FRAME_RELATION,
        sheet_layout.names,
        ["VARCHAR"] * len(sheet_layout.names),
        {"source_frame": _format_durations(sheets[sheet_name].slice(sheet_layout.skip_rows)).to_arrow()},
        is_untyped=True,
        has_header=sheet_layout.has_header,
        first_line=sheet_layout.skip_rows + 1,
        skipped_bad_rows=sheet_layout.bad_rows,
        skipped_blank_count=sheet_layout.blank_count,
        rounded_values=_find_rounded_values(workbook, sheet_name, sheets[sheet_name]),
    )


def _find_rounded_values(
    workbook: fastexcel.ExcelReader, sheet_name: str, sheet: pl.DataFrame
) -> dict[int, list[str]]:
    """Return the numeric cells of each column that have more than the 15 digits that a spreadsheet keeps."""
    is_long = [column.str.contains(r"^-?\d{16,}$") for column in sheet]
    if not any(mask.any() for mask in is_long):
        return {}
    # Read as a boolean, a numeric cell has a value and a text cell has none.
    booleans = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="boolean").to_polars()
    return {
        index: column.filter(is_long[index] & booleans[:, index].is_not_null()).unique().to_list()
        for index, column in enumerate(sheet)
    }


def _format_durations(sheet: pl.DataFrame) -> pl.DataFrame:
    """Rewrite `h:mm:ss` cells, which are read as times after the spreadsheet's epoch, as HH:MM:SS."""
    import polars as pl

    text = pl.all()
    # The epoch is 1899-12-31, so a day of January 1900 adds 24 hours. Among other dates it is a date.
    days = text.str.extract(r"^1900-01-(\d\d) ").cast(pl.Int32)
    hours = 24 * days + text.str.extract(r"^1900-01-\d\d (\d\d):").cast(pl.Int32)
    has_dates = text.str.contains(r"^(19[1-9]|2\d\d)\d-").any()
    has_durations = text.str.starts_with("1899-12-31 ").any()
    return sheet.select(
        pl.when(hours.is_not_null() & has_durations & ~has_dates)
        .then(hours.cast(pl.String) + text.str.slice(13))
        .otherwise(text.str.replace(r"^1899-12-31 (\d\d:)", "$1"))
        .name.keep()
    )


def _select_sheet(path: Path, samples: dict[str, layout.Rows], roles: Roles) -> str:
    names = [name for name, rows in samples.items() if rows] or list(samples)[:1]
    names = [name for name in names if layout.find_header_row(samples[name], roles) is not None] or names
    if len(names) > 1 and roles.required:
        # A sheet of interactions has item and user columns too, but is neither the items nor the users table.
        interaction_roles = Roles(("user", "item"))
        names = [
            name for name in names if layout.find_header_row(samples[name], interaction_roles) is None
        ] or names
    if len(names) > 1:
        raise HiersqlError(
            f"{path} has the sheets {', '.join(names)}. Choose one with {format_option('sheet')}."
        )
    return names[0]
