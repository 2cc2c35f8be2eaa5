"""`load`: row statuses, appending and replacing, formats, and column roles."""

from collections import Counter
from datetime import date, datetime

import duckdb
import polars as pl
import pytest
from fixtures.paths import STREAMING_SMALL
from hypothesis import given, settings
from hypothesis import strategies as st

import hiersql
from hiersql import HiersqlError
from hiersql.ingest import fingerprints


@pytest.fixture
def write_csv(tmp_path):
    def write_lines(*lines):
        path = tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write_lines


def fetch_sorted_rows(warehouse, query):
    return warehouse.sql(f"{query} ORDER BY ALL").rows()


def get_status_counts(summary):
    return {
        name: count
        for name, count in summary.drop("part", "source", "encoding").row(-1, named=True).items()
        if count
    }


def get_fingerprints(warehouse):
    return dict(fetch_sorted_rows(warehouse, "FROM _hiersql.fingerprints"))


def test_cli_load_stores_every_row(cli, warehouse):
    interactions, items = STREAMING_SMALL / "interactions.csv", STREAMING_SMALL / "items.csv"
    result = cli("load", warehouse.path, "--interactions", interactions, "--items", items, "--format", "csv")
    expected = pl.read_csv(interactions, infer_schema=False).cast({"portion": pl.Float64})
    assert fetch_sorted_rows(warehouse, "SELECT user_id, item_id, portion FROM interactions") == sorted(
        expected.rows()
    )
    assert f"utf-8,{expected.height},{expected.height},0" in result.out
    assert "--replace" in cli("load", warehouse.path, "--interactions", interactions, status=1).err


def test_load_summary_counts_every_row_by_status(warehouse, write_csv):
    interactions = write_csv(
        "user,item,time,quantity",
        "a,1,2024-01-01,2",
        ",1,2024-01-01,1",
        "a,1,2024-01-02,-1",
        ",,,",
        "b,2,yesterday,1",
        "b,2,2024-01-03,1,9",
        "Total,,,4",
    )
    with pytest.raises(HiersqlError, match=r"(?s)3 rows cannot be read.*skip_bad_rows=True"):
        warehouse.load(interactions)
    assert not warehouse.path.exists()
    summary = warehouse.load(interactions, skip_bad_rows=True)
    assert get_status_counts(summary) == {
        "rows": 7,
        "loaded": 1,
        "anonymous": 1,
        "returns": 1,
        "blank": 1,
        "rejected": 3,
    }
    assert fetch_sorted_rows(warehouse, "SELECT line, reason, text FROM rejected_rows") == [
        (6, "unreadable time 'yesterday'", "b,2,yesterday,1"),
        (7, "too many fields", "b,2,2024-01-03,1,9"),
        (8, "a totals line", "Total,,,4"),
    ]
    assert fetch_sorted_rows(warehouse, "FROM users") == [("a",)]


def test_load_failure_changes_nothing(warehouse, write_csv):
    warehouse.load(write_csv("user,item", "a,1"), write_csv("item,title", "1,One"))
    with pytest.raises(HiersqlError, match="line 3"):
        warehouse.load(write_csv("user,item", "b,2", "c,"), write_csv("item,title", "2,Two"), replace=True)
    assert fetch_sorted_rows(
        warehouse, "SELECT user_id, label FROM interactions JOIN items USING (item_id)"
    ) == [("a", "One")]


EXPORTS = st.lists(
    st.tuples(st.sampled_from("ab"), st.sampled_from("xy"), st.integers(1, 3)), min_size=1, max_size=12
)


@pytest.mark.costly
@settings(max_examples=6)
@given(exports=st.lists(EXPORTS, min_size=2, max_size=3))
def test_append_overlapping_exports_keeps_max_count(tmp_path_factory, exports):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("overlap") / "warehouse.duckdb")
    expected = Counter()
    for interactions in exports:
        timed_rows = [(user, item, datetime(2024, 1, day)) for user, item, day in interactions]
        warehouse.load(pl.DataFrame(timed_rows, ["user", "item", "time"], orient="row"), append=True)
        expected |= Counter(timed_rows)
    assert (
        Counter(fetch_sorted_rows(warehouse, "SELECT user_id, item_id, time FROM interactions")) == expected
    )


def test_append_untimed_file_is_deduplicated_by_content(warehouse, write_csv):
    first_file = write_csv("user,item", "a,1", "a,1", "b,2")
    warehouse.load(first_file, append=True)
    before = get_fingerprints(warehouse)
    for equivalent_file in (first_file, write_csv("item;user", "2;b", "1;a", "1;a")):
        assert get_status_counts(warehouse.load(equivalent_file, append=True)) == {"rows": 3, "duplicate": 3}
    assert get_fingerprints(warehouse) == before
    assert get_status_counts(warehouse.load(write_csv("user,item", "a,1"), append=True)) == {
        "rows": 1,
        "loaded": 1,
    }


def test_append_grown_file_adds_only_new_rows(warehouse, write_csv):
    interactions = write_csv("user,item,time", "a,1,2024-01-01", "a,2,")
    warehouse.load(interactions, append=True)
    interactions.write_text(interactions.read_text() + "a,1,2024-01-01\n")
    assert get_status_counts(warehouse.load(interactions, append=True)) == {
        "rows": 3,
        "loaded": 1,
        "duplicate": 2,
    }


def test_fingerprints_depend_only_on_content(warehouse, write_csv, tmp_path):
    header = "user,item,time"
    interactions = ["b,2,2024-01-01", "a,1,2024-01-02", "a,2,2024-01-03"]
    warehouse.load(write_csv(header, interactions[0]), write_csv("item,year", "2,1999"))
    warehouse.load(write_csv(header, *interactions[1:]), write_csv("item,year", "1,2001"), append=True)
    other_warehouse = hiersql.connect(tmp_path / "other.duckdb")
    other_warehouse.load(
        write_csv(header, *reversed(interactions)), write_csv("item,year", "1,2001", "2,1999")
    )
    expected = get_fingerprints(other_warehouse)
    assert get_fingerprints(warehouse) == expected
    with warehouse.store.write() as db:
        fingerprints.recompute_fingerprints(db)
    assert get_fingerprints(warehouse) == expected
    other_warehouse.load(write_csv(header, "b,2,2024-01-03", interactions[1], "a,2,2024-01-01"), replace=True)
    assert get_fingerprints(other_warehouse)["interactions"] != expected["interactions"]


def test_replace_keeps_keys_and_other_tables(warehouse, write_csv):
    warehouse.load(
        write_csv("user,item", "m,5"),
        write_csv("item,title,year", "5,Five,1999"),
        write_csv("user,age", "m,30"),
    )
    warehouse.load(write_csv("user,item", "a,1"), write_csv("item,name", "1,One"), replace=True)
    assert fetch_sorted_rows(warehouse, "SELECT item_key, item_id FROM _hiersql.item_keys") == [
        (1, "5"),
        (2, "1"),
    ]
    assert fetch_sorted_rows(warehouse, "SELECT * EXCLUDE (in_catalog) FROM items") == [("1", "One", "One")]
    assert fetch_sorted_rows(warehouse, "FROM users") == [("a", None), ("m", 30)]


def test_append_with_conflicting_portion_scale_raises(warehouse, write_csv):
    warehouse.load(write_csv("user,item,portion", "a,1,100", "a,2,50"))
    warehouse.load(write_csv("user,item,portion", "b,1,1"), append=True)
    warehouse.load(write_csv("user,item,portion", "c,1,20"), append=True)
    shares = write_csv("user,item,portion", "d,1,0.9")
    with pytest.raises(HiersqlError, match=r"from 0 to 100.*portion_scale"):
        warehouse.load(shares, append=True)
    warehouse.load(shares, append=True, portion_scale=1)
    assert fetch_sorted_rows(warehouse, "SELECT portion FROM interactions") == [
        (0.01,),
        (0.2,),
        (0.5,),
        (0.9,),
        (1.0,),
    ]


def test_append_reuses_previous_date_order(warehouse, write_csv):
    warehouse.load(write_csv("user,item,time", "a,1,31/01/2024"))
    warehouse.load(write_csv("user,item,time", "a,1,01/02/2024"), append=True)
    assert fetch_sorted_rows(warehouse, "SELECT max(time) FROM interactions") == [(datetime(2024, 2, 1),)]


@pytest.mark.parametrize(
    ("lines", "columns"),
    [
        (["user,item,watch_time,duration", "a,1,30,60", "a,2,70,60"], {}),
        (["user,item,seconds_watched,runtime_minutes", "a,1,1800,60", "a,2,4000,60"], {}),
        (
            ["user,item,seen,of", "a,1,0:30:00,1:00:00", "a,2,45:00,45:00"],
            {"portion": "seen", "duration": "of"},
        ),
    ],
)
def test_load_time_watched_is_converted_to_portion(warehouse, write_csv, lines, columns):
    warehouse.load(write_csv(*lines), columns=columns)
    assert fetch_sorted_rows(warehouse, "SELECT item_id, portion FROM interactions") == [
        ("1", 0.5),
        ("2", 1.0),
    ]


def test_load_without_duration_column_uses_item_duration(warehouse, write_csv):
    interactions = write_csv("user,item,watched_seconds", "a,1,1800")
    with pytest.raises(HiersqlError, match=r"columns={'duration': 'NAME'}"):
        warehouse.load(interactions)
    warehouse.load(interactions, write_csv("item,runtime_minutes", "1,120"))
    assert fetch_sorted_rows(warehouse, "SELECT portion FROM interactions") == [(0.25,)]


def test_event_kinds_apply_weights_and_seen_flags(cli, warehouse, write_csv):
    plays, views = write_csv("user,item,portion", "a,1,0.8"), write_csv("user,item", "a,2")
    warehouse.load(plays, event="play")
    with pytest.raises(HiersqlError, match="event='KIND'"):
        warehouse.load(views, append=True)
    options = ["--event-weight", "view=0.1", "--event-seen", "view=no"]
    cli("load", warehouse.path, "--interactions", f"view={views}", "--append", *options)
    assert fetch_sorted_rows(warehouse, "FROM event_kinds") == [
        ("play", 1.0, True, 1),
        ("view", 0.1, False, 1),
    ]
    assert fetch_sorted_rows(warehouse, "SELECT id, rating FROM ratings('items')") == [("1", 0.8), ("2", 0.1)]


def test_load_empty_portion_is_rejected_only_if_event_kind_has_portions(warehouse, write_csv):
    interactions = write_csv("user,item,event_type,portion", "a,1,play,0.8", "a,2,view,", "a,3,play,")
    warehouse.load(interactions, skip_bad_rows=True)
    assert fetch_sorted_rows(warehouse, "SELECT event, portion FROM interactions") == [
        ("play", 0.8),
        ("view", 1.0),
    ]
    assert fetch_sorted_rows(warehouse, "SELECT line, reason FROM rejected_rows") == [(4, "no portion")]


def test_item_label_is_latest_interaction_label_unless_items_table_has_one(warehouse, write_csv):
    header = "user,item,time,title"
    warehouse.load(write_csv(header, "a,1,2024-03-01,New", "a,1,2024-02-01,Old", "a,2,2024-01-01,Two"))
    warehouse.load(items=write_csv("item,label", "2,Listed"), unlisted_items="offer")
    warehouse.load(write_csv(header, "b,1,2024-01-01,Older", "b,2,2025-01-01,Later"), append=True)
    assert fetch_sorted_rows(warehouse, "SELECT * EXCLUDE (in_catalog) FROM items") == [
        ("1", "New"),
        ("2", "Listed"),
    ]


def test_load_unlisted_item_ids_are_logged(warehouse, write_csv, caplog):
    warehouse.load(
        write_csv("user,item", "a,12", "b,12", "a,99", "b,99"),
        pl.DataFrame({"id": [12.0], "title": ["Twelve"]}),
    )
    assert fetch_sorted_rows(warehouse, "SELECT item_id, label FROM items") == [
        ("12", "Twelve"),
        ("99", None),
    ]
    assert "match no item: 1, in 2 of the interactions" in caplog.text
    assert "'99'" in caplog.text


def test_attribute_type_is_numeric_only_if_lossless(warehouse, write_csv):
    warehouse.load(
        users=write_csv(
            "id,age,zip,spent,code,version",
            "a,30,01234,9.90,12345678901234567890,1.1",
            "b,NaN,98765,10,1,1.10",
        )
    )
    assert fetch_sorted_rows(warehouse, "FROM users") == [
        ("a", 30, "01234", 9.9, "12345678901234567890", "1.1"),
        ("b", None, "98765", 10.0, "1", "1.10"),
    ]


def test_append_items_upserts_by_id_and_rebuilds_hierarchies(warehouse, write_csv):
    warehouse.load(
        write_csv("user,item", "a,1"), write_csv("item,title,genre,code", "1,One,Drama,7", "2,Two,Kids,8")
    )
    warehouse.hierarchy("genres", attribute="genre")
    warehouse.load(items=write_csv("item,Genre,code,price", "1,Crime,007,2.5", "3,Kids,9,"), append=True)
    assert fetch_sorted_rows(warehouse, "SELECT * EXCLUDE (in_catalog) FROM items") == [
        ("1", "One", "One", "Crime", "007", 2.5),
        ("2", "Two", "Two", "Kids", "8", None),
        ("3", None, None, "Kids", "9", None),
    ]
    assert fetch_sorted_rows(warehouse, "SELECT id FROM ratings('genres')") == [("Crime",)]


def test_load_repeated_item_with_different_values_raises(warehouse, write_csv):
    with pytest.raises(HiersqlError, match="line 4: the item '1' is listed before with other values"):
        warehouse.load(items=write_csv("item,genre", "1,Drama", "2,Kids", "1,Crime"))
    summary = warehouse.load(items=write_csv("item,genre", "1,Drama", "1,Drama"))
    assert get_status_counts(summary) == {"rows": 2, "loaded": 1, "duplicate": 1}


def test_columns_apply_to_each_matching_source(warehouse, write_csv):
    interactions, items = write_csv("who,what", "a,1"), write_csv("id,heading", "1,One")
    with pytest.raises(HiersqlError, match="Did you mean 'heading'"):
        warehouse.load(interactions, items, columns={"user": "who", "item": "what", "label": "headin"})
    with pytest.raises(HiersqlError, match="Did you mean 'user'"):
        warehouse.load(interactions, columns={"usr": "who"})
    warehouse.load(interactions, items, columns={"user": "who", "item": "what", "label": "heading"})
    assert fetch_sorted_rows(
        warehouse, "SELECT user_id, label FROM interactions JOIN items USING (item_id)"
    ) == [("a", "One")]


def test_columns_qualified_key_applies_to_one_table(warehouse, write_csv):
    interactions, items = (
        write_csv("user,dest", "a,SFO"),
        write_csv("faa,dst,item_title:token_seq", "SFO,A,San Francisco"),
    )
    with pytest.raises(HiersqlError, match=r"columns={'items\.item': 'NAME'}"):
        warehouse.load(interactions, items, columns={"item": "dest"})
    warehouse.load(interactions, items, columns={"item": "dest", "items.item": "faa"})
    assert fetch_sorted_rows(warehouse, "SELECT item_id, label FROM items") == [("SFO", "San Francisco")]


def test_columns_position_applies_only_to_interactions(warehouse, write_csv):
    interactions, items = write_csv("a,1,0.5", "b,2,1"), write_csv("item_id,genre", "1,Drama", "2,Kids")
    warehouse.load(interactions, items, columns={"user": 1, "item": 2, "portion": 3})
    assert fetch_sorted_rows(warehouse, "SELECT item_id, genre FROM items") == [("1", "Drama"), ("2", "Kids")]


def test_load_names_with_sql_syntax_are_stored_verbatim(warehouse):
    name, odd_id = 'x"; DROP TABLE items; --{{table}}$a', "'); DELETE --"
    warehouse.load(
        pl.DataFrame({"user": [odd_id], "item": [odd_id]}),
        pl.DataFrame({"item": [odd_id], name: ["=1"]}),
        event=name,
    )
    assert warehouse.sql("SELECT * EXCLUDE (in_catalog) FROM items").to_dicts() == [
        {"item_id": odd_id, "label": None, name: "=1"}
    ]
    assert fetch_sorted_rows(warehouse, "SELECT event FROM interactions") == [(name,)]


def test_parse_list_splits_supported_formats(warehouse):
    fields = {
        "a| b": ["a", "b"],
        "['a', \"b's\", 'c, d']": ["a", "b's", "c, d"],
        "['a' 'b']": ["a", "b"],
        '["a", null, "\\u00e9"]': ["a", "é"],
        "[1, 2]": ["1", "2"],
        "[a, b]": ["a", "b"],
        "Downey, Jr.": ["Downey, Jr."],
        "(no genres listed)": ["(no genres listed)"],
        "[REC] 2": ["[REC] 2"],
        "[]": [],
        "NaN": [],
        "": [],
        None: [],
    }
    warehouse.load(items=pl.DataFrame({"item": [1], "tags": [["a, b", "c"]]}))
    with duckdb.connect(warehouse.path, read_only=True) as client:
        for field, names in fields.items():
            assert client.execute("SELECT _hiersql.parse_list(?::VARCHAR)", [field]).fetchall() == [(names,)]
        assert client.execute("SELECT _hiersql.parse_list('a; b|c', separator := ';')").fetchall() == [
            (["a", "b|c"],)
        ]
        assert client.execute("SELECT _hiersql.parse_list(to_json(tags)) FROM items").fetchall() == [
            (["a, b", "c"],)
        ]


def test_load_locale_dates_and_decimal_commas_are_normalized(warehouse, write_csv):
    lines = (
        "item;aired;price;tags;genre",
        "1;02.01.2024;9,99;1,200;Come\u0301die",
        "2;13.12.2023;12;3;Com\u00e9die",
    )
    warehouse.load(items=write_csv(*lines))
    assert fetch_sorted_rows(warehouse, "SELECT aired, price, tags, genre FROM items") == [
        (date(2023, 12, 13), 12.0, "3", "Comédie"),
        (date(2024, 1, 2), 9.99, "1,200", "Comédie"),
    ]
    with pytest.raises(HiersqlError, match=r"column 'aired'.*date_order="):
        warehouse.load(items=write_csv(*lines[:2]), replace=True)


@pytest.mark.parametrize("fields", ["00:01:00,45", "30,00:45:00"])
def test_load_implausible_mixed_duration_units_raise(warehouse, write_csv, fields):
    with pytest.raises(HiersqlError, match="different units"):
        warehouse.load(write_csv("user,item,watched,duration", f"a,1,{fields}"))
    warehouse.load(write_csv("user,item,watched,duration_minutes", "a,1,00:09:00,45"))
    assert fetch_sorted_rows(warehouse, "SELECT portion FROM interactions") == [(0.2,)]


@pytest.mark.parametrize("watched", ["1,200", "1 200", "1200,0", "1.200,0", "20:00"])
def test_load_thousands_separator_is_not_decimal_separator(warehouse, write_csv, watched):
    warehouse.load(write_csv("user;item;watched;duration", f"a;1;{watched};2400"))
    assert fetch_sorted_rows(warehouse, "SELECT portion FROM interactions") == [(0.5,)]


def test_replace_with_empty_source_raises_and_keeps_rows(warehouse, write_csv):
    warehouse.load(write_csv("user,item", "a,1"))
    assert get_status_counts(warehouse.load(write_csv("user,item"), append=True)) == {}
    with pytest.raises(HiersqlError, match="no rows, so the stored ones stay"):
        warehouse.load(write_csv("user,item"), replace=True)
    assert fetch_sorted_rows(warehouse, "SELECT user_id FROM interactions") == [("a",)]


def test_attribute_dates_timestamps_and_booleans_are_typed(warehouse, write_csv):
    warehouse.load(items=write_csv("item,released,ends,free", "1,2024-01-02,2024-05-01,True", "2,,NaN,false"))
    warehouse.load(
        items=write_csv("item,ends", "2,2024-06-01T12:00:00+02:00", "3,2024-07-01 08:30"), append=True
    )
    assert fetch_sorted_rows(warehouse, "SELECT released, ends, free FROM items") == [
        (date(2024, 1, 2), datetime(2024, 5, 1), True),
        (None, datetime(2024, 6, 1, 10), False),
        (None, datetime(2024, 7, 1, 8, 30), None),
    ]


def test_append_with_same_header_reuses_explicit_columns(warehouse, write_csv):
    explicit_columns = {"user": "who", "item": "what", "time": "shipped", "portion": ""}
    warehouse.load(
        write_csv("who,what,date,shipped,progress", "a,1,2024-01-01,2024-01-03,0.1"), columns=explicit_columns
    )
    warehouse.load(write_csv("What,who,date,shipped,progress", "2,b,2024-02-01,2024-02-03,0.2"), append=True)
    later_file = write_csv("who,what,date,shipped,progress", "c,3,2024-03-01,2024-03-03,0.3")
    warehouse.load(later_file, columns={"time": "date"}, append=True)
    warehouse.load(write_csv("user,item,date,shipped", "d,4,2024-04-01,2024-04-03"), append=True)
    assert fetch_sorted_rows(warehouse, "SELECT user_id, item_id, portion, day(time) FROM interactions") == [
        ("a", "1", 1, 3),
        ("b", "2", 1, 3),
        ("c", "3", 1, 1),
        ("d", "4", 1, 1),
    ]


@pytest.mark.parametrize(
    "dates",
    [("31 Jan 2024", "1 Apr 2023"), ("January 31, 2024", "April 1, 2023"), ("2024/01/31", "2023/4/1")],
)
def test_attribute_unambiguous_dates_are_typed_as_date(warehouse, write_csv, dates):
    warehouse.load(
        items=write_csv("item;released;note", f"1;{dates[0]};May 1 2020", f"2;{dates[1]};May be", "3;;")
    )
    assert fetch_sorted_rows(warehouse, "SELECT item_id, released, note FROM items") == [
        ("1", date(2024, 1, 31), "May 1 2020"),
        ("2", date(2023, 4, 1), "May be"),
        ("3", None, None),
    ]


@pytest.mark.parametrize(
    ("lines", "expected_hint"),
    [
        (["a,1,0.5", "b,2,1"], "--column user=1 --column item=2"),
        (["user,item,time", "a,1,01/02/2024"], "--date-order day-first"),
        (["user,item,portion", "a,1,1", "b,2,"], "--skip-bad-rows"),
    ],
)
def test_cli_load_error_names_option(cli, warehouse, write_csv, lines, expected_hint):
    assert expected_hint in cli("load", warehouse.path, "--interactions", write_csv(*lines), status=1).err


def test_load_unreadable_source_error_omits_statement_name(warehouse):
    with pytest.raises(HiersqlError, match="Cannot read the query") as error_info:
        warehouse.load("FROM missing_table")
    assert "in statement" not in str(error_info.value)
