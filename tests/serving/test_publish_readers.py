"""The reader recipes of docs/publishing.md, run as printed, while the copy is replaced."""

import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from fixtures.paths import REPOSITORY_ROOT
from fixtures.streaming import make_streaming_warehouse, run_sql

import hiersql

PAGE = (REPOSITORY_ROOT / "docs" / "publishing.md").read_text("utf-8")
NODE_MODULES = os.environ.get("HIERSQL_NODE_MODULES")
USER_QUERY = "SELECT count(*)::INTEGER FROM users WHERE user_id = 'u1'"

# Each program holds one connection while the test erases u1 and publishes. It then makes eight concurrent requests.
PYTHON_PROGRAM = f"""
import json
from concurrent.futures import ThreadPoolExecutor

def count_users(_):
    with connect() as connection:
        return connection.execute({USER_QUERY!r}).fetchall()[0][0]

with connect() as held_connection:
    print(len(rows), flush=True)
    input()
    with ThreadPoolExecutor(8) as executor:
        new_counts = list(executor.map(count_users, range(8)))
    held_count = held_connection.execute({USER_QUERY!r}).fetchall()[0][0]
print(json.dumps([held_count, new_counts]), flush=True)
input()
"""
NODE_PROGRAM = f"""
import {{ once }} from "node:events";

const countUsers = async (connection) => (await connection.runAndReadAll("{USER_QUERY}")).getRows()[0][0];
const counts = await withConnection(async (heldConnection) => {{
  console.log(rows.length);
  await once(process.stdin, "data");
  const newCounts = await Promise.all(Array.from({{ length: 8 }}, () => withConnection(countUsers)));
  return [await countUsers(heldConnection), newCounts];
}});
console.log(JSON.stringify(counts));
await once(process.stdin, "data");
"""


def get_recipe(language):
    (recipe,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    return recipe


@pytest.fixture(params=["python", "node"])
def reader_command(request, tmp_path):
    if request.param == "python":
        return [sys.executable, "-c", get_recipe("python") + PYTHON_PROGRAM]
    if not NODE_MODULES:
        pytest.skip(
            "Set HIERSQL_NODE_MODULES to a node_modules directory with @duckdb/node-api, as .ci/run does."
        )
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    (tmp_path / "reader.mjs").write_text(get_recipe("js") + NODE_PROGRAM)
    return ["node", "reader.mjs"]


@pytest.mark.costly
def test_reader_recipe_with_overlapping_connections_gets_new_copy(reader_command, tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    copy_path = warehouse.publish(tmp_path / "live.duckdb")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(reader_command, cwd=tmp_path, **pipes) as reader:
        assert reader.stdout.readline() == "10\n"
        warehouse.erase("u1")
        warehouse.publish(copy_path)
        print(file=reader.stdin, flush=True)
        assert json.loads(reader.stdout.readline()) == [1, [0] * 8]
        if sys.platform == "linux":
            # The previous copy, which has the erased user, is closed with its last connection.
            open_files = {str(link.readlink()) for link in Path(f"/proc/{reader.pid}/fd").iterdir()}
            assert {name for name in open_files if "live.duckdb" in name} == {str(copy_path)}
        reader.communicate("\n")
    assert reader.returncode == 0


def test_published_copy_view_has_utc_time_only_in_a_copy(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    start_time = datetime.now(UTC)
    copy = hiersql.connect(warehouse.publish(tmp_path / "live.duckdb"))
    assert start_time <= run_sql(copy, "FROM published_copy").item().replace(tzinfo=UTC) <= datetime.now(UTC)
    assert run_sql(warehouse, "FROM published_copy").is_empty()
