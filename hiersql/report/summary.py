"""The summary of the best model for each target."""

import json
from typing import Any

from hiersql.report import theme
from hiersql.report.queries import ReportQueries
from hiersql.utils.logging import format_count


def build_summaries(queries: ReportQueries) -> list[dict[str, Any]]:
    """Return the best run of each board, with its comparison to the baseline and the code that trains it."""
    return [
        best_run
        | _compare_to_baseline(best_run)
        | {
            "metric": theme.format_metric_name(best_run["metric"]),
            "training_code": _format_training_code(best_run),
        }
        for best_run in queries.fetch_frame("report_summary/list_best_runs").to_dicts()
    ]


def _compare_to_baseline(best_run: dict[str, Any]) -> dict[str, str]:
    baseline = best_run["baseline"]
    if baseline is None:
        return {
            "tone": "warn",
            "verdict": "No baseline was evaluated on this split. Add one with --model popular.",
        }
    if best_run["is_baseline"]:
        return {"tone": "warn", "verdict": f"This is the baseline. {_describe_competition(best_run)}"}
    if best_run["lift"] is None:
        return {
            "tone": "warn",
            "verdict": f"The baseline, {baseline}, scored 0, so the lift is undefined.",
        }
    if (best_run["lift_low"] or 0) > 0:
        return {"tone": "good", "verdict": f"Its lift over {baseline} is significant."}
    return {"tone": "warn", "verdict": f"Its lift over {baseline} is not significant."}


def _describe_competition(best_run: dict[str, Any]) -> str:
    """Return what the best run, a baseline, was compared with. Nothing is claimed about any other model."""
    if best_run["unfinished"]:
        return "The search did not compare it with every model, so a better one may exist."
    if run_count := best_run["model_run_count"]:
        return f"It matches or beats the {format_count(run_count, 'run')} of other models on this split."
    if best_run["has_tuning"]:
        return "The search chose it on validation data, and tested no other model."
    return "No other model was evaluated on this split."


def _format_training_code(best_run: dict[str, Any]) -> str | None:
    if best_run["model"] == "external":
        return None
    params = json.loads(best_run["params"])
    return f'.train("best", {best_run["model"]!r}, {best_run["target"]!r}, set={params!r})'
