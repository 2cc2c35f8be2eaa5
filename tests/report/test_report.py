import html
import json
import re
import shutil
from xml.etree import ElementTree

import duckdb
import numpy as np
import polars as pl
import pytest
from fixtures.paths import REPOSITORY_ROOT
from playwright.sync_api import sync_playwright

import hiersql
from hiersql import HiersqlError
from hiersql.demo import streaming
from hiersql.report.sections import FIGURES

SPECIAL_LABELS = ["</script><b>x", "$5_$10", "Ёлки"]
SPECIAL_NAME = "<i>it's</i> $x"


@pytest.fixture(scope="module")
def streaming_tables():
    tables = streaming.generate_tables(users=300, films=60, series=25, views=12_000)
    genres = pl.col("genres").str.replace_many(["drama", "comedy", "action"], SPECIAL_LABELS)
    secret = ("secret-" + pl.col("user_id")).alias("user_id")
    items = tables.items.with_columns(genres, title=SPECIAL_LABELS[0] + pl.col("title"))
    return tables.interactions.with_columns(secret), items, tables.users.with_columns(secret)


@pytest.fixture(scope="module")
def full_warehouse(streaming_tables, tmp_path_factory):
    """A warehouse with data for every chart."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("report") / "full.duckdb")
    interactions, items, users = streaming_tables
    warehouse.load(interactions.with_columns(price=2.5), items, users)
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    warehouse.evaluate("popular,item_knn", "shows", set={"k": [3, 20], "beta": [0, 0.5], "c": [0.1, 1]})
    warehouse.evaluate("item_knn", "shows", set={"k": 3, "balance": "kind"})
    warehouse.evaluate("popular,item_knn", "genres", top_n=2)
    warehouse.evaluate("popular,item_knn,selector", "shows", protocol="time", folds=2, horizon="40d")
    warehouse.evaluate("popular", "genres", protocol="time", set={"recommend_seen": True})
    warehouse.train(SPECIAL_NAME, "item_knn", "shows", set={"k": 40})
    warehouse.train("genres", "item_knn", "genres")
    warehouse.train("popular", "popular", "shows")
    mailing = warehouse.campaign_send(SPECIAL_NAME, [SPECIAL_NAME, "popular"], time="2024-12-01", holdout=0.1)
    warehouse.campaign_load(responses=mailing.gather_every(37).select("user_id", "kind", "id", "time"))
    warehouse.sql(
        """
        INSERT INTO _hiersql.tunings BY NAME SELECT 1 AS tuning_id, now() AS created_at, 'tuned' AS recommender,
            'shows' AS target, 'ndcg' AS metric, 10 AS top_n, 0.5 AS min_coverage, '{}' AS validation, 1 AS run_id;
        INSERT INTO _hiersql.trials BY NAME SELECT 1 AS tuning_id, *, 'als' AS model, '{}' AS params, 1 AS seconds,
            'completed' AS status
        FROM (VALUES (1, 0.2, 0.6, false), (2, 0.9, 0.1, false), (3, 0.3, 0.7, true)) t(trial, value, coverage, chosen)
        """,
        write=True,
    )
    return warehouse


@pytest.fixture(scope="module")
def page(full_warehouse):
    return full_warehouse.report(full_warehouse.path.with_suffix(".html"))


def read_panels(warehouse, name, **filters):
    return [
        pl.DataFrame(rows, infer_schema_length=None)
        for rows in warehouse.chart(name, **filters).datasets.values()
    ]


def extract_statements(page):
    return [
        html.unescape(text) for text in re.findall(r'class="statement">(.*?)</pre>', page.read_text(), re.S)
    ]


@pytest.mark.costly
@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_in_browser_renders_offline_and_escapes_labels(page):
    console_errors, requests = [], []
    drawn = (
        "() => [...document.querySelectorAll('.plot')]"
        ".every(plot => plot.querySelector('svg.marks') && plot.dataset.drawn)"
    )
    fits_container = (
        "() => [...document.querySelectorAll('.plot')]"
        ".every(plot => plot.scrollWidth <= plot.clientWidth + 1)"
    )
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.set_default_timeout(120_000)
        tab.on("console", lambda message: console_errors.append(message.text))
        tab.on("pageerror", lambda error: console_errors.append(str(error)))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        tab.wait_for_function(drawn)
        assert requests == [page.as_uri()]
        assert set(tab.locator("figure").evaluate_all("figures => figures.map(figure => figure.id)")) == set(
            FIGURES
        )
        assert min(
            tab.locator(".plot").evaluate_all(
                "plots => plots.map(plot => plot.querySelectorAll('.role-mark > *').length)"
            )
        )
        assert set(SPECIAL_LABELS) <= set(tab.locator("#similar_segments svg text").all_text_contents())
        assert SPECIAL_LABELS[0] in tab.inner_text("#examples")

        tab.locator("#link_rate .mark-rect.role-mark path").first.hover(position={"x": 3, "y": 3})
        assert "messages" in tab.inner_text("#vg-tooltip-element")
        tab.locator("#similar_segments svg text", has_text=SPECIAL_LABELS[0]).hover()
        assert SPECIAL_LABELS[0] in tab.inner_text("#vg-tooltip-element")
        assert tab.locator("b, i").count() == 0

        with tab.expect_download() as download:
            tab.locator("#funnel button").click()
        assert "deduplicated" in download.value.path().read_text()

        tab.set_viewport_size({"width": 360, "height": 800})
        tab.wait_for_function(fits_container)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert console_errors == []


@pytest.mark.costly
def test_report_omits_user_ids_by_default(page):
    assert "secret-" not in page.read_text()


@pytest.mark.costly
def test_report_sql_runs_in_plain_client(full_warehouse, page):
    sql_blocks = extract_statements(page)
    assert len(sql_blocks) > len(FIGURES)
    with duckdb.connect(full_warehouse.path, read_only=True) as client:
        for text in {
            query for block in sql_blocks for query in block.split(";\n\n") if "$title" not in query
        }:
            assert client.execute(text.replace("$user", "'secret-u1'")).fetchall(), text


@pytest.mark.costly
def test_report_example_matches_recommend_and_because(full_warehouse, cli, tmp_path):
    before = full_warehouse.path.read_bytes()
    cli("report", full_warehouse.path, "--user-ids", "--output", tmp_path / "named.html")
    assert full_warehouse.path.read_bytes() == before
    text = html.unescape((tmp_path / "named.html").read_text())
    assert len(set(re.findall(r"secret-u\d+", text))) == 3
    user = re.search(r"secret-u\d+", text)[0]
    recommendations = full_warehouse.recommend(SPECIAL_NAME, [user], 5)
    assert re.findall(r"<li>(.*?) <span", re.search("<ol>.*", text)[0]) == recommendations["label"].to_list()
    params = {"name": SPECIAL_NAME, "user": user, "id": recommendations["id"][0]}
    reason = full_warehouse.sql(
        "SELECT label FROM because($name, $user, $id) WHERE rank = 1", **params
    ).item()
    assert f"because of {reason}<" in re.search("<ol>.*?</li>", text)[0]


@pytest.mark.costly
def test_summary_lift_interval_matches_bootstrap(full_warehouse, page):
    best = full_warehouse.leaderboard().filter(target="genres", protocol="loo").row(0, named=True)
    best_values, baseline_values = (
        full_warehouse.sql(
            "SELECT value FROM user_metrics WHERE run_id = $run AND subset = 'all' ORDER BY user_id", run=run
        )
        .to_series()
        .to_numpy()
        for run in (best["run_id"], best["baseline_run"])
    )
    draws = np.random.default_rng(0).integers(len(best_values), size=(20_000, len(best_values)))
    low, high = np.quantile(best_values[draws].mean(1) / baseline_values[draws].mean(1) - 1, [0.025, 0.975])
    best_runs = full_warehouse.sql(extract_statements(page)[0]).filter(board_priority=1)
    assert dict(best_runs["target", "metric"].iter_rows()) == {"shows": "ndcg", "genres": "recall"}
    summary = best_runs.filter(target="genres").row(0, named=True)
    assert (summary["model"], summary["recommender"]) == ("item_knn", "genres")
    assert summary["lift"] == pytest.approx(best_values.mean() / baseline_values.mean() - 1)
    assert (summary["lift_low"], summary["lift_high"]) == pytest.approx((low, high), abs=0.1 * (high - low))


@pytest.mark.costly
def test_summary_training_code_trains_best_run(full_warehouse, page, tmp_path, monkeypatch):
    shutil.copy(full_warehouse.path, tmp_path)
    monkeypatch.chdir(tmp_path)
    code = html.unescape(
        re.search(r'Train it</summary><pre class="command">(.*?)</pre>', page.read_text())[1]
    )
    trained = eval(code).row(0, named=True)
    best = full_warehouse.leaderboard().filter(target="shows", protocol="time").row(0, named=True)
    assert (trained["model"], json.loads(trained["params"])) == (best["model"], json.loads(best["params"]))


@pytest.mark.costly
def test_data_charts_match_source_counts(full_warehouse, streaming_tables):
    views, items, _ = streaming_tables
    qualified = views.filter(pl.col("portion") >= 0.5)
    pairs = (
        qualified.join(items, on="item_id").select("user_id", show=pl.coalesce("series", "item_id")).unique()
    )
    steps = dict(read_panels(full_warehouse, "funnel")[0]["step", "rows"].iter_rows())
    assert [steps[name] for name in ("loaded", "filtered", "deduplicated", "→ shows")] == [
        views.height,
        qualified.height,
        qualified.n_unique(["user_id", "item_id"]),
        pairs.height,
    ]
    tail = read_panels(full_warehouse, "long_tail")[0].filter(target="shows").drop_nulls()
    assert tail["users"].to_list() == sorted(pairs["show"].value_counts()["count"], reverse=True)
    sizes = items["series"].drop_nulls().value_counts()["count"]
    bins = read_panels(full_warehouse, "segment_sizes", target="shows")[0]
    assert bins["segments"].to_list() == [
        sizes.is_between(*ends).sum() for ends in bins["smallest", "largest"].rows()
    ]
    assert bins["segments"].sum() == 25


@pytest.mark.costly
def test_purchases_chart_has_whole_weeks_that_sum_to_source_counts(full_warehouse, streaming_tables):
    qualified = streaming_tables[0].filter(pl.col("portion") >= 0.5)
    weeks = read_panels(full_warehouse, "purchases")[0].with_columns(
        pl.col("period", "period_end").str.to_date()
    )
    assert set((weeks["period_end"] - weeks["period"]).dt.total_days()) == {7}
    assert weeks["purchases"].sum() == qualified.height


@pytest.mark.costly
def test_recall_coverage_front_is_pareto_optimal(full_warehouse):
    (configs,) = read_panels(full_warehouse, "recall_coverage", target="shows", model="item_knn")
    points = set(configs["recall", "coverage"].rows())
    pareto_front = {
        point
        for point in points
        if not any(other != point and other[0] >= point[0] and other[1] >= point[1] for other in points)
    }
    assert set(configs.filter("on_front")["recall", "coverage"].rows()) == pareto_front
    assert (configs.height, configs["on_curve"].sum()) == (9, 4)


@pytest.mark.costly
def test_similar_segments_edges_match_two_nearest_neighbors(full_warehouse):
    edges = read_panels(full_warehouse, "similar_segments", target="genres")[0].drop_nulls("neighbor")
    nearest = full_warehouse.sql(
        "SELECT label, neighbor_label FROM neighbors WHERE recommender = 'genres' AND rank <= 2"
    )
    assert sorted(edges["segment", "neighbor"].rows()) == sorted(nearest.rows())


@pytest.mark.costly
def test_balance_chart_has_same_users_before_and_after_calibration(full_warehouse):
    before, after = read_panels(full_warehouse, "balance")
    assert before["watched_share"].equals(after["watched_share"])
    error = ((pl.col("watched_share") - pl.col("recommended_share")) ** 2).mean()
    assert after.select(error).item() < before.select(error).item()


@pytest.mark.costly
def test_trials_chart_best_so_far_ignores_infeasible_trial(full_warehouse):
    assert read_panels(full_warehouse, "trials")[0]["best_so_far"].to_list() == [0.2, 0.2, 0.3]


@pytest.mark.costly
@pytest.mark.parametrize("name", FIGURES)
def test_chart_saves_as_svg_with_marks(full_warehouse, name, tmp_path):
    full_warehouse.chart(name, tmp_path / "chart.svg")
    marks = [
        element
        for element in ElementTree.parse(tmp_path / "chart.svg").iter()
        if "role-mark" in element.get("class", "")
    ]
    assert any(len(group) for group in marks)


@pytest.mark.costly
def test_chart_html_escapes_labels(full_warehouse, tmp_path):
    chart = full_warehouse.chart("similar_segments", target="genres").properties(title="mine")
    chart.save(tmp_path / "chart.html")
    for text in (
        chart._repr_mimebundle_()["text/html"],
        chart.to_html(),
        (tmp_path / "chart.html").read_text(),
    ):
        assert "/script>\\u003cb>x" in text
        assert SPECIAL_LABELS[0] not in text


@pytest.mark.costly
def test_cli_chart_invalid_arguments_print_hint(full_warehouse, cli, tmp_path):
    for arguments, hint in (
        (["lader", "--output", tmp_path / "a.svg"], "Did you mean 'ladder'"),
        (["ladder", "--target", "show", "--output", tmp_path / "a.svg"], "Did you mean 'shows'"),
        (["ladder", "--output", tmp_path / "a.gif"], ".svg"),
    ):
        assert hint in cli("chart", full_warehouse.path, *arguments, status=1).err


def test_report_omits_empty_sections(warehouse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warehouse.load(items=pl.DataFrame({"item_id": ["x"]}))
    text = warehouse.report().read_text()
    assert (tmp_path / "reports" / "w.html").exists()
    assert re.findall(r'<section id="(.*?)"', text) == re.findall(r'<a href="#(.*?)"', text) == ["summary"]
    assert "hiersql tune w.duckdb NAME" in text
    with pytest.raises(HiersqlError, match="hiersql evaluate"):
        warehouse.chart("ladder")


@pytest.mark.costly
def test_summary_separates_and_flags_stale_runs(full_warehouse, tmp_path):
    warehouse = hiersql.connect(shutil.copy(full_warehouse.path, tmp_path))
    warehouse.load(
        warehouse.sql("SELECT * REPLACE ('new' AS user_id) FROM interactions LIMIT 1").drop("event"),
        append=True,
    )
    warehouse.evaluate("popular", "genres", top_n=2)
    cards = re.findall(r"<article.*?</article>", warehouse.report(tmp_path / "r.html").read_text(), re.S)
    assert "<h3>popular</h3>" in cards[0]
    assert "No other model was evaluated on this split" in cards[0]
    assert "The data has changed since" in cards[1]


@pytest.mark.slow
def test_study_project_fills_report_sections(tmp_path):
    project = (REPOSITORY_ROOT / "warehouse" / "study.toml").read_text()
    small = re.sub(
        r"(?sm)^\[generate\].*?\n\n",
        "[generate]\nusers = 300\nfilms = 99\nviews = 20_000\n\n",
        project,
        count=1,
    )
    (tmp_path / "warehouse").mkdir()
    (tmp_path / "warehouse" / "study.toml").write_text(small)
    hiersql.run(tmp_path / "warehouse" / "study.toml")
    drawn = re.findall(r'<figure id="(\w+)"', (tmp_path / "reports" / "study.html").read_text())
    assert {"recall_coverage", "aggregation", "segment_share", "balance", "similar_segments"} <= set(drawn)


@pytest.mark.costly
def test_report_broken_rule_omits_only_its_examples(full_warehouse, tmp_path, caplog):
    warehouse = hiersql.connect(shutil.copy(full_warehouse.path, tmp_path))
    warehouse.sql("CREATE TABLE stock AS SELECT '1' AS item_id", write=True)
    warehouse.rules(SPECIAL_NAME, deny="FROM stock")
    warehouse.sql("DROP TABLE stock", write=True)
    assert "<ol>" in warehouse.report(tmp_path / "r.html").read_text()
    assert re.search("omits the examples of .*stock does not exist", caplog.text)
