"""Format 1 to 2: type tags, standard field names, new fields and declared per-user fields in the stored scorers.

The names here are frozen. They describe the two formats, and do not follow later renames of classes or fields.
"""

import json
import re
from datetime import datetime, timedelta
from typing import Any

from hiersql.db.session import Session
from hiersql.utils.errors import HiersqlError

_PERIOD = {"period": "period_microseconds"}
_SEGMENTS = {"levels": "title_segment_matrices", "offers": "segment_title_weights"} | _PERIOD
_ENSEMBLE_TAGS = ("blend", "single_member", "selector")
_LIVE_TAGS = ("weight_matrix", "user_knn")

# By class name in format 1: the type tag, and the new names of the fields that are renamed.
FORMAT_1_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Counts": ("popularity", {"users": "user_counts"}),
    "GroupCounts": (
        "demographic",
        {"edges": "bin_edges", "groups": "group_labels", "counts": "group_counts"},
    ),
    "DecayedCounts": ("repeat", {}),
    "UserNeighbors": ("user_knn", {}),
    "WeightMatrix": ("weight_matrix", {}),
    "Projection": ("svd", {}),
    "Sampled": ("funk_svd", {"spectrum": "gram_eigenvalues", "chance": "negative_sampling_rate"}),
    "Confident": ("als", {"spectrum": "gram_eigenvalues"}),
    "NearRecent": ("word2vec", {}),
    "Network": ("next_item", {}),
    "Selection": (
        "selector",
        {
            "best": "best_member_index",
            "user_held_out": "is_validation_user",
            "profiles": "feature_encoder",
            "trees": "classifier_text",
            "features": "feature_names",
            "held_out_ndcg": "validation_ndcg",
            "chooses": "is_classifier_enabled",
        },
    ),
    "Profiles": (
        "user_feature_encoder",
        {
            "basis": "title_factors",
            "fame": "log_popularity",
            "numbers": "numeric_columns",
            "categories": "categories_by_column",
        }
        | _PERIOD,
    ),
    "Blended": (
        "blend",
        {"shortlist": "candidate_generator", "rankers": "reranker", "best": "best_member_index"},
    ),
    "BestMember": ("single_member", {}),
    "Shortlist": (
        "candidate_generator",
        {"evidence": "feature_extractors", "size": "candidate_count", "weights": "source_weights"},
    ),
    "Trends": ("popularity_features", {"columns": "title_features", "demand": "candidate_scores"}),
    "Habits": ("user_history_features", _PERIOD),
    "Neighborhood": (
        "cooccurrence_features",
        {
            "similar": "title_similarities",
            "title_users": "title_user_counts",
            "user_recency": "recency_weights",
            "user_titles": "history_lengths",
        }
        | _PERIOD,
    ),
    "Tastes": (
        "low_rank_features",
        {
            "rarity": "inverse_popularity",
            "basis": "projection",
            "targets": "title_factors",
            "totals": "title_totals",
        },
    ),
    "Successors": ("transition_features", {"chances": "transition_probabilities"}),
    "Ancestors": ("hierarchy_features", {"columns": "title_features"} | _SEGMENTS),
    "Arrivals": ("cold_start_candidates", _SEGMENTS),
}


def tag_scorers(db: Session) -> None:
    # Format 1 measured ages from the latest interaction, so with that as `training_end` an ensemble keeps its lists.
    latest = db.fetch_rows("datasets/get_time_span")[0]["latest"]
    training_end = None if latest is None else (latest - datetime(1970, 1, 1)) // timedelta(microseconds=1)
    for row in db.fetch_rows("database/read_scorer_trees"):
        tree = convert_tree(json.loads(row["fields"]), training_end)
        db.execute("database/write_scorer_tree", key=row["recommender_key"], fields=json.dumps(tree))


def convert_tree(tree: Any, training_end: int | None) -> Any:
    """Return the format 2 equivalent of a format 1 tree."""
    match tree:
        case {"fitted": class_name, "module": module, "fields": values}:
            node = _convert_scorer(
                class_name,
                module,
                {name: convert_tree(value, training_end) for name, value in values.items()},
            )
            if node.get("tag") in _ENSEMBLE_TAGS:
                fields = node["fields"]
                fields |= {
                    "scores_unknown_users": False,
                    "training_end": training_end,
                    "live_member_index": _find_live_member_index(fields),
                }
            return node
        case dict():
            return {key: convert_tree(value, training_end) for key, value in tree.items()}
        case list():
            return [convert_tree(value, training_end) for value in tree]
    return tree


def _find_live_member_index(fields: dict[str, Any]) -> int | None:
    """Return the best member's index if it is live, else the first live member's. Format 1 has no other ranking."""
    members = (fields["candidate_generator"]["fields"] if "candidate_generator" in fields else fields)[
        "members"
    ]
    scorers = [member["trained"][1] for member in members]
    indices = [index for index, scorer in enumerate(scorers) if scorer.get("tag") in _LIVE_TAGS]
    return min(indices, key=lambda index: index != fields.get("best_member_index"), default=None)


def _convert_scorer(class_name: str, module: str, values: dict[str, Any]) -> dict[str, Any]:
    node: dict[str, Any] = {"class": class_name, "module": module}
    new_names: dict[str, str] = {}
    if module.startswith("hiersql."):
        if class_name not in FORMAT_1_CLASSES:
            raise HiersqlError(
                f"Cannot migrate the stored scorer {module}.{class_name}: format 1 has no such class."
            )
        tag, new_names = FORMAT_1_CLASSES[class_name]
        node = {"tag": tag, "version": 1}
    fields = node["fields"] = {new_names.get(name, name): value for name, value in values.items()}
    if node.get("tag") == "demographic":
        fields |= {"group_labels": [None, *fields["group_labels"]], "sole_user_keys": None}
    if node.get("tag") == "candidate_generator":
        fields |= {"is_available": None, "skipped_groups": []}
    if node.get("tag") == "single_member":
        fields["members"] = [fields.pop("member")]
    if node.get("tag") == "selector":
        fields["title_user_counts"] = None
        # A feature's minimum and maximum are the attribute values of single users.
        fields["classifier_text"] = re.sub(
            r"(?m)(?<=^feature_infos=).*",
            lambda line: re.sub(r"\S+", "none", line[0]),
            fields["classifier_text"],
        )
    if isinstance(values.get("user_keys"), dict) and "array" in values["user_keys"]:
        row_names = [
            new_names.get(name, name)
            for name, value in values.items()
            if isinstance(value, dict)
            and name != "user_keys"
            and (name == "ratings" or name.startswith("user_"))
        ]
        node["user_state"] = {"keys": "user_keys", "rows": row_names}
    return node
