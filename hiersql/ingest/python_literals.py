"""Conversion of Python dictionaries, one per line, to JSON Lines. Many public data sets were printed that way."""

import ast
from pathlib import Path

from hiersql.ingest.frames import to_json_text
from hiersql.utils.errors import HiersqlError


def convert_literals_to_json(path: Path, name: str, output_path: Path) -> Path:
    """Write each dictionary, or list of them, as JSON Lines. Any other line is copied, and becomes a bad row."""
    has_records = False
    with path.open("rb") as lines, output_path.open("wb") as output:
        for line in filter(bytes.strip, lines):
            try:
                value = ast.literal_eval(line.decode("utf-8-sig").strip())
                records = value if isinstance(value, list) else [value]
                output.write("".join(to_json_text(record) + "\n" for record in records).encode())
                has_records = True
            except (ValueError, SyntaxError, TypeError, RecursionError) as error:
                if not has_records:
                    raise HiersqlError(
                        f"{name} is not JSON, and its first line is not a whole Python dictionary. Export it as JSON."
                    ) from error
                output.write(line)
    return output_path
