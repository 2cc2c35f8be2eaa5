"""Type tags, custom scorers and per-user fields in the stored tree."""

import gc
import json
import pkgutil
import subprocess
import sys
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from importlib import import_module
from inspect import isabstract

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.full_warehouse import USERS, generate_interactions

import hiersql
from hiersql import HiersqlError
from hiersql.models import type_tags
from hiersql.models.ensembles import boosting, classifier
from hiersql.models.type_tags import TYPE_TAGS, get_generic_scorer_class, get_scorer_class, get_type_tag
from hiersql.serving.repository import load_recommender
from hiersql.serving.serialization import decode_value, encode_scorer

FACTORS = "title_vectors user_keys:keys user_vectors:rows"
ENSEMBLE = "training_end live_member_index scores_unknown_users"
# Files hold these names. A change needs a new version in TYPE_TAGS and a migration of the stored trees.
STORED_FIELDS = {
    "popularity": (1, "user_counts"),
    "demographic": (1, "bin_edges group_labels:rows group_counts:rows sole_user_keys:keys"),
    "repeat": (1, "half_life"),
    "user_knn": (1, "ratings:rows user_keys:keys k weighting shrink half_life"),
    "weight_matrix": (1, "weights half_life"),
    "association": (1, "weights half_life pair_counts basket_counts total_count"),
    "markov": (
        1,
        "priors edge_indptr edge_titles edge_weights memberships segment_keys segment_shares segment_count "
        "is_ordered decay walk_weight repeat_weight repeat_count_weight repeat_age_weight",
    ),
    "svd": (1, FACTORS),
    "funk_svd": (1, f"{FACTORS} gram_eigenvalues negative_sampling_rate regularization"),
    "als": (1, f"{FACTORS} gram_eigenvalues alpha regularization"),
    "word2vec": (1, f"{FACTORS} recent"),
    "next_item": (1, f"{FACTORS} word_vectors weights biases"),
    "sasrec": (1, f"{FACTORS} weights"),
    "selector": (
        1,
        "members best_member_index user_keys:keys user_ndcgs:rows is_validation_user:rows feature_encoder "
        f"title_user_counts classifier_text feature_names validation_ndcg is_classifier_enabled {ENSEMBLE}",
    ),
    "user_feature_encoder": (
        1,
        "title_factors log_popularity period_microseconds numeric_columns categories_by_column",
    ),
    "blend": (1, f"candidate_generator reranker best_member_index {ENSEMBLE}"),
    "single_member": (1, f"members {ENSEMBLE}"),
    "candidate_generator": (
        1,
        "members feature_extractors recommend_seen candidate_count source_weights is_available skipped_groups",
    ),
    "popularity_features": (1, "title_features candidate_scores"),
    "user_history_features": (1, "period_microseconds"),
    "cooccurrence_features": (
        1,
        "title_similarities title_user_counts recency_weights:rows history_lengths:rows user_keys:keys "
        "period_microseconds",
    ),
    "low_rank_features": (1, "inverse_popularity projection title_factors title_totals"),
    "transition_features": (1, "transition_probabilities"),
    "transition_graph_features": (1, "embeddings positions"),
    "transition_path_features": (1, "forward_counts backward_counts"),
    "graph_filter_features": (1, "inverse_popularity title_factors"),
    "sibling_features": (1, "similarities period_microseconds"),
    "hierarchy_features": (
        1,
        "title_segment_matrices title_features segment_title_weights period_microseconds",
    ),
    "cold_start_candidates": (1, "title_segment_matrices segment_title_weights period_microseconds"),
}


@pytest.fixture(scope="module")
def trained_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("scorers") / "w.duckdb")
    towns = ["Zwq#8xK" if user_id == "viewer-07" else "Brno" for user_id in USERS]
    warehouse.load(
        generate_interactions(400, 0, 50, seed=0), users=pl.DataFrame({"user": USERS, "town": towns})
    )
    warehouse.train("svd", "svd", set={"factors": 4})
    return warehouse


@pytest.fixture
def warehouse(trained_warehouse, tmp_path):
    return copy_warehouse(trained_warehouse, tmp_path)


def load_scorer(warehouse, name):
    with warehouse.store.read() as db:
        return load_recommender(db, name).trained.scorer


def make_model(fit_scorer):
    class CustomModel(hiersql.Model):
        name = "custom"

        def fit(self, data, seed):
            return fit_scorer(data)

    return CustomModel()


def score_by_title_order(self, data):
    scores = np.arange(1.0, len(data.title_keys) + 1)
    return hiersql.Dense(lambda start, stop: np.tile(scores, (stop - start, 1)))


def make_scorer_class(name, class_fields):
    return make_dataclass(
        name, class_fields, bases=(hiersql.Fitted,), namespace={"scores": score_by_title_order}, frozen=True
    )


def round_trip(scorer, edit_tree):
    arrays = []
    tree = json.loads(json.dumps(encode_scorer(scorer, arrays)))
    edit_tree(tree)
    return decode_value(tree, dict(enumerate(arrays)))


def test_type_tags_keep_versions_and_stored_field_names():
    def describe_field(stored_field):
        return ":".join(filter(None, [stored_field.name, stored_field.metadata.get("per_user")]))

    actual = {
        tag: (entry.version, {describe_field(item) for item in fields(get_scorer_class(tag, entry.version))})
        for tag, entry in TYPE_TAGS.items()
    }
    assert actual == {tag: (version, set(names.split())) for tag, (version, names) in STORED_FIELDS.items()}


def test_type_tags_cover_every_built_in_scorer():
    modules = [
        import_module(module_info.name)
        for module_info in pkgutil.walk_packages(hiersql.models.__path__, "hiersql.models.")
        if "gensim" not in module_info.name and ".transformer." not in module_info.name
    ]
    scorer_classes = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, hiersql.Fitted)
        and is_dataclass(value)
        and not isabstract(value)
        # It only loads custom scorers, and is never stored.
        and value is not get_generic_scorer_class("vectors")
    }
    assert sorted(map(get_type_tag, scorer_classes)) == sorted(TYPE_TAGS)


def test_get_scorer_class_imports_only_its_module():
    code = (
        "import sys; from hiersql.models.type_tags import get_scorer_class; get_scorer_class('repeat', 1); "
        "print(*(f'hiersql.models.{name}' in sys.modules "
        "for name in ('baselines.repeat', 'factorization.als', 'ensembles.blend')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "True",
        "False",
        "False",
    ]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"tag": "svd_plus"}, "Unknown scorer type tag 'svd_plus'. Upgrade hiersql"),
        ({"version": 2}, "'svd' has version 2, and this hiersql reads version 1. Upgrade hiersql"),
        ({"version": 0}, "'svd' has version 0, and this hiersql reads version 1. Train"),
        ({"fields": {"bias": 1}}, "'svd' and the class SVDScorer differ in the fields bias"),
        ({"tag": "als"}, "differ in the fields alpha, gram_eigenvalues, regularization"),
    ],
)
def test_recommend_with_unreadable_scorer_raises(warehouse, patch, message):
    update = "UPDATE _hiersql.recommenders SET fields = json_merge_patch(fields, $patch)"
    warehouse.sql(update, write=True, patch=json.dumps(patch))
    with pytest.raises(HiersqlError, match=message):
        warehouse.recommend("svd", user="viewer-01")


def test_decode_built_in_without_optional_field_raises():
    with pytest.raises(HiersqlError, match="differ in the fields half_life"):
        round_trip(hiersql.WeightMatrix(None, 7.0), lambda tree: tree["fields"].pop("half_life"))


def test_decode_nested_unknown_tag_raises():
    outer = make_scorer_class("Outer", ["inner"])({"first": [hiersql.WeightMatrix(None)]})
    with pytest.raises(HiersqlError, match="Unknown scorer type tag 'other'"):
        round_trip(outer, lambda tree: tree["fields"]["inner"]["dict"][0][1][0].update(tag="other"))


def test_encode_built_in_without_tag_raises(monkeypatch):
    monkeypatch.delitem(type_tags.TYPE_TAGS, "weight_matrix")
    with pytest.raises(HiersqlError, match="WeightMatrix has no entry in TYPE_TAGS"):
        encode_scorer(hiersql.WeightMatrix(None), [])


def test_decode_custom_scorer_tolerates_dropped_and_optional_fields():
    scorer_class = make_scorer_class("Evolving", ["required", ("optional", int, 5)])
    decoded = round_trip(scorer_class(1, 2), lambda tree: tree.update(fields={"required": 1, "dropped": 3}))
    assert decoded == scorer_class(1, 5)
    with pytest.raises(HiersqlError, match="differ in the fields required"):
        round_trip(scorer_class(1, 2), lambda tree: tree["fields"].pop("required"))


def test_decode_subclass_of_built_in_keeps_its_class():
    @dataclass(frozen=True)
    class WeightMatrix(hiersql.WeightMatrix):
        pass

    assert type(round_trip(WeightMatrix(None), lambda tree: None)) is WeightMatrix
    assert type(round_trip(hiersql.WeightMatrix(None), lambda tree: None)) is hiersql.WeightMatrix


@pytest.mark.parametrize("class_name", ["SVDScorer", "Confident"])
def test_custom_factors_named_like_built_in_use_own_class_then_generic_scorer(warehouse, class_name):
    namespace = {"fold_in": lambda self, data: data.ratings.power(3) @ self.title_vectors}
    classes = [make_dataclass(class_name, [], bases=(hiersql.Factors,), namespace=namespace, frozen=True)]
    title_vectors = load_scorer(warehouse, "svd").title_vectors
    warehouse.train("custom", make_model(lambda data: classes[0](title_vectors).with_users(data)))
    assert type(load_scorer(warehouse, "custom")) is classes[0]
    expected = warehouse.recommend("custom", user="viewer-01")
    assert not expected["score"].equals(warehouse.recommend("svd", user="viewer-01")["score"])
    classes.clear()
    gc.collect()
    assert type(load_scorer(warehouse, "custom")).__name__ == "StoredFactors"
    assert warehouse.recommend("custom", user="viewer-01").equals(expected)


def test_custom_dense_named_like_built_in_is_served_from_candidates_without_its_class(warehouse):
    warehouse.train("custom", make_model(lambda data: make_scorer_class("SVDScorer", [])()))
    expected = warehouse.sql("FROM recommend('custom', 'viewer-01')")
    gc.collect()
    assert type(load_scorer(warehouse, "custom")).__name__ == "StoredCandidates"
    assert warehouse.recommend("custom", user="viewer-01").equals(expected)


@pytest.mark.parametrize("is_declared", [True, False], ids=["metadata", "naming convention"])
def test_erase_without_custom_class_clears_its_user_rows(warehouse, is_declared):
    def define_class():
        if not is_declared:
            return make_scorer_class(
                "PerUser", ["user_keys", "ratings", "user_totals", "user_labels", "shared"]
            )
        roles = {"owners": "keys", "history": "rows", "totals": "rows", "labels": "rows"}
        declared = [(name, object, field(metadata={"per_user": role})) for name, role in roles.items()]
        return make_scorer_class("PerUser", [*declared, "shared"])

    def fit_scorer(data):
        totals = data.ratings.sum(axis=1)
        return define_class()(data.user_keys, data.ratings, totals, ["label"] * len(data), totals)

    warehouse.train("custom", make_model(fit_scorer))
    gc.collect()
    assert "PerUser" not in [subclass.__name__ for subclass in hiersql.Fitted.__subclasses__()]
    warehouse.erase("viewer-07")
    scorer_class = define_class()
    keys, history, totals, labels, shared = (
        getattr(load_scorer(warehouse, "custom"), item.name) for item in fields(scorer_class)
    )
    is_retained = keys != 0
    assert is_retained.sum() == len(keys) - 1
    assert shared.all()
    for has_content in (history.sum(axis=1) > 0, totals > 0, [label is not None for label in labels]):
        np.testing.assert_array_equal(has_content, is_retained)


@pytest.mark.parametrize(
    ("roles", "values", "message"),
    [
        (["keys", "rows"], [np.arange(3), np.ones(2)], "second has per_user='rows'.*each of the 3 keys"),
        (["keys", "rows"], [np.arange(1), {0: 1.0}], "second has per_user='rows'"),
        (["keys", "rows"], [[1], np.ones(1)], "first has per_user='keys'"),
        (["rows", "rows"], [np.ones(1), np.ones(1)], "exactly one field with per_user='keys', and has 0"),
        (["keys", "keys"], [np.arange(1), np.arange(1)], "and has 2"),
        (["keys", "row"], [np.arange(1), np.ones(1)], "declares per_user='row'"),
    ],
)
def test_encode_invalid_per_user_declaration_raises(roles, values, message):
    declared = [
        (name, object, field(metadata={"per_user": role}))
        for name, role in zip(["first", "second"], roles, strict=True)
    ]
    with pytest.raises(HiersqlError, match=message):
        encode_scorer(make_scorer_class("Invalid", declared)(*values), [])


def test_erase_clears_demographic_group_of_one_user(warehouse):
    warehouse.train("towns", "demographic", set={"columns": "town", "min_users": 1})
    before, expected = load_scorer(warehouse, "towns"), warehouse.recommend("towns", user="viewer-01")
    assert "Zwq#8xK" in before.group_labels[2] and before.group_counts[[2]].nnz
    warehouse.erase("viewer-07")
    after = load_scorer(warehouse, "towns")
    assert after.group_labels == [*before.group_labels[:2], None] and not after.group_counts[[2]].nnz
    assert b"Zwq#8xK" not in warehouse.path.read_bytes()
    assert warehouse.recommend("towns", user="viewer-01").equals(expected)


def test_selector_classifier_omits_extreme_feature_values():
    salaries = np.append(np.arange(99.0), 987654)[:, None]
    ndcgs = np.eye(2)[(salaries[:, 0] > 50).astype(int)]
    lightgbm_params = boosting.build_lightgbm_params(
        {"objective": "multiclass", "num_class": 2, "num_iterations": 3}, 0, 100
    )
    classifier_text = classifier.fit_classifier(salaries, ndcgs, lightgbm_params)
    assert "987654" not in classifier_text
    assert boosting.predict_booster(classifier_text, np.array([[0.0], [90.0]])).argmax(axis=1).tolist() == [
        0,
        1,
    ]
