"""Published copies and exported files."""

import subprocess
import sys

import networkx as nx
import polars as pl
import pytest
from fixtures.streaming import (
    append_interactions,
    assert_lists_equal,
    make_streaming_warehouse,
    recommend_in_sql,
    run_sql,
)

import hiersql
from hiersql.utils.errors import HiersqlError

READER = """
import sys, duckdb
client = duckdb.connect(sys.argv[1], read_only=True)
for line in sys.stdin:
    print(client.execute("SELECT id FROM recommend('shows', 'u1', n := 1)").fetchall()[0][0], flush=True)
"""


@pytest.fixture
def warehouse(tmp_path):
    return make_streaming_warehouse(tmp_path)


def test_publish_copy_serves_same_lists_without_evaluation_data(warehouse, cli, tmp_path):
    warehouse.evaluate("popular", "shows")
    warehouse.sql("CREATE TABLE stock AS SELECT item_id FROM items WHERE item_id::INT % 3 > 0", write=True)
    warehouse.rules("shows", allow="FROM stock")
    append_interactions(warehouse, "u1", ["3"])
    warehouse.recommend("shows")
    cli("publish", warehouse.path, tmp_path / "live.duckdb")
    copy = hiersql.connect(tmp_path / "live.duckdb")
    assert_lists_equal(recommend_in_sql(copy, "shows"), recommend_in_sql(warehouse, "shows"))
    assert copy.recommend("shows", ["u1"]).equals(warehouse.recommend("shows", ["u1"]))
    assert len(run_sql(copy, "FROM recommendations")) == 800
    assert [len(run_sql(copy, f"FROM {view}")) for view in ("runs", "user_metrics", "loads")] == [0, 0, 0]
    assert run_sql(copy, "SELECT user_key FROM _hiersql.interactions")["user_key"].is_sorted()


def test_publish_with_open_reader_does_not_block_or_affect_it(warehouse, tmp_path):
    copy = warehouse.publish(tmp_path / "live.duckdb")
    first = warehouse.recommend("shows", ["u1"], 1)["id"].item()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", READER, copy], **pipes) as reader:

        def read_top_id():
            print(file=reader.stdin, flush=True)
            return reader.stdout.readline().strip()

        assert read_top_id() == first
        warehouse.rules("shows", deny=f"SELECT '{first}' AS id")
        warehouse.publish(copy)
        assert read_top_id() == first
        assert first not in recommend_in_sql(hiersql.connect(copy), "shows")["id"]


def test_publish_over_other_file_raises(warehouse, tmp_path):
    copy, notes = hiersql.connect(warehouse.publish(tmp_path / "live.duckdb")), tmp_path / "notes.txt"
    notes.write_text("user content")
    before = warehouse.path.read_bytes()
    for source, target, message in [
        (copy, warehouse.path, "not a published copy"),
        (warehouse, warehouse.path, "the warehouse itself"),
        (warehouse, notes, "not a hiersql warehouse"),
    ]:
        with pytest.raises(HiersqlError, match=message):
            source.publish(target)
    assert (warehouse.path.read_bytes(), notes.read_text()) == (before, "user content")


def test_export_writes_embeddings_and_lists(warehouse, cli, tmp_path):
    warehouse.train("svd", "svd", "shows", set={"factors": 3})
    lists = warehouse.recommend("svd")
    for what, name in [("lists", "l.parquet"), ("embeddings", "e.csv"), ("embeddings", "e.parquet")]:
        cli("export", warehouse.path, "svd", what, "--output", tmp_path / name)
    assert pl.read_parquet(tmp_path / "l.parquet").equals(lists)
    vectors = {
        row[1]: row[3:] for row in pl.read_csv(tmp_path / "e.csv", schema_overrides={"id": pl.String}).rows()
    }
    user, _, _, title, _, score, _ = lists.row(0)
    assert sum(
        left * right for left, right in zip(vectors[user], vectors[title], strict=True)
    ) == pytest.approx(score, rel=1e-4)
    assert pl.read_parquet(tmp_path / "e.parquet").filter(id=user)["vector"][0].to_list() == pytest.approx(
        vectors[user]
    )


@pytest.mark.parametrize("model", ["item_knn", "user_knn", "svd"])
def test_export_graph_edges_match_similar_to(warehouse, tmp_path, model):
    warehouse.train(
        "g", model, "genres", set={"aggregation": "log"} | ({"factors": 4} if model == "svd" else {})
    )
    graph = nx.read_gexf(warehouse.export("g", "graph", tmp_path / "g.gexf", top_n=2))
    nodes = {title: node for node, title in graph.nodes(data="title_id")}
    assert set(nodes) == set(run_sql(warehouse, "FROM segments WHERE hierarchy = 'genres'")["segment_id"])
    similar = run_sql(warehouse, "SELECT id, score FROM similar_to('g', 'drama', n := 2)").rows()
    edges = {neighbor: weight for _, neighbor, weight in graph.edges(nodes["drama"], data="weight")}
    assert len(edges) == 2 and edges == pytest.approx({nodes[id]: score for id, score in similar}, rel=1e-5)


@pytest.mark.parametrize(
    ("what", "name", "message"),
    [
        ("lists", "l.csv", r"Run `recommend\(\)` first"),
        ("graph", "g.csv", "Use the extension .gexf"),
        ("grahp", "g.gexf", "Did you mean 'graph'"),
    ],
)
def test_export_with_invalid_arguments_raises(warehouse, tmp_path, what, name, message):
    with pytest.raises(HiersqlError, match=message):
        warehouse.export("shows", what, tmp_path / name)
    assert not (tmp_path / name).exists()
