"""Parsing of lists and records that were written as text: JSON, and what Python, NumPy, R or a database prints."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(
    r"""\s*(?:
        ,\s*dtype=[^)]*
        | u?(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
        | (?P<opener>[\[{(]|(?:c|array|list|set|frozenset|np\.\w+)\()
        | (?P<closer>[\]})])
        | (?P<comma>,)
        | (?P<colon>:|=>?)
        | (?P<number>-?\d+(?:\.\d+)?)(?=[-\s\d.]*[,\]})])
        | (?P<constant>None|null|NULL|nil|nan|NaN|NA|<NA>|[Tt]rue|[Ff]alse)(?=\s*[,\]})'"]|\s+(?:None|nan)\b)
        | (?P<word>[^\[\]{}(),:='"\s][^\[\]{}(),:=]*)
        | (?P<invalid>\S)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CLOSER_BY_OPENER = {"[": "]", "{": "}", "(": ")"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt\\'\"/])")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
# A list of one value whose inner quotes were not escaped, as in ["TVs > 32" screens"].
_UNESCAPED_VALUE = re.compile(r'\["(?!.*"\s*,?\s*")([^\[\]]*)"\]')


def parse_literal(text: str) -> Any:
    """Return the lists, dicts and scalars that `text` spells. Raise ValueError if it is malformed."""
    # Without double quotes and escapes, a Python literal differs from JSON only in its quotes and constants.
    json_text = text if '"' in text or "\\" in text else text.replace("'", '"')
    with suppress(ValueError):
        return json.loads(json_text)
    try:
        values = _parse_container(_TOKEN.finditer(text), None)
    except ValueError:
        if match := _UNESCAPED_VALUE.fullmatch(text):
            return [match[1]]
        raise
    if len(values) > 1 and not all(isinstance(value, str | dict) for value in values):
        raise ValueError("text follows the closing bracket")
    return values[0] if len(values) == 1 else values


def _parse_container(tokens: Iterator[re.Match[str]], closer: str | None) -> Any:
    """Consume `tokens` through `closer`, which is None at the top level. Return a list, or a dict if it has keys."""
    keys: list[str] = []
    values: list[Any] = []
    previous_kind = "comma"
    for token in tokens:
        if (kind := token.lastgroup) is None:
            continue
        text = token[kind]
        if kind == "closer" and text == closer:
            break
        if kind == "colon" and closer == "}" and len(values) == len(keys) + 1:
            keys.append(str(values.pop()))
        elif kind != "comma":
            follows_delimiter = previous_kind in ("comma", "colon")
            # NumPy omits the commas, but never beside an unquoted word.
            if kind in ("closer", "colon", "invalid") or (
                "word" in (kind, previous_kind) and not follows_delimiter
            ):
                raise ValueError(f"unexpected {text!r}")
            values.append(_parse_value(tokens, kind, text, closer))
        previous_kind = kind
    else:
        if closer:
            raise ValueError(f"no closing {closer!r}")
    return dict(zip(keys, values, strict=True)) if keys or (closer == "}" and not values) else values


def _parse_value(tokens: Iterator[re.Match[str]], kind: str, text: str, closer: str | None) -> Any:
    if kind == "opener":
        value = _parse_container(tokens, _CLOSER_BY_OPENER[text[-1]])
        is_constructor = len(text) > 1 and text != "c("
        return value[0] if is_constructor and len(value) == 1 else value
    if kind == "quoted":
        return _ESCAPE.sub(_decode_escape, text[1:-1])
    if kind == "constant":
        return {"true": True, "false": False}.get(text.lower())
    if kind == "number":
        # An id such as 007 stays text.
        return text if re.match(r"-?0\d", text) else json.loads(text)
    if closer is None or text.startswith("..."):
        raise ValueError(f"unexpected {text!r}")
    return text.strip()


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape[1:], 16)) if len(escape) > 1 else _CONTROL_CHARACTERS.get(escape, escape)
