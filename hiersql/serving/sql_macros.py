"""The generated macros that serve one recommender in SQL, rendered from `sql/templates/`.

A generated macro has only the CTEs that its recommender needs, and the parameters as constants, because binding and
planning take most of a live call's time. The public macros of `sql/api/serving/` find it through
`_hiersql.get_recommender_key()`. `tests/serving/snapshots/` has rendered examples.

`sql/templates/scorers/<SqlExport.scorer_type>.sql.j2` defines some of these Jinja macros, each of which prints CTEs:

| macro | last CTE | enables |
| --- | --- | --- |
| `scores()` | `scores(title_key, raw_score)` | `recommend`, `recommend_for`, `next_items` |
| `stored_scores()`, instead | `stored_scores(title_key, raw_score)` of `state_user` | `recommend`, `next_items` |
| `contributions()` | `contributions(source_key, title_key, contribution)` | `because` |
| `similarities()` | `scores(title_key, raw_score)`, where `history` has the seed titles | `similar_to` |

The recommender's live model serves the rest. A template may also set these variables:

| variable | default | meaning |
| --- | --- | --- |
| `reads_history` | true | `scores()` reads the CTE `history`. |
| `applies_time_decay` | false | The scorer applies its field `half_life` itself, so `history` is not decayed. |
| `reads_time_gaps` | false | The scorer reads the intervals between events, as it does with `half_life`. |
| `is_ranked` | false | The stored scores have the popularity penalty, and leave out seen titles. |
| `contributions_sum_to_score` | true | `because` applies the popularity penalty to the contributions. |
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hiersql.db import Session, Sql, quote_identifier
from hiersql.models.base import Model, RatingParameters
from hiersql.serving import rule_macros

# The template and extra variables of each generated macro. Its SQL name is `_hiersql.<name>_<recommender_key>`.
_MACROS: dict[str, tuple[str, dict[str, bool]]] = {
    "recommend": ("recommend", {"is_filtered": False, "has_recent": False}),
    "recommend_filtered": ("recommend", {"is_filtered": True}),
    "recommend_for": ("recommend_for", {"is_filtered": False}),
    "recommend_for_filtered": ("recommend_for", {"is_filtered": True}),
    "item_scores": ("item_scores", {}),
    "because": ("because", {}),
    "similar_to": ("similar_to", {"is_aggregated": False, "is_filtered": False}),
    "similar_to_filtered": ("similar_to", {"is_aggregated": False, "is_filtered": True}),
    "similar_to_aggregated": ("similar_to", {"is_aggregated": True, "is_filtered": True}),
    "home_page": ("home_page", {}),
    "row_segments": ("row_segments", {}),
    "segment_row": ("segment_row", {}),
    "because_row": ("because_row", {}),
}
# What a scorer's template must define to serve a macro other than a list.
_REQUIRED_JINJA_MACROS = {
    "because": "contributions",
    "similar_to": "similarities",
    "because_row": "similarities",
}


class TemplateScorer(NamedTuple):
    key: int  # the recommender_key of its rows
    model_name: str
    scorer_type: str
    fields: Mapping[str, Any]  # its scalar fields
    beta: float


class ServingScorers(NamedTuple):
    by_precedence: Sequence[TemplateScorer]  # the recommender's own scorer, then its auxiliary ones
    live: TemplateScorer


def install_serving_macros(
    db: Session, row: Mapping[str, Any], model: Model, title_count: int, scorers: ServingScorers
) -> None:
    """Create or replace the generated macros of the recommender stored as `row`."""
    _drop_macros(db, row["recommender_key"])
    (dependencies,) = db.fetch_rows("recommenders/list_macro_dependencies", recommender=row["recommender"])
    dependencies["installed_rules"] = rule_macros.read_installed_rules(db, row["recommender_key"])
    rule_macros.install_allowed_items(db, row["recommender_key"], row["target"])
    for statement in render_serving_macros(row, model, title_count, scorers, dependencies).values():
        db.execute("serving_macros/create_macro", statement=statement)
    _update_registry(db)


def remove_serving_macros(db: Session, key: int) -> None:
    _drop_macros(db, key)
    rule_macros.remove_rules(db, key)
    _update_registry(db)


def render_serving_macros(
    row: Mapping[str, Any],
    model: Model,
    title_count: int,
    scorers: ServingScorers,
    dependencies: Mapping[str, Any],
) -> dict[str, Sql]:
    """Return the CREATE MACRO statement of each of the recommender's macros, by its name in `_MACROS`.

    `dependencies` is a row of `recommenders/list_macro_dependencies`, with `installed_rules`.
    """
    # Imported here, so that a process that only loads recommenders does not import Jinja.
    from hiersql.serving.sql_templates import render_template

    variables = {
        "key": row["recommender_key"],
        "target": row["target"],
        "title_count": title_count,
        **model.get_params(RatingParameters),
        "recommend_seen": model.recommend_seen,
        **rule_macros.get_constraint_variables(model, dependencies["installed_rules"]),
        **dependencies,
    }
    return {
        name: render_template(
            template,
            macro_name=quote_identifier(f"{name}_{row['recommender_key']}"),
            **variables,
            **_select_scorer_variables(template, scorers, variables),
            **extra_variables,
        )
        for name, (template, extra_variables) in _MACROS.items()
        if template != "item_scores" or row["target"] == "items"
    }


def supports_macro(scorer_type: str, template: str) -> bool:
    """Return whether a scorer of this type can serve the macro `template` alone."""
    from hiersql.serving.sql_templates import get_template

    return hasattr(
        get_template(f"scorers/{scorer_type}").module, _REQUIRED_JINJA_MACROS.get(template, "scores")
    )


def _select_scorer_variables(
    template: str, scorers: ServingScorers, variables: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the variables of the scorer that serves `template`, and as `stored` those of one that precedes it."""
    from hiersql.serving.sql_templates import get_template

    def make_module(scorer: TemplateScorer, is_tail: bool) -> Any:
        scorer_variables = {"key": scorer.key, "fields": scorer.fields, "is_auxiliary": scorer.key < 0}
        return get_template(f"scorers/{scorer.scorer_type}").make_module(
            {**variables, **scorer_variables, "is_tail": is_tail}
        )

    own, stored = scorers.by_precedence[0], None
    scorer = next(entry for entry in scorers.by_precedence if supports_macro(entry.scorer_type, template))
    if template == "recommend_for":
        scorer = scorers.live
    elif template not in _REQUIRED_JINJA_MACROS and scorer is not own:
        stored = {"template": make_module(own, False), "model_name": own.model_name, "beta": own.beta}
    return {
        "scorer": make_module(scorer, stored is not None),
        "model_name": scorer.model_name,
        "fields": scorer.fields,
        "beta": scorer.beta,
        "stored": stored,
    }


def _update_registry(db: Session) -> None:
    from hiersql.serving.sql_templates import render_template

    rows = db.fetch_rows("recommenders/list")
    statement = render_template(
        "registry",
        names=[row["recommender"] for row in rows],
        targets=[row["target"] for row in rows],
        keys=[row["recommender_key"] for row in rows],
        first_item_recommender_key=next(
            (row["recommender_key"] for row in rows if row["target"] == "items"), 0
        ),
    )
    db.execute("serving_macros/create_macro", statement=statement)


def _drop_macros(db: Session, key: int) -> None:
    for name in _MACROS:
        db.execute("serving_macros/drop_macro", name=quote_identifier(f"{name}_{key}"))
