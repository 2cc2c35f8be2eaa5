"""Writes release-0.1.0/, except its programs/, from commit f6b9029 and an installation of it.

    PYTHON tests/data/record_release.py [PAGE ...]

PYTHON is a Python 3.13 environment with that commit installed. With names of pages, only their results are recorded.
Run it after adding a program. Do not run it to accept a changed result: declare that in release_changes.py.
"""

import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from examples.release_interface import list_command_options, list_python_names, list_sql_names  # noqa: E402
from examples.release_recorder import (  # noqa: E402
    RELEASE_DIRECTORY,
    get_expected_path,
    list_pages,
    prepare_inputs,
    record_page,
)
from examples.runner import CODE_BLOCK, WAREHOUSE  # noqa: E402

import hiersql  # noqa: E402
from hiersql.demo import streaming  # noqa: E402

COMMIT = "f6b9029"


def run_git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], encoding="utf-8")


def check_installed_commit() -> None:
    paths = run_git("ls-tree", "-r", "--name-only", COMMIT, "hiersql").split()
    installed = [str(Path(hiersql.__file__).parents[1] / path) for path in paths]
    expected_hashes = run_git("ls-tree", "-r", "--object-only", COMMIT, "hiersql")
    if (
        not all(Path(path).exists() for path in installed)
        or run_git("hash-object", *installed) != expected_hashes
    ):
        sys.exit(f"{hiersql.__file__} is not an installation of commit {COMMIT}.")


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def freeze_sources() -> None:
    """Copy the commit's code blocks and project files, and generate the input data."""
    for path in map(Path, run_git("ls-tree", "-r", "--name-only", COMMIT).split()):
        if path.suffix == ".md":
            blocks = CODE_BLOCK.findall(run_git("show", f"{COMMIT}:{path}"))
            if blocks:
                text = "\n".join(f"```{language}\n{code}```\n" for language, code in blocks)
                write_text(RELEASE_DIRECTORY / "docs" / path.name, text)
        elif path.suffix == ".toml" and path.name != "pyproject.toml":
            write_text(RELEASE_DIRECTORY / "projects" / path.name, run_git("show", f"{COMMIT}:{path}"))
    streaming.write(RELEASE_DIRECTORY / "inputs", users=120, films=40, series=12, views=3000)


def list_class_defaults() -> dict[str, dict]:
    """{exported parameter class: {keyword: default}}. A required keyword has the value "required"."""
    defaults = {"ReadOptions": dataclasses.asdict(hiersql.ReadOptions())}
    for name in sorted(set(hiersql.__all__) - {"Model"}):
        if fields := getattr(getattr(hiersql, name), "model_fields", None):
            defaults[name] = {
                key: "required" if each.is_required() else each.default for key, each in fields.items()
            }
    return defaults


def format_json(value, depth: int, indent: str = "") -> str:
    """JSON with a line for each key down to `depth`, and for each row of a table."""
    inner = indent + " "
    if isinstance(value, dict) and value and depth:
        lines = [
            f"{inner}{format_json(key, 0)}: {format_json(each, depth - 1, inner)}"
            for key, each in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list):
        return "[\n" + ",\n".join(sorted(json.dumps(row, separators=(",", ":")) for row in value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def main(page_names: list[str]) -> None:
    check_installed_commit()
    freeze_sources()
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = Path(temporary_directory) / "inputs"
        prepare_inputs(inputs)
        interface = {
            "commands": list_command_options(),
            "python": list_python_names(),
            "sql": list_sql_names(inputs / WAREHOUSE),
            "classes": list_class_defaults(),
        }
        write_text(RELEASE_DIRECTORY / "interface.json", format_json(interface, 2) + "\n")
        for page in list_pages():
            if page.stem in page_names or not page_names:
                print(f"Recording {page.stem}", flush=True)
                recording = record_page(page, shutil.copytree(inputs, inputs.with_name(f"page-{page.stem}")))
                write_text(get_expected_path(page), format_json(recording, 3) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
