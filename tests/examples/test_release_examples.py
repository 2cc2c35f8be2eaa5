"""The documented commands, programs and names of release 0.1.0 still give that release's results.

See data/release-0.1.0/README.md. Use only the public interface here.
"""

import json
import shutil
from collections import defaultdict

import pytest
from examples.release_changes import INTENDED_CHANGES, IntendedChange
from examples.release_comparison import compare_recordings
from examples.release_interface import list_command_options, list_python_names, list_sql_names
from examples.release_recorder import (
    RELEASE_DIRECTORY,
    get_expected_path,
    list_pages,
    prepare_inputs,
    record_page,
)
from examples.runner import WAREHOUSE, find_example, parse_examples
from fixtures.paths import REPOSITORY_ROOT

import hiersql

pytestmark = pytest.mark.costly

INTERFACE = json.loads((RELEASE_DIRECTORY / "interface.json").read_text("utf-8"))
MAX_SHOWN_DIFFERENCES = 40


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    prepare_inputs(directory)
    return directory


@pytest.mark.parametrize("page", list_pages(), ids=lambda page: page.stem)
def test_release_examples_on_current_code_give_recorded_results(page, input_directory, tmp_path):
    expected = json.loads(get_expected_path(page).read_text("utf-8"))
    examples = parse_examples(page.read_text("utf-8"))
    assert list(expected) == [example.text for example in examples], (
        "Run data/record_release.py for this page."
    )
    changes = defaultdict(list)
    for change in INTENDED_CHANGES:
        if change.page == page.stem:
            changes[find_example(examples, change.example).text].append(change)
    actual = record_page(page, shutil.copytree(input_directory, tmp_path / "page"))
    if differences := compare_recordings(expected, actual, changes):
        summary = (
            f"{len(differences)} differences from release 0.1.0. Declare intended ones in release_changes.py."
        )
        pytest.fail("\n".join([summary, *differences[:MAX_SHOWN_DIFFERENCES]]), pytrace=False)


def test_intended_changes_refer_to_changelog_and_pages():
    changelog = " ".join((REPOSITORY_ROOT / "CHANGELOG.md").read_text("utf-8").split())
    page_names = {page.stem for page in list_pages()}
    assert not [
        change for change in INTENDED_CHANGES if not change.changelog or change.changelog not in changelog
    ]
    assert not [change for change in INTENDED_CHANGES if change.page not in page_names]


def find_missing_names(section: str, actual: dict[str, list[str]]) -> list[str]:
    expected = INTERFACE[section]
    return [owner for owner in expected if owner not in actual] + [
        f"{owner}: {name}"
        for owner in expected
        if owner in actual
        for name in expected[owner]
        if name not in actual[owner]
    ]


def test_help_lists_every_release_command_and_option():
    assert not find_missing_names("commands", list_command_options())


def test_python_api_keeps_release_exports_parameters_and_defaults():
    assert not [name for name in INTERFACE["python"]["hiersql"] if not hasattr(hiersql, name)]
    # A required parameter may gain a default, since every call of the release passes it.
    actual = {
        function: [*parameters, *(parameter.partition("=")[0] for parameter in parameters)]
        for function, parameters in list_python_names().items()
    }
    assert not find_missing_names("python", actual)


def test_warehouse_keeps_release_views_columns_and_macro_parameters(input_directory):
    assert not find_missing_names("sql", list_sql_names(input_directory / WAREHOUSE))


@pytest.mark.parametrize("class_name", INTERFACE["classes"])
def test_parameter_class_keeps_release_keywords_and_defaults(class_name):
    parameter_class, expected = getattr(hiersql, class_name), INTERFACE["classes"][class_name]
    required = {name: value for name, value in expected.items() if value == "required"}
    # Passing each default of the release explicitly must change nothing.
    assert parameter_class(**expected) == parameter_class(**required)


def make_recording(*rows, columns=("rank", "id", "score")):
    return {"example": {"result 1": {"columns": list(columns), "other_columns": [], "rows": list(rows)}}}


def make_change(rank, columns=None):
    return IntendedChange("entry", "page", "example", lambda row: row["rank"] == rank, columns)


@pytest.mark.parametrize(
    ("actual", "changes", "expected_message"),
    [
        (make_recording([2, "b", 0.25001], [1, "a", 0.5]), [], None),
        (
            make_recording([1, "a", 0.5, 0], [2, "b", 0.25, 0], columns=("rank", "id", "score", "new")),
            [],
            None,
        ),
        (make_recording([1, "a"], [2, "b"], columns=("rank", "id")), [], "missing column score"),
        (make_recording([2, "a", 0.5], [1, "b", 0.25]), [], "missing row"),
        (make_recording([1, "a", 0.5], [2, "b", 0.26]), [], "missing row"),
        (make_recording([1, "a", 0.5], [2, "b", 0.25], [3, "c", 0.1]), [], "unexpected row"),
        (make_recording([1, "a", 0.5], [2, "b", 0.26]), [make_change(2, ("score",))], None),
        (make_recording([1, "a", 0.5], [2, "c", 0.26]), [make_change(2, ("score",))], "missing row"),
        (make_recording([1, "a", 0.5]), [make_change(2)], None),
        (make_recording([1, "c", 0.5]), [make_change(2)], "missing row"),
        (make_recording([1, "a", 0.5], [2, "b", 0.25]), [make_change(2)], "no row differs"),
        ({"example": {}}, [], "result 1: missing"),
    ],
)
def test_compare_recordings_reports_only_undeclared_differences(actual, changes, expected_message):
    differences = compare_recordings(
        make_recording([1, "a", 0.5], [2, "b", 0.25]), actual, {"example": changes}
    )
    if expected_message is None:
        assert not differences
    else:
        assert expected_message in differences[0]
