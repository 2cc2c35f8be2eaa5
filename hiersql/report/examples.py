"""Example users' histories and recommendations."""

from typing import Any

from hiersql.db.session import StatementError
from hiersql.report.queries import ReportQueries
from hiersql.utils.logging import logger


def build_examples(queries: ReportQueries, user_ids: bool) -> list[dict[str, Any]]:
    if queries.fetch_frame("report_data/summarize_interactions")["is_external"].item():
        queries.pop_sql()
        return []
    examples = []
    for recommender in queries.fetch_frame("report_summary/list_example_recommenders").to_dicts():
        try:
            users = [
                _build_example(queries, recommender, user) | {"name": f"{name}: {user}" if user_ids else name}
                for user, name in queries.fetch_frame("report_summary/list_example_users").iter_rows()
            ]
        except StatementError as error:
            # A rule's table or a target may be gone, which must not fail the rest of the report.
            logger.warning(
                f"The report omits the examples of {recommender['recommender']!r}, which failed: {error}"
            )
            queries.pop_sql()
            continue
        examples.append(recommender | {"users": users, "sql": queries.pop_sql()})
    queries.pop_sql()
    return examples


def _build_example(queries: ReportQueries, recommender: dict[str, Any], user: str) -> dict[str, Any]:
    rating_params = {name: recommender[name] for name in ("target", "mixed", "min_portion")}
    history = queries.fetch_frame("report_summary/read_example_history", user=user, **rating_params)
    recommendations = queries.fetch_frame(
        "report_summary/read_example_recommendations", recommender=recommender["recommender"], user=user
    ).to_dicts()
    return {
        "history": history["label"].to_list(),
        "title_count": history["title_count"].max() or 0,
        "recommendations": [
            title | {"reason": _get_explanation(queries, recommender, user, title)}
            for title in recommendations
        ],
    }


def _get_explanation(
    queries: ReportQueries, recommender: dict[str, Any], user: str, title: dict[str, Any]
) -> str:
    if title["source"] == "popular":
        return "popular"
    if not recommender["has_reasons"]:
        return ""
    params = {
        "recommender": recommender["recommender"],
        "user": user,
        "kind": title["kind"],
        "title": title["id"],
    }
    explanation = queries.fetch_frame("report_summary/read_example_explanation", **params)
    for kind, id, label in explanation.iter_rows():
        return "seen before" if (kind, id) == (title["kind"], title["id"]) else f"because of {label}"
    return ""
