"""The model `association`, its view, the protocol `basket`, and the metric `revenue`."""

import math
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from examples.test_cookbook import OLD_CLIENTS_DIRECTORY, run_python_client
from fixtures.orders import CUTOFF, MEALS, PRICES, START, make_orders
from fixtures.retail import load_training_data
from scipy.sparse import csr_array

import hiersql
from hiersql.datasets.source import DataSource
from hiersql.evaluation.splitter_factory import create_splitter
from hiersql.models.neighborhood.pair_mining import mine_pairs
from hiersql.utils import parallel

ORDERS = make_orders()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("shop") / "w.duckdb")
    warehouse.load(ORDERS)
    warehouse.train("together", "association")
    return warehouse


def compute_dense_weights(baskets, min_baskets, segments, segment_weight):
    counts = baskets.T @ baskets
    basket_counts = counts.diagonal().copy()
    np.fill_diagonal(counts, 0)
    expected = np.outer(counts.sum(1), counts.sum(1)) / counts.sum()
    members = np.eye(segments.max() + 1)[segments]
    lifts = (members.T @ counts @ members + 5) / (members.T @ expected @ members + 5)
    weights = (counts - expected) / np.outer((basket_counts + 20) ** 0.75, (basket_counts + 20) ** 0.25)
    weights *= np.minimum(lifts, 8)[np.ix_(segments, segments)] ** segment_weight
    return np.where((counts >= min_baskets) & (weights > 0), weights, 0), counts


@pytest.mark.parametrize(
    ("k", "min_baskets", "segment_weight", "thread_count"), [(100, 1, 0, 1), (4, 3, 0.75, 1), (4, 3, 0.75, 2)]
)
def test_mine_pairs_matches_dense_formula(k, min_baskets, segment_weight, thread_count, monkeypatch):
    monkeypatch.setattr(parallel, "_thread_limit", thread_count)
    rng = np.random.default_rng(1)
    baskets = (rng.random((400, 60)) < 0.6 * rng.random(60) ** 2 * rng.random((400, 1))).astype(float)
    segments = rng.integers(12, size=60)
    expected, counts = compute_dense_weights(baskets, min_baskets, segments, segment_weight)
    pairs = mine_pairs(
        csr_array(baskets), k, min_baskets, segments if segment_weight else None, segment_weight
    )
    assert pairs.weights.nnz > 100
    for title, row in enumerate(expected):
        entries = slice(*pairs.weights.indptr[title : title + 2])
        others = pairs.weights.indices[entries]
        np.testing.assert_allclose(pairs.weights.data[entries], np.sort(row[row > 0])[::-1][:k], rtol=1e-5)
        np.testing.assert_allclose(pairs.weights.data[entries], row[others], rtol=1e-5)
        np.testing.assert_array_equal(pairs.pair_counts[entries], counts[title, others])


def test_recommend_for_cart_gives_complement_before_bestsellers_and_counts_guests(shop):
    with duckdb.connect(shop.path, read_only=True) as client:
        for item, complement in (MEALS[0], MEALS[3]):
            query = "SELECT id, source FROM recommend_for('together', [$item], n := 1)"
            assert client.execute(query, {"item": item}).fetchall() == [(complement, "association")]


def test_association_rules_match_counts_over_orders(shop):
    baskets = [set(items) for items in ORDERS.group_by("order_id").agg("item")["item"]]
    counts = Counter(item for basket in baskets for item in basket)
    rules = shop.sql(
        "SELECT id, other_id, basket_count, support, confidence, lift FROM association_rules"
    ).rows()
    assert {MEALS[0], MEALS[3][::-1]} <= {rule[:2] for rule in rules}
    for item, other, *measures in rules:
        both = sum({item, other} <= basket for basket in baskets)
        confidence = both / counts[item]
        assert measures == pytest.approx([both, both / 600, confidence, confidence / (counts[other] / 600)])
        assert both >= 3


@pytest.mark.costly
def test_association_on_hierarchy_level_counts_each_basket_once_and_is_dropped(tmp_path):
    warehouse = hiersql.connect(tmp_path / "w.duckdb")
    aisles = {item: "other" if item.startswith("x") else item for item in ORDERS["item"]} | {
        "bananas": "milk"
    }
    warehouse.load(ORDERS, pl.DataFrame({"item": list(aisles), "aisle": list(aisles.values())}))
    warehouse.hierarchy("aisles", path="aisle")
    warehouse.train("together", "association", "aisles")
    assert warehouse.sql("SELECT kind, id FROM recommend_for('together', ['chips'], n := 1)").rows() == [
        ("segment", "salsa")
    ]
    copy = hiersql.connect(warehouse.publish(tmp_path / "copy.duckdb"))
    confidences = copy.sql(
        "SELECT other_id, confidence FROM association_rules WHERE id = 'chips' ORDER BY rank"
    )
    assert confidences.row(0) == ("salsa", 1)
    assert confidences["confidence"].max() == 1
    warehouse.drop(recommender="together")
    assert warehouse.sql("SELECT count(*) FROM _hiersql.pair_counts").item() == 0


@pytest.mark.costly
def test_baskets_exclude_later_rows_other_users_and_held_out_titles(shop):
    data = load_training_data(shop, hiersql.Association(), before=CUTOFF)
    earlier = ORDERS.filter(pl.col("date") < CUTOFF)
    assert data.baskets.shape[0] == earlier["order_id"].n_unique()
    assert data.baskets.nnz == earlier.height
    guest_line_count = earlier["user"].null_count()
    assert data.take_rows(np.array([0])).baskets.nnz == guest_line_count + earlier.filter(user="u0").height
    assert data.filter_entries(np.zeros(data.ratings.nnz, bool)).baskets.nnz == guest_line_count


@pytest.mark.costly
@pytest.mark.parametrize("model", ["association", "markov", "als"])
def test_evaluate_basket_scores_lists_of_recommend_for(shop, tmp_path, model):
    protocol = hiersql.Basket(cutoff=CUTOFF)
    rule = "SELECT user_id, 'sauce' AS item_id FROM users"
    config = hiersql.models.get_model_class(model)(deny=[rule, "SELECT 'salsa' AS item_id"])
    run_id = shop.evaluate(config, protocol=protocol, top_n=2)["run_id"][0]
    source = DataSource(shop.store)
    splitter = create_splitter(source, "items", protocol, 0, {}, hiersql.ReadOptions())
    items = shop.sql(
        """SELECT user_id, list(item_id ORDER BY position) FILTER (NOT is_held_out), list(item_id) FILTER (is_held_out)
        FROM drawn JOIN _hiersql.user_keys USING (user_key) JOIN _hiersql.item_keys USING (item_key) GROUP BY ALL""",
        drawn=splitter.prepare_folds(source, hiersql.Popular(min_portion=0.5)).basket_items[0],
    )
    past = hiersql.connect(tmp_path / "past.duckdb")
    past.load(ORDERS.filter(pl.col("date") < CUTOFF))
    past.train("served", config)
    later_orders = ORDERS.filter(pl.col("date") >= CUTOFF).group_by("user", "order_id").agg("item")
    expected = {}
    for user, cart, held_out in items.rows():
        assert sorted(cart + held_out) in map(sorted, later_orders.filter(user=user)["item"].to_list())
        assert len(held_out) == len(cart + held_out) // 2
        hits = set(past.sql("FROM recommend_for('served', $cart, n := 2)", cart=cart)["id"]) & set(held_out)
        expected[user, "recall"] = len(hits) / len(held_out)
        expected[user, "revenue"] = sum(2 * PRICES.get(item, 1) for item in hits)
    actual = shop.sql(
        "FROM user_metrics WHERE run_id = $run_id AND subset = 'all' AND metric IN ('recall', 'revenue')",
        run_id=run_id,
    )
    assert len(expected) > 50
    assert {(row["user_id"], row["metric"]): row["value"] for row in actual.to_dicts()} == pytest.approx(
        expected
    )


@pytest.mark.costly
def test_evaluate_basket_ranks_association_first_with_revenue_intervals(shop):
    metrics = shop.evaluate("association,popular", protocol="basket", cutoff=CUTOFF, top_n=1)
    run_ids = metrics["run_id"].unique(maintain_order=True).to_list()
    assert shop.compare(*run_ids).filter(metric="ndcg")["difference"].item() > 0
    revenues = shop.sql(
        "SELECT value FROM user_metrics WHERE run_id = $run_id AND subset = 'all' AND metric = 'revenue'",
        run_id=run_ids[0],
    )["value"]
    mean = metrics.filter(run_id=run_ids[0], subset="all", metric="revenue").row(0, named=True)
    assert mean["value"] == pytest.approx(revenues.mean())
    assert mean["high"] - mean["value"] == pytest.approx(
        2.03 * revenues.std() / math.sqrt(len(revenues)), rel=0.01
    )
    assert shop.compare(*run_ids).filter(metric="revenue")["value"].item() == pytest.approx(mean["value"])
    assert shop.leaderboard(runs=run_ids[:1])["revenue"].item() == mean["value"] > 1000


@pytest.mark.costly
def test_tune_revenue_under_basket_chooses_association(shop):
    metrics = shop.tune("cart", protocol="basket", metric="revenue", top_n=1, trials=4, budget="10m")
    assert set(metrics["model"]) == {"association"}
    with pytest.raises(hiersql.InvalidArgumentError, match="holdout does not measure revenue"):
        shop.tune("cart", protocol="holdout", metric="revenue")


@pytest.mark.costly
def test_evaluate_revenue_is_net_of_returns_in_window_and_absent_without_prices(warehouse):
    rows = [
        *((user, item, 1, 1, 1.0) for user, item in ("ax", "bx", "by", "cx", "cy", "cz", "dw")),
        # The return of x follows the cutoff, so a has seen x there.
        ("a", "x", 10, -1, 1.0),
        ("a", "x", 11, 1, 100.0),
        ("a", "y", 10, 3, 5.0),
        ("a", "y", 11, -1, 5.0),
        ("a", "y", 20, -2, 5.0),
        ("a", "z", 10, 1, 7.0),
        ("a", "z", 11, -1, 7.0),
        ("d", "z", 10, 1, 9.0),
    ]
    orders = pl.DataFrame(rows, ["user", "item", "day", "quantity", "price"], orient="row")
    orders = orders.with_columns(time=pl.lit(START) + pl.duration(days="day")).drop("day")
    options = {"cutoff": START + timedelta(days=5), "horizon": "10d", "top_n": [1, 3]}
    warehouse.load(orders)
    metrics = warehouse.evaluate("popular", **options).filter(subset="all")
    assert metrics.filter(metric="revenue")["value"].to_list() == [10 / 2, (10 + 9) / 2]
    assert metrics.filter(metric="recall")["value"].to_list() == [0.5, 1]
    warehouse.load(orders.drop("price"), replace=True)
    assert "revenue" not in warehouse.evaluate("popular", **options)["metric"]
    with pytest.raises(hiersql.InvalidArgumentError, match="needs prices"):
        warehouse.tune("best", metric="revenue")


@pytest.mark.costly
@pytest.mark.parametrize("version", ["1.4.2", "1.5.0"])
def test_order_queries_in_old_client_match_current_client(version, tmp_path):
    if not OLD_CLIENTS_DIRECTORY:
        pytest.skip("Set HIERSQL_OLD_CLIENTS, as .ci/run does.")
    warehouse = hiersql.connect(tmp_path / "w.duckdb")
    returns = ORDERS[::7].with_columns(pl.col("date") + pl.duration(days=5), quantity=-1)
    warehouse.load([ORDERS, returns], ORDERS.select("item", aisle=pl.col("item").str.head(1)).unique())
    warehouse.hierarchy("aisles", path="aisle")
    warehouse.train("together", hiersql.Association(aggregation="spend", recommend_seen=True))
    warehouse.evaluate("association,popular", protocol="basket")
    script = """
        FROM interactions ORDER BY ALL;
        FROM association_rules ORDER BY ALL;
        FROM _hiersql.purchases ORDER BY ALL;
        FROM segment_ratings WHERE user_id = 'u1' ORDER BY ALL;
        FROM ratings('aisles', aggregation := 'spend', before := '2024-02-01') ORDER BY ALL;
        FROM test_set('items', '2024-02-01', '2024-02-10') ORDER BY ALL;
        FROM recommend('together', 'u1', recent := ['chips']);
        FROM recommend_for('together', ['chips']);
        SELECT run_id, revenue FROM leaderboard;
        SELECT metric, difference FROM compare(1, 2);
    """
    _, expected = run_python_client(sys.executable, warehouse.path, script)
    assert all(expected)
    python = Path(OLD_CLIENTS_DIRECTORY, version, "bin", "python")
    assert run_python_client(python, warehouse.path, script)[1] == expected


def test_baskets_of_a_log_with_one_user(tmp_path):
    warehouse = hiersql.connect(tmp_path / "warehouse.duckdb")
    warehouse.load(pl.DataFrame({"user": "a", "item": ["x", "y", "x"], "order_id": ["1", "1", "2"]}))
    baskets = load_training_data(warehouse, hiersql.Association()).baskets
    assert sorted(baskets.toarray().tolist()) == [[1, 0], [1, 1]]
