"""repeat and demographic, on datasets small enough to state the expected scores."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.event_data import START, compute_dense_scores, load_event_data

from hiersql import HiersqlError, NotFoundError
from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models.baselines.demographic import Demographic
from hiersql.models.baselines.repeat import Repeat

PURCHASES = [("u", "a", 0), ("u", "a", 10), ("u", "b", 20), ("v", "c", 30)]


def test_repeat_without_cutoff_decays_from_latest_interaction(tmp_path):
    data = load_event_data(tmp_path, PURCHASES)
    trained = Repeat(half_life=10).train(data, 0)
    np.testing.assert_allclose(
        compute_dense_scores(trained.scorer, data), [[1 / 8 + 1 / 4, 1 / 2, 0], [0, 0, 1]]
    )
    assert trained.rank_titles(data, 3).title_indices.tolist() == [[1, 0, -1], [2, -1, -1]]


def test_repeat_with_cutoff_decays_from_cutoff(tmp_path):
    data = load_event_data(tmp_path, PURCHASES, before=START + timedelta(days=20))
    np.testing.assert_allclose(
        compute_dense_scores(Repeat(half_life=10).fit(data, 0), data), [[1 / 4 + 1 / 2], [0]]
    )


@pytest.fixture(scope="module")
def demographic_data(tmp_path_factory):
    """User n has age n. Each user has `bread`, `new` or `old` by age, and `f` or `m` by sex. u41 has no user row."""
    users = pl.DataFrame(
        {
            "user_id": [f"u{n:02}" for n in range(41)],
            "Age": range(41),
            "born": [date(2000 - n, 1, 1) for n in range(41)],
            "gender": ["fm"[n % 2] for n in range(40)] + ["x"],
            "shoe": ["AB"[n // 2 % 2] for n in range(41)],
        }
    )
    rows = [
        (f"u{n:02}", item) for n in range(42) for item in ("bread", "new" if n <= 20 else "old", "fm"[n % 2])
    ]
    return load_event_data(tmp_path_factory.mktemp("demographic_data"), rows, users)


GLOBAL_COUNTS = [42, 21, 21, 21, 21]  # bread, f, m, new, old


def test_demographic_default_columns_group_by_sex_and_binned_age(demographic_data):
    scores = compute_dense_scores(
        Demographic(bands=2, min_users=5).fit(demographic_data, 0), demographic_data
    )
    assert scores[0].tolist() == [11, 11, 0, 11, 0]
    assert scores[39].tolist() == [10, 0, 10, 0, 10]


def test_demographic_small_group_or_missing_user_row_gets_global_counts(demographic_data):
    scores = compute_dense_scores(
        Demographic(bands=2, min_users=5).fit(demographic_data, 0), demographic_data
    )
    assert scores[40:].tolist() == [GLOBAL_COUNTS, GLOBAL_COUNTS]


def test_demographic_explicit_date_column_is_binned(demographic_data):
    scores = compute_dense_scores(
        Demographic(columns="born+shoe", bands=2, min_users=5).fit(demographic_data, 0), demographic_data
    )
    assert scores[2].tolist() == [10, 5, 5, 10, 0]


def test_demographic_user_outside_training_gets_group_counts(demographic_data):
    scorer = Demographic(columns=["gender"], min_users=5).fit(demographic_data.slice_rows(0, 20), 0)
    batch = LeaveOneOutBatch(demographic_data.slice_rows(30, 32), 2, 4)
    assert scorer.score_leave_one_out(batch).to_dense(0, 2).tolist() == [
        [10, 10, 0, 10, 0],
        [10, 0, 10, 10, 0],
    ]


def test_demographic_without_sex_or_age_uses_low_cardinality_columns(tmp_path):
    users = pl.DataFrame([{"user_id": f"u{n}", "page": f"p{n}", "plan": "AB"[n % 2]} for n in range(20)])
    data = load_event_data(tmp_path, [(f"u{n}", "ab"[n % 2]) for n in range(20)], users)
    assert compute_dense_scores(Demographic(min_users=5).fit(data, 0), data)[:2].tolist() == [
        [10, 0],
        [0, 10],
    ]


def test_demographic_unknown_column_raises_with_suggestion(demographic_data):
    with pytest.raises(NotFoundError, match="Did you mean 'gender'"):
        Demographic(columns="gendre").fit(demographic_data, 0)


@pytest.mark.parametrize(("model", "message"), [(Demographic(), "users='FILE'"), (Repeat(), "time column")])
def test_fit_missing_user_columns_or_times_raises(tmp_path, model, message):
    with pytest.raises(HiersqlError, match=message):
        model.fit(load_event_data(tmp_path, [("u", "a")]), 0)
