"""CSV output protects spreadsheets, and reads back as it was."""

import gzip
import itertools
import re

import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from hypothesis import given
from hypothesis import strategies as st

import hiersql
from hiersql.db import Sql, open_in_memory_session
from hiersql.ingest import ReadOptions, read_ids, read_table
from hiersql.ingest.guarded_text import unguard_relation
from hiersql.ingest.reader import unguard_query_files
from hiersql.project import run as run_project
from hiersql.utils import table_output
from hiersql.utils.formula_guard import guard_column, guard_text, unguard_text

IDS = ["-Xy1", "@fan", "=x", "'=x", "''-a", "'tis", "+1a", "-5", "'-5"]
GUARDED_IDS = ["'-Xy1", "'@fan", "'=x", "''=x", "'''-a", "'tis", "'+1a", "-5", "'-5"]
INTERACTIONS = pl.DataFrame(
    [(user, IDS[(index + offset) % len(IDS)]) for index, user in enumerate(IDS) for offset in range(3)],
    ["user", "item"],
    orient="row",
)
ITEMS = pl.DataFrame({"item": IDS, "label": IDS, "=group": ["@a", "'@a", "-b"] * 3})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("guard") / "w.duckdb")
    warehouse.load(INTERACTIONS, ITEMS)
    warehouse.train("hits", "popular")
    warehouse.recommend("hits", top_n=2)
    return warehouse


@pytest.fixture
def trained(original, tmp_path):
    return copy_warehouse(original, tmp_path)


def write_csv(rows, path):
    table_output.write_table(rows, path)
    return path


def read_raw_csv(source):
    return pl.read_csv(source, infer_schema=False)


def test_guard_all_short_texts_is_inert_and_inverted_in_python_and_sql():
    alphabet = "'=-+@a5.\t\r\n \u2003\u0663"
    texts = [
        "".join(letters) for length in range(5) for letters in itertools.product(alphabet, repeat=length)
    ]
    guarded = guard_column(pl.Series("text", texts))
    assert guarded.to_list() == list(map(guard_text, texts))
    assert list(map(unguard_text, guarded)) == texts
    with open_in_memory_session() as db:
        query = f"FROM {unguard_relation(Sql('fields'), ['text'])}"
        assert db.run_user_query(query, fields=guarded.to_frame())["text"].to_list() == texts
    executable = [text for text in guarded if re.match(r"\s*[-=+@]|[\t\r]", text)]
    assert all(re.fullmatch(r"[+-]5+(\.5+)?", text) for text in executable)


UNPADDED_TEXTS = st.text("'=-+@ab5,;\" é", min_size=1, max_size=6).filter(lambda text: text == text.strip())


@given(
    st.lists(st.tuples(UNPADDED_TEXTS, UNPADDED_TEXTS, UNPADDED_TEXTS), min_size=1),
    UNPADDED_TEXTS,
    st.booleans(),
)
def test_read_table_written_csv_round_trips(tmp_path_factory, records, name, exact_text):
    rows = pl.DataFrame(records, ["user", "item", name], orient="row")
    path = tmp_path_factory.mktemp("round_trip") / "rows.csv"
    table_output.write_table(rows, table_output.OutputFile(path, exact_text=exact_text))
    options = ReadOptions(encoding="utf-8", keep_apostrophes=exact_text)
    assert read_table(path, optional=(), options=options, keep_others=True).to_dicts() == rows.to_dicts()


def test_read_table_guarded_header_and_number_are_recognized(tmp_path):
    path = tmp_path / "rows.tsv.gz"
    header = "'@user\titem\tquantity\n"
    path.write_bytes(gzip.compress(f"{header}'-a\tx\t'+1e1\n{header}b\ty\t2\n".encode("utf-16")))
    rows = read_table(path, optional=("quantity",), columns={"user": "@user"})
    assert rows.rows() == [("-a", "x", 10), ("b", "y", 2)]


def test_read_ids_other_than_delimited_text_keeps_apostrophes(tmp_path):
    rows = pl.DataFrame({"user": IDS})
    table_output.write_table(rows, tmp_path / "ids.parquet")
    table_output.write_table(rows, tmp_path / "ids.json")
    for source in (rows, IDS, tmp_path / "ids.parquet", tmp_path / "ids.json"):
        assert read_ids(source) == IDS
    assert read_ids("SELECT '''=x' AS user") == ["'=x"]


def test_read_ids_query_on_csv_unguards_once(tmp_path):
    path = write_csv(pl.DataFrame({"user": IDS}), tmp_path / "ids.csv")
    assert read_ids(f"FROM '{path}'") == IDS
    assert read_ids(f"FROM '{path}'", options=ReadOptions(keep_apostrophes=True)) == GUARDED_IDS


def test_unguard_query_files_keeps_duckdb_types_and_ends_with_the_session(original, tmp_path):
    rows = pl.DataFrame({"id": IDS, "rank": range(len(IDS))})
    query = f"FROM '{write_csv(rows, tmp_path / 'lists.csv')}'"
    with original.store.read() as db:
        unguard_query_files(db, query)
        assert db.run_user_query(query).equals(rows)
    with original.store.read() as db:
        assert db.run_user_query(query)["id"].to_list() == GUARDED_IDS


@pytest.mark.parametrize(
    ("write_options", "read_options"), [((), ()), (("--exact-text",), ("--keep-apostrophes",))]
)
def test_cli_load_exported_tables_matches_original(
    original, warehouse, cli, tmp_path, write_options, read_options
):
    queries = {
        "interactions": "SELECT user_id, item_id FROM interactions ORDER BY ALL",
        "items": 'SELECT item_id, label, "=group" FROM items ORDER BY ALL',
    }
    for part, query in queries.items():
        cli("sql", original.path, query, "--output", tmp_path / f"{part}.csv", *write_options)
    sources = ["--interactions", tmp_path / "interactions.csv", "--items", tmp_path / "items.csv"]
    cli("load", warehouse.path, *sources, *read_options)
    for query in queries.values():
        assert warehouse.sql(query).equals(original.sql(query))


def test_cli_recommend_guarded_ids_warns_unless_exact_text(original, cli, tmp_path):
    users_file = write_csv(pl.DataFrame({"user": IDS}), tmp_path / "users.csv")
    command = ("recommend", original.path, "hits", "--users", users_file, "--top-n", 1, "--format", "csv")
    guarded, exact = cli(*command), cli(*command, "--exact-text")
    assert read_raw_csv(guarded.out.encode())["user_id"].to_list() == GUARDED_IDS
    assert re.search("'user_id'.*Parquet or JSON.*--exact-text", guarded.err)
    assert read_raw_csv(exact.out.encode())["user_id"].to_list() == IDS
    assert "apostrophe" not in exact.err
    assert not cli("sql", original.path, "SELECT '''tis' AS id, '-5' AS text", "--format", "csv").err


def test_cli_export_exact_text_omits_guard(original, cli, tmp_path):
    path = tmp_path / "lists.csv"
    for options, expected in [((), GUARDED_IDS), (("--exact-text",), IDS)]:
        cli("export", original.path, "hits", "lists", "--output", path, *options)
        assert set(read_raw_csv(path)["user_id"]) == set(expected)


def test_project_recommend_exact_text_and_keep_apostrophes_apply(trained, tmp_path):
    pl.DataFrame({"user": IDS}).write_csv(tmp_path / "users.csv")
    (tmp_path / "job.toml").write_text(
        f"warehouse = '{trained.path}'\n[recommend]\nname = 'hits'\nusers = 'users.csv'\ntop_n = 1\n"
        "keep_apostrophes = true\noutput = 'lists.csv'\nexact_text = true\n"
    )
    run_project(tmp_path / "job.toml")
    assert read_raw_csv(tmp_path / "lists.csv")["user_id"].to_list() == IDS


def test_cli_campaign_responses_from_mailing_csv_all_count(trained, cli, tmp_path):
    mailing = tmp_path / "mailing.csv"
    cli("campaign", "send", trained.path, "=may", "--arm", "hits", "--top-n", 1, "--output", mailing)
    cli("campaign", "load", trained.path, "--responses", mailing)
    assert trained.campaign_rates().select("messages", "link_rate").rows() == [(len(IDS), 1)]


def test_evaluate_guarded_test_set_and_lists_match_all_ids(trained, tmp_path):
    lists = trained.recommend("hits", IDS, 1)
    test_file = write_csv(lists.select("user_id", item="id"), tmp_path / "test.csv")
    lists_file = write_csv(lists, tmp_path / "lists.csv")
    metrics = trained.evaluate(
        "popular", protocol="given", test=test_file, lists={"own": lists_file}, top_n=1
    )
    assert (
        metrics.filter(metric="recall", subset="all").select("value", "users").rows() == [(1, len(IDS))] * 2
    )


def test_hierarchy_guarded_source_matches_frame(trained, tmp_path):
    query = "SELECT label FROM segments WHERE hierarchy = 'groups' ORDER BY ALL"
    trained.hierarchy("groups", attribute="=group", source=write_csv(ITEMS, tmp_path / "groups.csv"))
    assert trained.sql(query)["label"].to_list() == ["'@a", "-b", "@a"]


def test_sql_query_on_csv_file_removes_guard(warehouse, tmp_path):
    warehouse.load(pl.DataFrame({"user": ["u"], "item": ["-Xy1"]}))
    (tmp_path / "ids.csv").write_text("item_id,price\n'-Xy1,3\n")
    joined = warehouse.sql(f"SELECT item_id, price FROM '{tmp_path / 'ids.csv'}' JOIN items USING (item_id)")
    assert joined.rows() == [("-Xy1", 3)]
