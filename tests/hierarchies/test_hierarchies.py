"""Defining hierarchies, their closure, and their targets."""

import json
import re

import networkx as nx
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.hierarchies import get_items_by_segment
from fixtures.marks import mark_costly
from hypothesis import given
from hypothesis import strategies as st

import hiersql
from hiersql import HiersqlError, hierarchies
from hiersql.hierarchies import closure

ITEMS = pl.DataFrame(
    [
        ("f1", None, None, None, "drama|crime"),
        ("a1", "A", "S1", "1", "drama"),
        ("a2", "A", "S1", "10", "drama"),
        ("a3", "A", "S1", "2", "drama"),
        ("a4", "A", "S10", "1", None),
        ("a5", "A", "S2", "1", ""),
        ("b1", "B", "S1", "1", "comedy"),
        ("b2", "B", None, "0", "comedy"),
    ],
    schema=["item_id", "series", "season", "episode", "genres"],
    orient="row",
)
INTERACTIONS = pl.DataFrame(
    {"user_id": ["u1", "u1", "u1", "u2", "u2"], "item_id": ["f1", "a1", "a2", "b2", "zz"]}
)


@pytest.fixture(scope="module")
def template_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("original") / "warehouse.duckdb")
    warehouse.load(interactions=INTERACTIONS, items=ITEMS)
    return warehouse


@pytest.fixture
def loaded_warehouse(template_warehouse, tmp_path):
    return copy_warehouse(template_warehouse, tmp_path)


def make_frame(*rows, columns=("child", "parent")):
    return pl.DataFrame(list(rows), schema=dict.fromkeys(columns, pl.String), orient="row")


def get_rated_titles(warehouse, target):
    return sorted(warehouse.sql("SELECT user_id, kind, id FROM ratings($target)", target=target).rows())


def get_segment_keys(warehouse):
    return dict(warehouse.sql("SELECT segment_id, segment_key FROM _hiersql.segments").rows())


def get_fingerprint(warehouse):
    return warehouse.sql("SELECT fingerprint FROM _hiersql.fingerprints WHERE part = 'hierarchy h'").item()


def test_path_segment_ids_are_full_paths_in_natural_order(loaded_warehouse):
    loaded_warehouse.hierarchy("h", path="series,season", order="season,episode")
    assert get_items_by_segment(loaded_warehouse) == {
        "A": ["a1", "a3", "a2", "a5", "a4"],
        "A/S1": ["a1", "a3", "a2"],
        "A/S2": ["a5"],
        "A/S10": ["a4"],
        "B": ["b1", "b2"],
        "B/S1": ["b1"],
    }
    assert loaded_warehouse.sql(
        "SELECT level, label, size, top FROM segments WHERE segment_id = 'A/S1'"
    ).rows() == [("season", "A / S1", 3, False)]


def test_summary_counts_items_outside_each_target(loaded_warehouse, caplog):
    summary = loaded_warehouse.hierarchy("h", path=["series", "season"])
    assert summary.rows() == [
        ("h", "series", 2, 7, 3, 2, 2),
        ("h.series", "series", 2, 7, 3, 2, 2),
        ("h.season", "season", 4, 6, 2, 3, 3),
    ]
    assert "mixed=True" in caplog.text


def test_mixed_hierarchy_makes_outside_items_titles(loaded_warehouse):
    loaded_warehouse.hierarchy("pure", path="series,season")
    loaded_warehouse.hierarchy("h", path="series,season", mixed=True)
    assert get_rated_titles(loaded_warehouse, "pure") == [("u1", "segment", "A"), ("u2", "segment", "B")]
    assert get_rated_titles(loaded_warehouse, "h.season") == [
        ("u1", "item", "f1"),
        ("u1", "segment", "A/S1"),
        ("u2", "item", "b2"),
        ("u2", "item", "zz"),
    ]


def test_path_slashes_and_empty_fields_keep_segments_distinct(loaded_warehouse):
    rows = make_frame(
        ("f1", "a/b", "c", None),
        ("a1", "a", "b/c", None),
        ("a2", "a\\", "b", None),
        ("a3", "a", "x", None),
        ("a4", "a", None, "x"),
        ("a5", None, "a", None),
        columns=("item_id", "top", "mid", "low"),
    )
    loaded_warehouse.hierarchy("h", path="top,mid,low", source=rows)
    assert sorted(loaded_warehouse.sql("SELECT level, segment_id, size FROM segments").rows()) == sorted(
        [
            ("top", r"a\/b", 1),
            ("top", "a", 3),
            ("top", "a\\\\", 1),
            ("mid", r"a\/b/c", 1),
            ("mid", r"a/b\/c", 1),
            ("mid", r"a\\/b", 1),
            ("mid", "a/x", 1),
            ("mid", "a", 1),
            ("low", "a/x", 1),
        ]
    )


@pytest.mark.parametrize(
    "values, separator",
    mark_costly(
        [
            (["x|y, z", "x", None], None),
            (["['x', 'y, z']", "['x']", "[]"], None),
            (['["x", "y, z", "x"]', '["x"]', "NaN"], None),
            ([["x", "y, z"], ["x"], []], None),
            (["x+y, z", "x", ""], "+"),
        ],
        quick_count=1,
    ),
)
def test_attribute_list_formats_are_split(warehouse, values, separator):
    items = pl.DataFrame({"item_id": ["1", "2", "3"], "tags": values})
    warehouse.load(items=items)
    warehouse.hierarchy("h", attribute="tags", separator=separator)
    warehouse.hierarchy("from_file", attribute="tags", separator=separator, source=items)
    assert (
        get_items_by_segment(warehouse)
        == get_items_by_segment(warehouse, "from_file")
        == {"x": ["1", "2"], "y, z": ["1"]}
    )


def test_path_with_separator_splits_one_column(warehouse, caplog):
    paths = ["Home > Kitchen > Mugs", "Home>Kitchen", "Home > Decor | Gifts > A/B >", None]
    warehouse.load(items=pl.DataFrame({"item_id": ["1", "2", "3", "4"], "category": paths}))
    warehouse.hierarchy("h", path="category")
    assert "path='category', separator='>'" in caplog.text
    summary = warehouse.hierarchy("h", path="category", separator=">")
    assert summary["target", "segments"].rows() == [("h", 2), ("h.1", 2), ("h.2", 3), ("h.3", 1)]
    assert get_items_by_segment(warehouse) == {
        "Home": ["1", "2", "3"],
        "Home/Kitchen": ["1", "2"],
        "Home/Kitchen/Mugs": ["1"],
        "Home/Decor": ["3"],
        "Gifts": ["3"],
        "Gifts/A\\/B": ["3"],
    }
    warehouse.load(items=pl.DataFrame({"item_id": ["4"], "category": ["a > b > c > d"]}), append=True)
    assert warehouse.target("h.4")["segments"].item() == 1


def test_separator_is_inferred_for_lists_but_not_names(warehouse, caplog):
    tags, authors = ["a, b", "b, a", "a, c", "c, b"], ["Doe, Jane", "Roe, Jo", "Poe, Jo", "Low, Al"]
    warehouse.load(items=pl.DataFrame({"item_id": ["1", "2", "3", "4"], "tags": tags, "author": authors}))
    warehouse.hierarchy("h", attribute="author")
    assert "separator=" not in caplog.text
    warehouse.hierarchy("h", attribute="tags")
    assert "attribute='tags', separator=','" in caplog.text
    assert get_items_by_segment(warehouse) == {"a": ["1", "2", "3"], "b": ["1", "2", "4"], "c": ["3", "4"]}


def test_path_float_ids_lose_decimal_suffix(warehouse):
    warehouse.load(items=pl.DataFrame({"item_id": ["1", "2", "3"], "series": [12.0, float("nan"), None]}))
    warehouse.hierarchy("h", path="series")
    assert get_items_by_segment(warehouse) == {"12": ["1"]}


def test_source_file_orders_items_per_segment(loaded_warehouse, tmp_path):
    (tmp_path / "lists.csv").write_text("track,playlist,place\nf1,p,2\nnew,p,1\nf1,q,1\nnew,q,2\n")
    loaded_warehouse.hierarchy(
        "h", attribute="playlist", source=tmp_path / "lists.csv", order="place", columns={"item": "track"}
    )
    assert get_items_by_segment(loaded_warehouse) == {"p": ["new", "f1"], "q": ["f1", "new"]}


def test_edges_are_ordered_by_item_or_edge_columns(loaded_warehouse):
    rows = make_frame(
        ("a2", "early", "1"),
        ("a3", "early", "2"),
        ("a1", "late", "1"),
        ("late", "all", "10"),
        ("early", "all", "9"),
        columns=("child", "parent", "place"),
    )
    loaded_warehouse.hierarchy("h", edges=rows, order="place")
    assert get_items_by_segment(loaded_warehouse)["all"] == ["a2", "a3", "a1"]
    loaded_warehouse.hierarchy("h", edges=rows, order="episode")
    assert get_items_by_segment(loaded_warehouse)["all"] == ["a1", "a3", "a2"]


@pytest.mark.costly
@given(
    st.sets(
        st.tuples(st.integers(0, 13), st.integers(6, 13)).filter(lambda edge: edge[0] < edge[1]), max_size=30
    )
)
def test_closure_matches_networkx(shared_warehouse, pairs):
    graph = nx.DiGraph([(f"n{child}", f"n{parent}") for child, parent in pairs | {(0, 6)}])
    shared_warehouse.hierarchy("h", edges=make_frame(*graph.edges))
    leaves = {node for node in graph if not graph.in_degree(node)}
    expected = {node: sorted(nx.ancestors(graph, node) & leaves) for node in graph.nodes - leaves}
    assert get_items_by_segment(shared_warehouse) == expected
    depths = enumerate(nx.topological_generations(graph.reverse()), 1)
    assert set(shared_warehouse.sql("SELECT segment_id, level, size, top FROM segments").rows()) == {
        (node, str(depth), len(expected[node]), depth == 1)
        for depth, nodes in depths
        for node in set(nodes) - leaves
    }


@pytest.fixture(scope="module")
def shared_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("graphs") / "warehouse.duckdb")
    warehouse.load(interactions=INTERACTIONS)
    return warehouse


def test_edges_with_child_kind_allow_shared_item_and_segment_id(loaded_warehouse):
    rows = make_frame(
        ("a1", "f1", "item", "season"),
        ("f1", "A", "segment", "series"),
        ("f1", "B", "Item", "series"),
        ("b1", "loose", "item", "season"),
        columns=("child", "parent", "child_kind", "level"),
    )
    summary = loaded_warehouse.hierarchy("h", edges=rows)
    assert get_items_by_segment(loaded_warehouse) == {"f1": ["a1"], "A": ["a1"], "B": ["f1"], "loose": ["b1"]}
    assert summary.select("target", "level", "segments").row(0) == ("h", "series", 2)
    with pytest.raises(HiersqlError, match=r"'f1' is both an item and a parent.*child_kind"):
        loaded_warehouse.hierarchy("h", edges=rows.select("child", "parent"))


def test_edges_cycle_raises_and_keeps_previous_definition(loaded_warehouse):
    loaded_warehouse.hierarchy("h", path="series")
    before = get_items_by_segment(loaded_warehouse)
    with pytest.raises(HiersqlError, match="cycle") as error_info:
        loaded_warehouse.hierarchy(
            "h", edges=make_frame(("a1", "x"), ("x", "y"), ("y", "z"), ("z", "x"), ("z", "top"))
        )
    assert re.search("x -> y -> z -> x|y -> z -> x -> y|z -> x -> y -> z", str(error_info.value))
    assert get_items_by_segment(loaded_warehouse) == before


def make_chain_edges(depth):
    return make_frame(("a1", "s0"), *((f"s{index}", f"s{index + 1}") for index in range(depth - 1)))


def test_closure_handles_deep_chains_and_exponential_path_counts(loaded_warehouse):
    loaded_warehouse.hierarchy("h", edges=make_chain_edges(150))
    assert get_rated_titles(loaded_warehouse, "h") == [("u1", "segment", "s149")]
    lattice_edges = [
        (f"{low}{index}", f"{high}{index + 1}") for index in range(60) for low in "lr" for high in "lr"
    ]
    loaded_warehouse.hierarchy("h", edges=make_frame(("a1", "l0"), ("a1", "r0"), *lattice_edges))
    assert loaded_warehouse.sql("SELECT count(*), max(size) FROM segments").row(0) == (122, 1)


def test_closure_over_limits_raises(loaded_warehouse, monkeypatch):
    with pytest.raises(HiersqlError, match="1,001 levels deep"):
        loaded_warehouse.hierarchy("h", edges=make_chain_edges(1001))
    monkeypatch.setattr(closure, "MAX_SEGMENT_PAIRS", 44)
    with pytest.raises(HiersqlError, match="limit of 44 pairs of a segment"):
        loaded_warehouse.hierarchy("h", edges=make_chain_edges(10))
    monkeypatch.setattr(closure, "MAX_ITEM_PAIRS", 12)
    with pytest.raises(HiersqlError, match="limit of 12 pairs of an item"):
        loaded_warehouse.hierarchy("h", path="series,season")


def test_closure_of_5000_episodes_is_ordered(warehouse):
    items = pl.DataFrame({"episode": range(5000, 0, -1)}).with_columns(
        item_id=pl.format("e{}", "episode"), series=pl.lit("soap")
    )
    warehouse.load(interactions=items.select("item_id", user_id=pl.lit("fan")).head(1250), items=items)
    warehouse.hierarchy("h", path="series", order="episode")
    assert get_items_by_segment(warehouse) == {"soap": [f"e{index}" for index in range(1, 5001)]}
    assert warehouse.sql("SELECT rating FROM ratings('h', aggregation := 'mean')").item() == 0.25


def test_redefinition_keeps_keys_and_defaults_and_keys_are_never_reused(loaded_warehouse):
    loaded_warehouse.hierarchy("h", path="series,season")
    loaded_warehouse.target("h", set={"c": "0.2", "max_val": "inf"})
    initial_keys, digest = get_segment_keys(loaded_warehouse), get_fingerprint(loaded_warehouse)
    assert max(initial_keys.values()) < 0
    loaded_warehouse.hierarchy("h", path="series", mixed=True)
    assert loaded_warehouse.sql("SELECT target FROM targets ORDER BY 1")["target"].to_list() == [
        "h",
        "h.series",
        "items",
    ]
    assert get_fingerprint(loaded_warehouse) != digest
    loaded_warehouse.hierarchy("h", path="series,season", source=ITEMS.reverse())
    assert (get_segment_keys(loaded_warehouse), get_fingerprint(loaded_warehouse)) == (initial_keys, digest)
    assert loaded_warehouse.target("h").select("c", "max_val", "min_portion").row(0) == (
        0.2,
        float("inf"),
        0.5,
    )

    with loaded_warehouse.store.write() as db:
        hierarchies.drop_hierarchy(db, "h")
    for table in ("hierarchies", "segments", "closure", "members", "hierarchy_rows"):
        assert loaded_warehouse.sql(f"FROM _hiersql.{table}").is_empty()
    assert loaded_warehouse.sql("SELECT target FROM targets").rows() == [("items",)]
    loaded_warehouse.hierarchy("other", path="series,season")
    assert set(get_segment_keys(loaded_warehouse).values()).isdisjoint(initial_keys.values())


def test_hierarchy_is_rebuilt_when_items_change(loaded_warehouse):
    loaded_warehouse.hierarchy("h", path="series", order="episode")
    initial_keys = get_segment_keys(loaded_warehouse)
    changed = ITEMS.filter(pl.col("item_id").is_in(["f1", "b1"])).with_columns(series=pl.lit("0 new"))
    loaded_warehouse.load(items=changed, append=True)
    assert get_items_by_segment(loaded_warehouse) == {
        "0 new": ["b1", "f1"],
        "A": ["a1", "a4", "a5", "a3", "a2"],
        "B": ["b2"],
    }
    assert get_segment_keys(loaded_warehouse).items() > initial_keys.items()
    assert ("u1", "segment", "0 new") in get_rated_titles(loaded_warehouse, "h")


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("h", {}, "exactly one"),
        ("h", {"path": "series", "attribute": "genres"}, "exactly one"),
        ("h", {"path": "series", "edges": make_frame(("a1", "x"))}, "exactly one"),
        ("h", {"attribute": "genres", "list_separator": ","}, "requires path with one column"),
        ("h", {"attribute": "genres", "field": "name", "verbatim": True}, "conflicts with verbatim"),
        ("a.b", {"path": "series"}, "without a dot"),
        ("items", {"path": "series"}, "cannot be named"),
        ("h", {"path": "serie"}, "Did you mean 'series'"),
        ("h", {"path": "series,series"}, "each once"),
        ("h", {"path": "series", "order": "episod"}, "Did you mean 'episode'"),
        ("h", {"attribute": "genres", "source": ITEMS.filter(item_id="a4")}, "No item falls under"),
        ("h", {"edges": make_frame(("x", "x"))}, "x -> x"),
        (
            "h",
            {"edges": make_frame(("a1", "x", "film"), columns=("child", "parent", "child_kind"))},
            "not 'film'",
        ),
        (
            "h",
            {"edges": make_frame(("a1", "x", "p"), ("a2", "x", "q"), columns=("child", "parent", "level"))},
            "two levels",
        ),
    ],
)
def test_hierarchy_invalid_arguments_raise(loaded_warehouse, name, arguments, message):
    with pytest.raises(HiersqlError, match=message):
        loaded_warehouse.hierarchy(name, **arguments)
    assert loaded_warehouse.sql("FROM hierarchies").is_empty()


@pytest.mark.parametrize(
    "name, defaults, message",
    [
        ("items", {"c": 0}, "Bad c"),
        ("items", {"aggregation": "max"}, "Bad aggregation"),
        ("items", {"max_val": "nan"}, "Bad max_val"),
        ("items", {"min_portio": 1}, "Did you mean 'min_portion'"),
        ("item", {"c": 2}, "Did you mean 'items'"),
    ],
)
def test_target_invalid_defaults_raise(shared_warehouse, name, defaults, message):
    with pytest.raises(HiersqlError, match=message):
        shared_warehouse.target(name, set=defaults)


def test_hierarchy_names_with_sql_syntax_are_stored_verbatim(warehouse):
    odd_name = "o'x\"; DROP {{x}} $name"
    warehouse.load(
        interactions=INTERACTIONS,
        items=pl.DataFrame({"item_id": ["a1"], odd_name: [odd_name]}),
        unlisted_items="offer",
    )
    warehouse.hierarchy(odd_name, attribute=odd_name, order=[odd_name])
    assert get_rated_titles(warehouse, f"{odd_name}.{odd_name}") == [("u1", "segment", odd_name)]


def test_cli_hierarchy_and_target(loaded_warehouse, cli):
    result = cli(
        "hierarchy", loaded_warehouse.path, "h", "--path", "series,season", "--mixed", "--order", "episode"
    )
    assert "2 items and 2 interactions fall outside" in result.err
    assert "h.season" in result.out
    result = cli("target", loaded_warehouse.path, "h", "--set", "c=0.2", "--format", "json")
    assert json.loads(result.out)[0]["c"] == 0.2
    assert (
        loaded_warehouse.sql("SELECT rating FROM segment_ratings WHERE target = 'h' AND id = 'A'").item()
        == 0.4
    )


def test_hierarchy_source_query_reads_warehouse(loaded_warehouse):
    loaded_warehouse.hierarchy(
        "h", path="letter", source="SELECT item_id, item_id[1] AS letter FROM items WHERE episode = 1"
    )
    assert get_items_by_segment(loaded_warehouse) == {"a": ["a1", "a4", "a5"], "b": ["b1"]}
