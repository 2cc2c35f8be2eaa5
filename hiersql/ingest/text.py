"""Conversion of text files to what DuckDB reads: UTF-8 with LF line ends."""

import codecs
import gzip
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

# A larger block leaves the CPU cache while it is searched. Each read may wait for another thread to release the GIL.
SCAN_BYTES = 1 << 20
# The default sample of chardet.
_SAMPLE_BYTES = 200_000
# Without this restriction, chardet mistakes short text for rarer encodings.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "cp932"]
_ENCODINGS += ["cp949", "cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256"]
# Below this confidence, chardet often mistakes Western text for another code page.
_MIN_CONFIDENCE = 0.05
_QUOTES = (b"'", b'"')


class TextFile(NamedTuple):
    path: Path  # UTF-8 with LF line ends
    source_encoding: str
    quote_offsets: dict[bytes, int]  # the first offsets of the apostrophe and the double quote, if they occur


def convert_to_utf8(path: Path, name: str, encoding: str | None, output_path: Path) -> TextFile:
    """Return the file to read, which is `path` or its conversion at `output_path`."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        detected_encoding, confidence = _detect_encoding(sample)
        codec = codecs.lookup(encoding or detected_encoding).name.replace("ascii", "utf-8")
        if codec.startswith("utf-8") and open_file is open and b"\r" not in sample:
            offsets = find_first_offsets(path, b"\r", *_QUOTES)
            if b"\r" not in offsets:
                return TextFile(path, codec, offsets)
        is_guess = not encoding and not codec.startswith("utf")
        # Invalid UTF-8 is copied unchanged, and makes a bad row.
        errors = "surrogateescape" if codec.startswith("utf-8") else "strict"
        with open_file(path, "rt", encoding=codec, errors=errors) as text, output_path.open("wb") as output:
            while block := text.read(SCAN_BYTES) + text.readline():
                if is_guess and not block.isascii():
                    _check_unambiguous(block, name, codec, confidence)
                output.write(block.removeprefix("\ufeff").encode("utf-8", errors))
    except UnicodeError as error:
        raise HiersqlError(f"{name} is not {codec} text. Specify its {format_option('encoding')}.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise HiersqlError(f"{name} is not a complete gzip file ({error}). Export it again.") from error
    if is_guess:
        logger.warning(
            f"{name} was read as {codec}. If its text is garbled, pass {format_option('encoding')}."
        )
    return TextFile(output_path, codec, find_first_offsets(output_path, *_QUOTES))


def _detect_encoding(sample: bytes) -> tuple[str, float]:
    """Return the encoding and its confidence. Without NUL bytes, ASCII is not UTF-16 or UTF-32."""
    if sample.isascii() and b"\0" not in sample:
        return "ascii", 1.0
    import chardet

    detected = chardet.detect(sample, include_encodings=_ENCODINGS)
    return detected["encoding"] or "ascii", detected["confidence"]


def _check_unambiguous(block: str, name: str, codec: str, confidence: float) -> None:
    """Raise if a field of `block` is valid UTF-8 or, after a weak guess, is different text in cp1252."""
    for field in dict.fromkeys(re.findall(r'[^\x00-\x7f][^,;\t"\n]*', block)):
        is_utf8 = "\ufffd" not in field.encode(codec).decode("utf-8", "replace")
        other_codec = "utf-8" if is_utf8 else "cp1252" if confidence < _MIN_CONFIDENCE else codec
        if field.encode(codec).decode(other_codec, "replace") != field:
            example = re.findall("[A-Za-z]{0,20}" + re.escape(field[:30]), block)[0]
            options = (
                f"{format_option('encoding', choice)} for {example.encode(codec).decode(choice, 'replace')!r}"
                for choice in (other_codec, codec)
            )
            raise HiersqlError(
                f"The encoding of {name} is mixed or unclear. Pass {', '.join(options)}, or another."
            )


def find_first_offsets(path: Path, *characters: bytes) -> dict[bytes, int]:
    """Return the first offset of each one-byte character that occurs in the file, which is read at most once."""
    offsets: dict[bytes, int] = {}
    with path.open("rb") as file:
        while len(offsets) < len(characters) and (block := file.read(SCAN_BYTES)):
            for character in characters:
                if character not in offsets and (index := block.find(character)) >= 0:
                    offsets[character] = file.tell() - len(block) + index
    return offsets
