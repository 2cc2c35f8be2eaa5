"""Parsing lists and records from text, and selecting their names."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hiersql.hierarchies.literals import parse_literal
from hiersql.hierarchies.records import NameReader, UnknownFieldError

TEXTS = st.text(st.sampled_from("ab '\",:[]{}()\\\n\xa0é=1") | st.characters(codec="utf-8"), max_size=6)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXTS, children, max_size=3),
)


@given(st.lists(VALUES, max_size=4))
def test_parse_literal_inverts_repr_and_json(value):
    assert parse_literal(repr(value)) == parse_literal(json.dumps(value)) == value


@pytest.mark.parametrize(
    "text, expected",
    [
        (str(np.array(["a b", "it's", None], dtype=object)), ["a b", "it's", None]),
        (str(np.array([1, 20, 3])), [1, 20, 3]),
        (str([np.array(["a", "b"], dtype=object), np.array(["c"])]), [["a", "b"], ["c"]]),
        (str([np.str_("a"), np.int64(2)]), ["a", 2]),
        ("[u'Caf\\xe9', u'x']", ["Café", "x"]),
        ('c("Low Fat", NA, "< 30 Mins")', ["Low Fat", None, "< 30 Mins"]),
        ("('a',)", ["a"]),
        ("set()", []),
        ("'Beauty', 'Hair Care'", ["Beauty", "Hair Care"]),
        ("[[Home, Children's], [007, 80s]]", [["Home", "Children's"], ["007", "80s"]]),
        ("[{'id': 1, 'name': Drama}]", [{"id": 1, "name": "Drama"}]),
        ("{Drama=1, Sci-Fi=2}", {"Drama": 1, "Sci-Fi": 2}),
        ('["TVs >> 32" screens"]', ['TVs >> 32" screens']),
    ],
)
def test_parse_literal_reads_printed_values(text, expected):
    assert parse_literal(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "['a', 'b",
        "['a', 'b'",
        "[{'id': 1, 'name': 'Dra",
        "[{'id': 1, 'name'}]",
        "['a', 'b')",
        "['a', ...]",
        "['a' ... 'z']",
        "['it's', 'b']",
        "['a']|['b']",
        "['a'] ['b']",
        "[Genre(name='a')]",
        'a:1:{i:0;s:5:"Drama";}',
        "<genre>Drama</genre>",
    ],
)
def test_parse_literal_malformed_text_raises(text):
    with pytest.raises(ValueError, match=r"unexpected|closing|longer"):
        parse_literal(text)


@pytest.mark.parametrize(
    "value, field, expected",
    [
        ([{"id": 1, "name": "a"}, {"id": 2, "name": None}, None], None, ["a"]),
        ([{"character": "x", "credit_id": "5f", "name": "a", "order": 0}], None, ["a"]),
        ([{"count": "31", "name": "to-read"}], None, ["to-read"]),
        ([{"id": "1", "description": "a"}, {"id": "2", "description": None}], None, ["a"]),
        ([{"genreId": 1, "genreName": "a", "slug": "x"}], None, ["a"]),
        ([{"id": 7, "name": 1917}], None, ["1917"]),
        ({"edges": [{"node": {"title": "a"}}, {"node": {"title": "b"}}]}, None, ["a", "b"]),
        ({"Indie": 22, "Title Match": 3, "Puzzle": None, "RPG": 0}, None, ["Indie", "Title Match"]),
        ([{"key": "a", "value": 2}, {"key": "b", "value": 1}], None, ["a", "b"]),
        ([("a", 2), ("b", 1)], None, ["a", "b"]),
        ({"/m/01": "a", "/m/02": "b"}, None, ["a", "b"]),
        (['{"name": "a"}', "[REC]"], None, ["a", "[REC]"]),
        ([{"id": 1, "name": "a"}], "ID", ["1"]),
        ({"top": "a", "sub": "b"}, "values", ["a", "b"]),
        ({"a": "x", "b": "y"}, "keys", ["a", "b"]),
    ],
)
def test_read_paths_selects_names(value, field, expected):
    assert NameReader(field).read_paths(repr(value)) == ([expected], True)


def test_read_paths_joins_surrogate_pairs_and_rejects_lone_surrogates():
    assert NameReader().read_paths(r"[u'\ud83c\udfb8']") == ([["\N{GUITAR}"]], True)
    with pytest.raises(UnicodeError):
        NameReader().read_paths(r'["\ud83c"]')


@pytest.mark.parametrize(
    "value, reader",
    [
        ([{"id": 1}], NameReader()),
        ([{"genre_id": 1, "weight": 0.5}], NameReader()),
        ([{"code": 3, "weight": 0.5}], NameReader()),
        ([{"genre": None, "count": 3}], NameReader()),
        ([{"code": "a", "text": "b"}], NameReader()),
        ([{"name": "a"}], NameReader("title")),
        ({"name": "Hats", "parent": {"name": "Clothing"}}, NameReader(is_path=True)),
    ],
)
def test_read_paths_ambiguous_record_raises(value, reader):
    with pytest.raises(UnknownFieldError):
        reader.read_paths(repr(value))
