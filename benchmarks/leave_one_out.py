"""`hiersql evaluate` of `user_knn` under leave-one-out, as a whole command, beside similaripy's scoring alone.

    python -m benchmarks.leave_one_out WORK_DIRECTORY [--peers PYTHON]

WORK_DIRECTORY is the `--work` of `python -m benchmarks.peers --data titles`. The command starts, reads the reference
size's 10 million views, scores its default 5,000 test users, computes the metrics and stores the run. similaripy gets
the ratings as a matrix in memory, and scores as many users of the same data, drawn by another seed.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.cases import CASES, Inputs

CASE, COMMAND_RUNS = "titles", 3


def time_peer(work_directory: Path, user_count: int) -> None:
    """Print the seconds and the recall. This runs in the peers' environment, which has no hiersql."""
    from benchmarks.peers.peer_jobs import prepare_user_knn_loo

    inputs = Inputs(work_directory / CASE, CASES[CASE]._replace(user_knn_users=user_count))
    prepare_user_knn_loo(inputs.get_warmup_inputs(), "similaripy")()
    run_job = prepare_user_knn_loo(inputs, "similaripy")
    started = time.perf_counter()
    recall = run_job().item()
    print(time.perf_counter() - started, recall)


def time_command(work_directory: Path, user_count: int, threads: int) -> tuple[float, float]:
    """Return the best seconds of the command, and its recall of all held-out titles, as the peer defines it."""
    case = CASES[CASE]
    with tempfile.TemporaryDirectory() as directory:
        path = shutil.copy(work_directory / f"{case.warehouse}.duckdb", directory)
        options = (
            f"--model user_knn --target {case.target} --test-users {user_count} --threads {threads} --rerun"
        )
        times = []
        for _ in range(COMMAND_RUNS):
            started = time.perf_counter()
            run_python(sys.executable, "-m", "hiersql", "evaluate", path, *options.split())
            times.append(time.perf_counter() - started)
        query = (
            "SELECT sum(value * title_count) / sum(title_count) FROM user_metrics "
            f"JOIN (SELECT user_id, count(*) AS title_count FROM ratings('{case.target}') GROUP BY ALL) "
            "USING (user_id) WHERE metric = 'recall' AND subset = 'all' AND run_id = (SELECT max(run_id) FROM runs)"
        )
        output = run_python(sys.executable, "-m", "hiersql", "sql", path, query, "--format", "csv")
    return min(times), float(list(csv.reader(output.splitlines()))[1][0])


def run_python(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.leave_one_out", description=__doc__.splitlines()[0]
    )
    parser.add_argument("work_directory", type=Path)
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="a Python with similaripy"
    )
    parser.add_argument("--test-users", type=int, default=5000, choices=range(1, 5001), metavar="1..5000")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--is-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.is_peer:
        time_peer(arguments.work_directory, arguments.test_users)
        return
    seconds, recall = time_command(arguments.work_directory, arguments.test_users, arguments.threads)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    output = run_python(arguments.peers, "-m", "benchmarks.leave_one_out", *sys.argv[1:], "--is-peer")
    peer_seconds, peer_recall = map(float, output.split())
    print(
        "| job | hiersql, whole command | similaripy, scoring alone | ratio | recall: hiersql / similaripy |"
    )
    print("| --- | --- | --- | --- | --- |")
    print(
        f"| `evaluate` of `user_knn`, leave-one-out, {arguments.test_users:,} users | {seconds:.2f} s "
        f"| {peer_seconds:.1f} s | {peer_seconds / seconds:.1f}x | {recall:.3f} / {peer_recall:.3f} |"
    )


if __name__ == "__main__":
    main()
