"""Generated CSV files for the end-to-end job, shaped like a typical export and unlike the other datasets.

They are sorted by time, with long text ids, ISO 8601 times in UTC, and columns that no library uses.
"""

from pathlib import Path

import duckdb

from benchmarks.peers.cases import LogSize

# User activity and item popularity are skewed, and half of a user's items are near one point of the catalogue.
_GENERATE_SQL = """
COPY (
    WITH draws AS (
        SELECT
            row_index,
            row_index * 365 * 86400 // $row_count AS elapsed_seconds,
            floor($user_count * pow(hash('user' || row_index) / 2.0 ** 64, 1.5))::BIGINT AS user_index,
            floor($item_count * pow(hash('item' || row_index) / 2.0 ** 64, 4))::BIGINT AS item_offset,
            (hash('taste' || user_index) % $item_count * (hash('mood' || row_index) % 2))::BIGINT AS first_item_index
        FROM range($row_count) AS numbers (row_index)
    )
    SELECT
        strftime(TIMESTAMP '2024-01-01' + to_seconds(elapsed_seconds), '%Y-%m-%dT%H:%M:%SZ') AS time,
        'user-' || md5(user_index::VARCHAR)[:16] AS user_id,
        'SKU-' || upper(md5(((first_item_index + item_offset) % $item_count)::VARCHAR)[:10]) AS item_id,
        ['web', 'ios', 'android', 'tv'][1 + (hash('device' || row_index) % 4)::INTEGER] AS device,
        ['DE', 'FR', 'US', 'BR', 'JP'][1 + (hash('country' || user_index) % 5)::INTEGER] AS country,
        (1 + hash('portion' || row_index) % 100) / 100 AS portion
    FROM draws
) TO $path
"""


def write_log(path: Path, size: LogSize) -> None:
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute(_GENERATE_SQL, {"path": str(path), **size._asdict()})
