"""A log's columns without a usual name, its implausible times and its placeholder ids."""

import logging
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from fixtures.marks import mark_costly

from hiersql import HiersqlError
from hiersql.ingest import ReadOptions, read_table

LOG_ROLES = ("portion", "time", "event", "label", "watched", "duration", "rating")
COMPOSED, DECOMPOSED = "Caf\u00e9", "Cafe\u0301"


def make_log(**columns):
    row_count = len(next(iter(columns.values())))
    return pl.DataFrame({"user": [f"u{index}" for index in range(row_count)], "item": "i", **columns})


def read_log(source, columns=None, **options):
    return read_table(source, optional=LOG_ROLES, columns=columns, options=ReadOptions(**options))


@pytest.mark.parametrize(
    ("columns", "role", "expected"),
    [
        ({"watch_percentage": [2, 100, 80]}, "portion", [0.02, 1, 0.8]),
        (
            {"reviewTime": ["05 13, 2014"], "unixReviewTime": [1400000000]},
            "time",
            [datetime(2014, 5, 13, 16, 53, 20)],
        ),
        *mark_costly(
            [
                ({"% Watched (total)": [0.5], "% viewed": ["25%"]}, "portion", [0.25]),
                ({"reading_progress:float": ["0,5"]}, "portion", [0.5]),
                ({"watch_time": [30], "completion_ratio": [0.5]}, "portion", [0.5]),
                ({"ms_played": [30_000], "duration_seconds": [120]}, "portion", [0.25]),
                ({"listen_minutes": [10], "duration": ["0:40:00"]}, "portion", [0.25]),
                (
                    {"uts": [1674207600], "utc_time": ["20 Jan 2023, 09:40"]},
                    "time",
                    [datetime(2023, 1, 20, 9, 40)],
                ),
                (
                    {"date_added": ["Sun Jul 30 07:44:10 -0700 2017"]},
                    "time",
                    [datetime(2017, 7, 30, 14, 44, 10)],
                ),
                ({"REVIEWDATE": [20240131], "release_date": ["1999-01-01"]}, "time", [datetime(2024, 1, 31)]),
                ({"clicked_on": [datetime(2024, 1, 31)]}, "time", [datetime(2024, 1, 31)]),
                ({"overall": [5.0, 1.0]}, "event", [None, "low_rating"]),
                ({"Book-Rating": [9, 2], "avg_rating": [7.31, 6.2]}, "event", [None, "low_rating"]),
                ({"review_stars": ["4.0 out of 5 stars", "2/5"]}, "event", [None, "low_rating"]),
            ]
        ),
    ],
)
def test_read_log_column_whose_name_and_values_agree_is_used(columns, role, expected):
    assert read_log(make_log(**columns))[role].to_list() == expected


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("zeitpunkt", ["2024-01-31 10:00"], "time"),
        ("note", [5, 1, 4, 4], "rating"),
        *mark_costly(
            [
                ("release_date", ["1999-01-01"], "time"),
                ("t", [1400000000123], "time"),
                ("date_key", [20240131], "time"),
                ("DAY", [1, 711], "time"),
                ("review_time", ["05 13, 2014"], "time"),
                ("gesehen", [0.25, 1.0], "portion"),
                ("seen", ["25%", "100%"], "portion"),
                ("pct", [25, 100], "portion"),
                ("Duration", ["00:41:07"], "watched"),
                ("Bookmark", ["00:41:07"], "watched"),
                ("playtime_forever", [6, 1200], "watched"),
                ("score", [7, 9], "rating"),
                ("is_recommended", [True, False], "rating"),
                ("Thumbs Value", [1, 2, 3], "rating"),
                ("average_rating", [4.31, 3.9], "rating"),
            ]
        ),
    ],
)
def test_read_log_column_that_may_have_role_raises_until_answered(name, values, role):
    log = make_log(**{name: values})
    with pytest.raises(HiersqlError, match=rf"columns={{'{role}': '{name}'}}.*columns={{'{role}': ''}}"):
        read_log(log)
    assert read_log(log, {role: ""}).columns == ["user", "item"]


def test_read_log_unrelated_columns_do_not_raise():
    log = make_log(
        order_id=[1400000001, 1400000002, 1400000003, 1400000004],
        discount=[0.1, 0.2, 0.8, 0.0],
        plays=[5, 1, 4, 4],
        clicks=[1, 1, 2, 1],
        rating_count=[5, 1, 4, 4],
        time_zone=["Europe/Paris"] * 4,
        day=["Monday"] * 4,
        operating_system=["iOS 17"] * 4,
        app_version=["1.2.10"] * 4,
        review_date=[None] * 4,
    )
    assert read_log(log).columns == ["user", "item"]


@pytest.mark.costly
@pytest.mark.costly
def test_read_log_financial_rates_and_percentages_do_not_raise():
    log = make_log(
        discount_pct=[0, 10, 15, 0],
        vat_percent=[20] * 4,
        exchange_rate=[1.08] * 4,
        commission=[0.1, 0.2, 0.8, 0.0],
        shipping_days=[5, 1, 4, 4],
    )
    assert read_log(log).columns == ["user", "item"]


@pytest.mark.costly
def test_read_log_item_rating_raises_only_if_constant_per_item():
    log = make_log(item=["a", "b", "c"] * 10, product_rating=[2.0, 4.5, 5.0] * 10)
    with pytest.raises(HiersqlError, match=r"'product_rating'.* may be a rating"):
        read_log(log)
    assert read_log(log, {"rating": ""}).columns == ["user", "item"]
    assert read_log(log, {"rating": "product_rating"})["event"].count() == 10
    assert read_log(log.with_columns(item=pl.Series(["a", "b"] * 15)))["event"].count() == 10


@pytest.mark.costly
def test_read_log_time_of_day_is_joined_to_date_with_same_prefix():
    log = make_log(ship_date=["2023-02-03"], transaction_date=["1/31/2023"], transaction_time=["7:06:11"])
    assert read_log(log)["time"].to_list() == [datetime(2023, 1, 31, 7, 6, 11)]


@pytest.mark.costly
def test_read_log_null_marker_does_not_hide_float_ids():
    assert read_log(make_log(user=["12.0", "NULL", "7.0"]))["user"].to_list() == ["12", "7"]


@pytest.mark.costly
def test_read_table_rejects_implausible_times_but_not_scheduled_ones():
    scheduled_time = datetime.now(UTC).replace(tzinfo=None) + timedelta(days=30)
    sends = make_log(time=[scheduled_time, datetime(9999, 12, 31), datetime(1970, 1, 1)])
    with pytest.raises(HiersqlError, match=r"2 rows.*is in the future.*is a placeholder"):
        read_table(sends, ("user", "time"), ("item",))
    rows = read_table(sends, ("user", "time"), ("item",), options=ReadOptions(skip_bad_rows=True))
    assert rows["time"].to_list() == [scheduled_time]


def test_read_log_two_certain_times_raise():
    with pytest.raises(HiersqlError, match=r"'added_at'.* or 'read_at'.*'time': 'NAME'"):
        read_log(make_log(added_at=["2024-01-01"], read_at=["2024-02-01"]))


@pytest.mark.costly
def test_append_reuses_inferred_and_disabled_columns(warehouse):
    warehouse.load(make_log(view_pct=[2, 100, 80], zeitpunkt=["2024-01-31"] * 3), columns={"time": ""})
    warehouse.load(make_log(view_pct=[1], zeitpunkt=["2024-02-01"]), append=True)
    assert warehouse.sql("SELECT portion, time FROM interactions ORDER BY ALL").rows() == [
        (portion, None) for portion in (0.01, 0.02, 0.8, 1)
    ]


@pytest.mark.parametrize(
    ("watched", "duration"),
    [
        ([f"00:00:{second}" for second in range(10, 40)] + ["00:01:00"], 45),
        *mark_costly([([*range(10, 40), *range(60, 1500, 60)], 45)]),
    ],
)
def test_read_log_short_views_do_not_hide_duration_in_minutes(watched, duration):
    log = make_log(watch_time=watched, duration=[duration] * len(watched))
    with pytest.raises(HiersqlError, match="portion_scale"):
        read_log(log)
    assert read_log(log, portion_scale=60)["portion"][30] == pytest.approx(1 / 45)


def test_read_log_verbose_times_and_zones_are_converted_to_utc():
    texts = [
        "2022-06-24 21:20:11 +0000 UTC",
        "2022-06-25 01:20:11.000 +0400 +04",
        "Fri Jun 24 14:20:11 -0700 2022",
        "Fri Jun 24 21:20:11 2022",
        "Fri Jun 24 14:20:11 PDT 2022",
        "Fri Jun 24 2022 23:20:11 GMT+0200 (Central European Summer Time)",
        "Fri, 24 Jun 2022 21:20:11 GMT",
        "2022-06-24T23:20:11+02:00[Europe/Paris]",
        "2022-06-24 22:20:11 BST",
        "06/24/2022 5:20:11 PM EDT",
        "2022-06-24 15:20:11 CST",
    ]
    assert read_log(make_log(time=texts))["time"].to_list() == [datetime(2022, 6, 24, 21, 20, 11)] * len(
        texts
    )


@pytest.mark.costly
def test_read_log_zone_pattern_reads_only_unambiguous_zones():
    texts = ["13:00 BST", "14:00 CEST", "05:00 PDT", "12:00 UTC", "14:00 Europe/Paris"]
    log = make_log(time=[f"01|07|2024 {text}" for text in texts])
    assert read_log(log, time_format="%d|%m|%Y %H:%M %Z")["time"].to_list() == [datetime(2024, 7, 1, 12)] * 5
    log = make_log(time=["2024-07-01 13:00 +0100 BST"])
    assert read_log(log, time_format="%Y-%m-%d %H:%M %z %Z")["time"].item() == datetime(2024, 7, 1, 12)
    for zone in ("IST", "CST"):
        for time_format in (None, "%Y-%m-%d %H:%M %Z"):
            with pytest.raises(HiersqlError, match=r"(?s)unreadable time.*time_format"):
                read_log(make_log(time=[f"2024-07-01 12:00 {zone}"]), time_format=time_format)


def test_read_log_future_times_and_placeholder_dates_are_bad_rows():
    now = datetime.now(UTC).replace(tzinfo=None)
    valid_times = [datetime(1925, 3, 1), datetime(2000, 1, 1), now + timedelta(hours=14)]
    invalid_times = [
        now + timedelta(days=30),
        datetime(9999, 12, 31),
        datetime(1970, 1, 1),
        datetime(1969, 12, 31, 19),
        datetime(1900, 1, 1),
        datetime(1899, 12, 30),
        datetime(1753, 1, 1),
        datetime(1, 1, 1),
    ]
    log = make_log(time=valid_times + invalid_times)
    with pytest.raises(HiersqlError, match=r"8 rows.*is in the future.*is a placeholder"):
        read_log(log)
    assert read_log(log, skip_bad_rows=True)["time"].to_list() == valid_times


@pytest.mark.costly
def test_read_log_times_of_january_1970_need_explicit_unit():
    with pytest.raises(HiersqlError, match="is a placeholder"):
        read_log(make_log(time=pl.Series([1_700_000_000]).cast(pl.Datetime("ms"))))
    times = read_log(make_log(time=[0, 3]), time_format="days")["time"]
    assert times.to_list() == [datetime(1970, 1, 1), datetime(1970, 1, 4)]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("pattern", "year", "is_inferred"),
    [
        ("%Y%m%d%H", 2024, True),
        ("%y%m%d%H%M", 2014, False),
        ("%y%m%d%H%M", 2024, False),
        ("%y%m%d%H%M%S", 2024, False),
        ("%d%m%Y%H%M", 2024, False),
        ("%y%m%d%H", 2014, False),
        ("%y%j", 2024, False),
    ],
)
def test_read_log_digit_dates_are_never_read_as_epochs(pattern, year, is_inferred):
    times = [datetime(year, 3, day) for day in range(10, 25)]
    log = make_log(time=[int(time.strftime(pattern)) for time in times])
    if not is_inferred:
        with pytest.raises(HiersqlError, match="time_format"):
            read_log(log)
    assert read_log(log, time_format=None if is_inferred else pattern)["time"].to_list() == times


@pytest.mark.costly
def test_append_isolated_late_row_changes_no_other_list(warehouse, caplog):
    start = datetime(2024, 1, 1)
    rows = [(f"u{index % 4}", f"i{index % 7}", start + timedelta(days=index)) for index in range(40)]
    warehouse.load(pl.DataFrame(rows, ["user", "item", "time"], orient="row"))

    def get_scores(user):
        warehouse.train("again", "repeat", set={"half_life": 2})
        warehouse.train("recent", "popular", set={"window": 3, "recommend_seen": True})
        live = warehouse.sql(f"SELECT id, score FROM recommend('again', '{user}')")
        assert warehouse.recommend("again", user=user).select("id", "score").rows() == live.rows()
        return live.rows(), warehouse.sql(f"SELECT id, score FROM recommend('recent', '{user}')").rows()

    expected = get_scores("u1")
    warehouse.load(pl.DataFrame({"user": ["u0"], "item": ["i1"], "time": ["2026-06-01"]}), append=True)
    assert "The log ends at 2024-02-09" in caplog.text
    assert get_scores("u1") == expected
    # The ages of u0 run from the late row, so the earlier rows have decayed.
    assert get_scores("u0")[0][0] == ("i1", 1)
    assert warehouse.sql("SELECT max(time) FROM interactions").item() == datetime(2026, 6, 1)
    warehouse.load(make_log(time=["2026-06-02"] * 5), append=True)
    assert warehouse.sql("FROM _hiersql.reference_time").item() == datetime(2026, 6, 2)


def test_read_log_null_markers_are_anonymous():
    log = pl.DataFrame({"user": ["NULL", "NULL", "\\N", "None", "undefined", "7", "NA", "0"], "item": "i"})
    assert read_log(log)["user"].to_list() == ["7", "NA", "0"]
    assert read_log(log, anonymous_users=[])["user"].to_list()[:2] == ["NULL", "NULL"]


@pytest.mark.costly
@pytest.mark.parametrize(("user", "row_count"), [("Guest", 2), ("-1", 2), ("0", 40)])
def test_load_possible_placeholder_user_raises_and_answer_is_stored(
    cli, warehouse, tmp_path, user, row_count
):
    log = pl.DataFrame({"user": [user] * row_count + ["1", "2", "NULL"], "item": "i"})
    log.write_csv(path := tmp_path / "log.csv")
    assert f"--anonymous-users {user} " in cli("load", warehouse.path, "--interactions", path, status=1).err
    cli("load", warehouse.path, "--interactions", path, f"--anonymous-users={user}")
    warehouse.load(log.with_columns(item=pl.lit("j")), append=True)
    assert warehouse.sql("SELECT anonymous, loaded FROM loads").rows() == [(row_count + 1, 2)] * 2
    cli("load", warehouse.path, "--interactions", path, "--replace", "--anonymous-users", "")
    assert warehouse.sql("SELECT anonymous, loaded FROM loads").rows() == [(0, row_count + 3)]


def test_load_without_any_user_raises(warehouse):
    orders = pl.DataFrame({"Email": [None, ""], "Lineitem sku": ["M1", "C1"]})
    with pytest.raises(HiersqlError, match="the user column 'Email' is empty"):
        warehouse.load(orders)
    assert not warehouse.path.exists()


@pytest.mark.costly
@pytest.mark.parametrize("source", ["{}", "SELECT * FROM '{}'"])
def test_load_unicode_forms_of_id_are_one_id(warehouse, tmp_path, source):
    (path := tmp_path / "log.csv").write_text(f"user,item\n{DECOMPOSED},{DECOMPOSED}\n", encoding="utf-8")
    warehouse.load(
        source.format(path), pl.DataFrame({"item": [COMPOSED]}), pl.DataFrame({"user": [COMPOSED]})
    )
    assert warehouse.sql("SELECT item_id, user_id FROM items, users").rows() == [(COMPOSED, COMPOSED)]


@pytest.mark.costly
def test_append_user_id_keeps_stored_unicode_form(warehouse):
    warehouse.load(pl.DataFrame({"user": [DECOMPOSED], "item": ["1"]}))
    warehouse.load(pl.DataFrame({"user": [COMPOSED], "item": ["2"]}), append=True)
    assert warehouse.sql("SELECT user_id FROM interactions").rows() == [(DECOMPOSED,)] * 2


def test_load_review_headline_is_no_label(warehouse, caplog):
    with caplog.at_level(logging.INFO, "hiersql"):
        warehouse.load(make_log(rating=[1.0], title=["Broke in a week"]))
    assert "not used: title" in caplog.text
    assert warehouse.sql("SELECT label FROM items").item() is None


@pytest.mark.costly
def test_read_log_title_beside_ratings_is_label_only_if_consistent_or_explicit():
    assert "label" in read_log(make_log(rating=[1, 5], title=["Heat", "Heat"])).columns
    reviews = make_log(rating=[1, 5], title=["Awful", "Great"])
    assert "label" not in read_log(reviews).columns
    assert "label" in read_log(reviews, {"label": "title"}).columns


def test_read_log_iso_times_of_each_length_are_converted_to_utc():
    suffixes = ["", "Z", "+00", "+02", ".250Z", "+00:00", "+00:30", ".250000"]
    shifts = [0, 0, 0, -7200, 0.25, 0, -1800, 0.25]
    rows = read_log(make_log(time=[f"2024-01-31T10:15:20{suffix}" for suffix in suffixes]))
    expected = [datetime(2024, 1, 31, 10, 15, 20) + timedelta(seconds=shift) for shift in shifts]
    assert rows["time"].to_list() == expected


def test_read_log_times_of_day_after_short_date_are_exact():
    expected = {
        "9:05": (31, 9, 5, 0),
        "21:05:07": (31, 21, 5, 7),
        "12:30 AM": (31, 0, 30, 0),
        "12:30:07 PM": (31, 12, 30, 7),
        "9:05 pm": (31, 21, 5, 0),
        "09:05+02": (31, 7, 5, 0),
        "1:05 +0200": (30, 23, 5, 0),
    }
    rows = read_log(make_log(time=[f"1/31/2024 {text}" for text in expected]))
    assert rows["time"].to_list() == [datetime(2024, 1, *parts) for parts in expected.values()]
