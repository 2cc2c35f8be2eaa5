"""Category cells as catalogs have them. All inputs are made up. Items have the ids 1, 2, ... in row order."""

import json
import re

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures.hierarchies import get_compact_segments

from hiersql import HiersqlError

costly = pytest.mark.costly

PATH = {"path": "c"}
ATTRIBUTE = {"attribute": "c"}
NAMES = [
    "Rock & Roll",
    "Sci-Fi",
    "Children's",
    "(no genres listed)",
    "[REC]",
    "[REC] 2",
    "Health, Mind & Body",
    "Health",
    "Downey, Jr.",
    "Crosby, Stills, Nash & Young",
    "(500) Days",
    "'Til Death",
    "'80s",
    '12" Singles',
    "(0, 10]",
    "[10, 20)",
    ">100",
    "Under $1,000",
    "Toys &amp; Games",
    "Star Wars: Rebels",
    "Steins;Gate",
    "None",
]
RECORDS = [
    [{"id": 1, "name": "Children's"}, {"id": 2, "name": 'Mind, "Body"'}],
    [{"id": 1, "name": "Children's"}, {"id": 3, "name": None}],
    [],
    None,
]
PATH_LIST_SEGMENTS = {"A": "12", "A/Bob's": "1", "A/x, y": "2", "B": "2", "B/x, y": "2"}


def make_items(cells, column="c"):
    return pl.DataFrame({"item_id": [str(index + 1) for index in range(len(cells))], column: cells})


def load_in_format(warehouse, values, source_format, directory):
    """Load `values` as the column c."""
    table = pa.table({"item_id": [str(index + 1) for index in range(len(values))], "c": values})
    source = directory / f"items.{source_format}"
    if source_format in ("repr.csv", "json.csv"):
        serialize = repr if source_format == "repr.csv" else json.dumps
        make_items([None if value is None else serialize(value) for value in values]).write_csv(source)
    elif source_format == "numpy.csv":
        table.to_pandas().to_csv(source, index=False)
    elif source_format == "jsonl":
        source.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif source_format == "parquet":
        pq.write_table(table, source)
    else:
        source = pl.from_arrow(table) if source_format == "polars" else pd.DataFrame(table.to_pydict())
    warehouse.load(items=source)
    return source


@costly
@pytest.mark.parametrize(
    "source_format", ["repr.csv", "json.csv", "numpy.csv", "jsonl", "parquet", "polars", "pandas"]
)
@pytest.mark.parametrize(
    "values, arguments, expected",
    [
        (RECORDS, ATTRIBUTE, {"Children's": "12", 'Mind, "Body"': "1"}),
        (RECORDS, PATH, {"Children's": "12", 'Children\'s/Mind, "Body"': "1"}),
        ([{"id": 1, "name": "A, B", "poster": None}, None], PATH, {"A, B": "1"}),
        ([{"Indie": 5, "RPG": 1}, {"Indie": 2}], ATTRIBUTE, {"Indie": "12", "RPG": "1"}),
        (
            [["A", "Bob's", "T"], ["B", None, "T"], ["A"], []],
            PATH,
            {"A": "13", "A/Bob's": "1", "A/Bob's/T": "1", "B": "2", "B/T": "2"},
        ),
        ([[["A", "Bob's"]], [["A", "x, y"], ["B", "x, y"]], [[]]], PATH, PATH_LIST_SEGMENTS),
        ([["A > Bob's"], ["A", "A > x, y", "B > x, y"]], PATH, PATH_LIST_SEGMENTS),
    ],
)
def test_nested_cells_give_same_segments_in_each_format(
    warehouse, tmp_path, source_format, values, arguments, expected
):
    source = load_in_format(warehouse, values, source_format, tmp_path)
    warehouse.hierarchy("h", **arguments)
    warehouse.hierarchy("from_file", source=source, **arguments)
    assert get_compact_segments(warehouse) == get_compact_segments(warehouse, "from_file") == expected


@costly
def test_native_map_gives_its_keys(warehouse):
    query = "SELECT '1' AS item_id, MAP {'Mind, Body': 2, 'a=b': 1} AS c"
    warehouse.load(items=query)
    warehouse.hierarchy("h", **ATTRIBUTE)
    warehouse.hierarchy("from_file", source=query, **ATTRIBUTE)
    expected = {"Mind, Body": "1", "a=b": "1"}
    assert get_compact_segments(warehouse) == get_compact_segments(warehouse, "from_file") == expected


def make_cases(*cases):
    """Only the first case runs by default."""
    return [pytest.param(*case, marks=[costly] * (index > 0)) for index, case in enumerate(cases)]


@pytest.mark.parametrize(
    "cells, arguments, expected",
    make_cases(
        ([repr(value) for value in RECORDS[:3]], ATTRIBUTE, {"Children's": "12", 'Mind, "Body"': "1"}),
        (
            [
                "Clothing > Shirts, Sale",
                "Clothing, Clothing > Hats",
                "Home > Mugs, Gifts > Small",
                "Clothing > Shirts",
            ],
            PATH | {"separator": ">"},
            {"Clothing": "124", "Clothing/Shirts": "14", "Clothing/Hats": "2", "Sale": "1"}
            | {"Home": "3", "Home/Mugs": "3", "Gifts": "3", "Gifts/Small": "3"},
        ),
        (["A > Bob's", r"A > x\, y, B > x\, y"], PATH, PATH_LIST_SEGMENTS),
        (
            ["Root/Men,Root/Sale", r"Root/Men/Tops\/Tees"],
            PATH | {"separator": "/"},
            {"Root": "12", "Root/Men": "12", "Root/Sale": "1", r"Root/Men/Tops\/Tees": "2"},
        ),
        (["A > Bob's", "A > x, y; B > x, y", "B"], PATH, PATH_LIST_SEGMENTS | {"B": "23"}),
        (["A > b, C"], PATH | {"list_separator": ","}, {"A": "1", "A/b": "1", "C": "1"}),
        (["A > b, A > c"], PATH | {"list_separator": "|"}, {"A": "1", "A/b, A": "1", "A/b, A/c": "1"}),
        (
            ["Food, Drink & Tobacco > Tea", "Books > Health, Mind & Body > Diet", "Books > Health"],
            PATH,
            {
                "Food, Drink & Tobacco": "1",
                "Food, Drink & Tobacco/Tea": "1",
                "Books": "23",
                "Books/Health": "3",
            }
            | {"Books/Health, Mind & Body": "2", "Books/Health, Mind & Body/Diet": "2"},
        ),
        (
            ['["A >> Bob\'s"]', '["A >> 32" TVs, LED"]', '["Odd one"]'],
            PATH,
            {"A": "12", "A/Bob's": "1", 'A/32" TVs, LED': "2", "Odd one": "3"},
        ),
        (["[A > b]", "[A > c]"], PATH, {"A": "12", "A/b": "1", "A/c": "2"}),
        (["A->b", "A->c"], PATH, {"A": "12", "A/b": "1", "A/c": "2"}),
        (["[A, b]", "[A]", '{A,"c, d"}'], PATH, {"A": "123", "A/b": "1", "A/c, d": "3"}),
        (["'A', 'b'", "'A'"], PATH, {"A": "12", "A/b": "1"}),
        (["{'l1': 'A', 'l2': 'b'}"], PATH | {"field": "values"}, {"A": "1", "A/b": "1"}),
        (
            ["Dramas, World", "Comedies, Dramas", "World, Sci-Fi & Fantasy", "Comedies"],
            ATTRIBUTE,
            {"Dramas": "12", "World": "13", "Comedies": "24", "Sci-Fi & Fantasy": "3"},
        ),
        (["Action;Indie", "Indie", "NULL"], ATTRIBUTE, {"Action": "1", "Indie": "12"}),
        (["Action,Sci-Fi", "Sci-Fi,War", r"\N"], ATTRIBUTE, {"Action": "1", "Sci-Fi": "12", "War": "2"}),
        (["Doe, Jo; Roe, Al", "Roe, Al"], ATTRIBUTE, {"Doe, Jo": "1", "Roe, Al": "12"}),
        (["a, b", "a", "b"], ATTRIBUTE | {"separator": "|"}, {"a, b": "1", "a": "2", "b": "3"}),
        (['c("a", "b")', "a", "character(0)"], ATTRIBUTE, {"a": "12", "b": "1"}),
        (["[a]", "[a, b]", "[1, 2]"], ATTRIBUTE, {"a": "12", "b": "2", "1": "3", "2": "3"}),
        (["[['A', 'b'], ['C']]"], ATTRIBUTE, {"A": "1", "b": "1", "C": "1"}),
        (["['a", "['b']|c"], ATTRIBUTE | {"verbatim": True}, {"['a": "1", "['b']|c": "2"}),
    ),
)
def test_text_cells_give_expected_segments(warehouse, cells, arguments, expected):
    warehouse.load(items=make_items(cells))
    warehouse.hierarchy("h", **arguments)
    assert get_compact_segments(warehouse) == expected


@pytest.mark.parametrize("arguments", make_cases((ATTRIBUTE,), (PATH,), ({"path": "c,empty"},)))
def test_names_with_punctuation_stay_whole(warehouse, arguments, caplog):
    warehouse.load(items=make_items(NAMES).with_columns(empty=pl.lit(None, pl.String)))
    warehouse.hierarchy("h", **arguments)
    assert sorted(warehouse.sql("SELECT label FROM segments")["label"]) == sorted(NAMES)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "cells, arguments, remedy",
    make_cases(
        (["[{'id': 1, 'name': 'Dra", "a"], ATTRIBUTE, {"verbatim": True}),
        (["Home > Mugs, Gifts > Small"], PATH | {"separator": ">"}, {"list_separator": ","}),
        (["Home > Mugs, Sale", "Home > Mugs"], PATH | {"separator": ">"}, {"list_separator": ","}),
        (["[{'code': 'a', 'text': 'b'}]"], ATTRIBUTE, {"field": "values"}),
        (['a:1:{i:0;s:5:"Drama";}'], ATTRIBUTE, {"verbatim": True}),
        (["A > Health, Mind & Body, A > b"], PATH, {"list_separator": ","}),
        (["[0, 10]", "(10, 20]", "(20, 30]"], PATH, {"verbatim": True}),
        (["<g>a</g><g>b</g>"], PATH, {"verbatim": True}),
        (["['A', ['b']]"], PATH, {"verbatim": True}),
        (["[Drama, 'it's']"], ATTRIBUTE, {"verbatim": True}),
        (["Ann Lee, Bo Ray, Cy Fox", "Di Poe"], ATTRIBUTE, {"separator": ","}),
        (["Dramas, World", "Dramas"], ATTRIBUTE, {"separator": ","}),
        (["Action;Indie", "RPG;Casual"], ATTRIBUTE, {"separator": ";"}),
        (["a, b", "a|b"], ATTRIBUTE, {"separator": "|"}),
        (["A > b", "A > c"], ATTRIBUTE, {"separator": "|"}),
        (["Men/Tops", "Men/Shoes"], PATH, {"separator": "/"}),
        (["Audio|Cables", "Video|Cables"], PATH, {"separator": "|"}),
        (["audio.cable", "audio.speaker"], PATH, {"separator": "."}),
        (["a, b", "b, a"], PATH, {"list_separator": "|"}),
    ),
)
def test_ambiguous_cell_raises_with_option_that_settles_it(warehouse, cells, arguments, remedy):
    warehouse.load(items=make_items(cells))
    with pytest.raises(HiersqlError, match=r"^The cell .* in the column 'c' of the item '\d'") as error_info:
        warehouse.hierarchy("h", **arguments)
    message = str(error_info.value)
    assert any(repr(cell) in message for cell in cells)
    assert all(f"{keyword}={value!r}" in message for keyword, value in remedy.items())
    assert warehouse.sql("FROM hierarchies").is_empty()
    assert warehouse.hierarchy("h", **arguments | remedy)["items"][0] == len(cells)


@costly
def test_path_comma_without_evidence_stays_in_name_with_warning(warehouse, caplog):
    warehouse.load(items=make_items(["Authors > Doe, Jane", "Authors > Roe, Jo"]))
    warehouse.hierarchy("h", path="c", separator=">")
    assert set(get_compact_segments(warehouse)) == {"Authors", "Authors/Doe, Jane", "Authors/Roe, Jo"}
    assert "as one path. If they hold several, pass list_separator=','" in caplog.text


def test_cli_list_as_path_and_quoted_options(warehouse, tmp_path, cli):
    (tmp_path / "items.jsonl").write_text(
        '{"asin": "1", "categories": ["Beauty", "Tools"], "shop": "A > b, C > d"}\n'
        '{"asin": "2", "categories": ["Garage", "Tools"]}\n'
    )
    warehouse.load(items=tmp_path / "items.jsonl")
    cli("hierarchy", warehouse.path, "h", "--path", "categories")
    assert get_compact_segments(warehouse) == {
        "Beauty": "1",
        "Beauty/Tools": "1",
        "Garage": "2",
        "Garage/Tools": "2",
    }
    assert "--list-separator '|'" in cli("hierarchy", warehouse.path, "h", "--path", "shop", status=1).err
    cli("hierarchy", warehouse.path, "h", "--path", "shop", "--list-separator", ",")
    assert set(get_compact_segments(warehouse)) == {"A", "A/b", "C", "C/d"}


@pytest.mark.parametrize(
    "cells, expected",
    make_cases(
        (["Drama Children's", "Drama"], {"Drama": "12", "Children's": "1"}),
        (
            ["Active Life, Golf", "Golf, Bars", "Bars, Active Life"],
            {"Active Life": "13", "Golf": "12", "Bars": "23"},
        ),
        (["'Hair Care', 'Combs'", "'Hair Care'"], {"Hair Care": "12", "Combs": "1"}),
    ),
)
def test_typed_header_splits_tokens(warehouse, tmp_path, cells, expected):
    items = make_items(cells, "class:token_seq").rename({"item_id": "item_id:token"})
    items.write_csv(tmp_path / "ml.item", separator="\t")
    warehouse.load(items=tmp_path / "ml.item")
    warehouse.hierarchy("h", attribute="class")
    assert get_compact_segments(warehouse) == expected


@costly
def test_level_columns_take_one_name_each(warehouse):
    items = make_items(["{'id': 1, 'name': 'A'}", "['A']", "NULL"]).with_columns(
        d=pl.Series(["x", "[y]", "z"])
    )
    warehouse.load(items=items)
    warehouse.hierarchy("h", path="c,d")
    assert get_compact_segments(warehouse) == {"A": "12", "A/x": "1", "A/[y]": "2", "z": "3"}
    with pytest.raises(HiersqlError, match="column 'd' of the item '3' holds several names"):
        warehouse.load(items=items.tail(1).with_columns(d=pl.lit("['y', 'z']")), append=True)


@pytest.mark.parametrize(
    "cells, arguments, new_cell",
    make_cases(
        (["[{'name': 'a'}]"], ATTRIBUTE, "[{'name': 'b'"),
        (["A > b"], PATH, "A > b, A > c"),
        (["a", "b"], ATTRIBUTE, "a, b"),
        (["a"], PATH, "['a', 'b']"),
        (["a", "b", "c", "d", "e"], PATH, "a > b"),
    ),
)
def test_load_with_unreadable_cell_is_rejected_whole(warehouse, cells, arguments, new_cell):
    warehouse.load(items=make_items(cells))
    warehouse.hierarchy("h", **arguments)
    segments = get_compact_segments(warehouse)
    with pytest.raises(HiersqlError, match=re.escape(repr(new_cell)) + ".*item '9'.*hierarchy 'h'"):
        warehouse.load(items=pl.DataFrame({"item_id": ["8", "9"], "c": [cells[0], new_cell]}), append=True)
    assert get_compact_segments(warehouse) == segments
    assert warehouse.sql("SELECT count(*) FROM items").item() == len(cells)


@costly
def test_inferred_format_applies_to_later_loads_and_delisted_items(warehouse):
    items = make_items(["a, b", "b, a"]).with_columns(
        pl.Series("record", [{"id": 1, "name": "A, B"}, None]), pl.lit("x y").alias("tags:token_seq")
    )
    warehouse.load(items=items)
    for name, column in (("h", "c"), ("records", "record"), ("tags", "tags")):
        warehouse.hierarchy(name, attribute=column)
    warehouse.load(items=items.tail(1).with_columns(c=pl.lit("Doe, Jo")), replace=True)
    assert get_compact_segments(warehouse) == {"a": "1", "b": "1", "Doe": "2", "Jo": "2"}
    assert get_compact_segments(warehouse, "records") == {"A, B": "1"}
    assert get_compact_segments(warehouse, "tags") == {"x": "12", "y": "12"}


@pytest.mark.parametrize(
    "cells, arguments, expected",
    make_cases(
        (
            ["[{'id': 1, 'name': 'a'}]", "[REC]"],
            ATTRIBUTE,
            {"{'id': 1": "19", "'name': 'a'}": "19", "REC": "2"},
        ),
        (['["A", "b"]', "a > b"], PATH, {'["A", "b"]': "19", "a > b": "2"}),
        (["A > b, A > c"], PATH | {"separator": ">"}, {"A": "19", "A/b, A": "19", "A/b, A/c": "19"}),
    ),
)
def test_format_1_definition_keeps_segments_and_rejects_new_structure(warehouse, cells, arguments, expected):
    warehouse.load(items=make_items(["x"]))
    warehouse.hierarchy("h", **arguments)
    with warehouse.store.write() as db:
        # The state after a migration: no cell format, and segments that release 0.1.0 built from `cells`.
        db.run_user_query("UPDATE _hiersql.hierarchies SET cell_format = NULL")
        db.run_user_query(
            "INSERT INTO _hiersql.segments SELECT -100, 'h', unnest($ids), NULL, 'c', 1, true",
            ids=list(expected),
        )
    warehouse.load(items=make_items(cells).vstack(pl.DataFrame({"item_id": "9", "c": cells[0]})), append=True)
    assert get_compact_segments(warehouse) == expected
    with pytest.raises(HiersqlError, match=r"item '8' would add the segment .* Define it again"):
        warehouse.load(items=pl.DataFrame({"item_id": "8", "c": "[{'id': 2, 'name': 'b'}]"}), append=True)


@costly
def test_cli_error_quotes_separator_that_resembles_punctuation(warehouse, cli):
    warehouse.load(items=pl.DataFrame({"item_id": [1, 2], "c": ["home.mugs", "home.pans"]}))
    assert "--separator '.'." in cli("hierarchy", warehouse.path, "h", "--path", "c", status=1).err
