"""Run the jobs and print a Markdown table. The exit status is 1 if a job has no peer that agrees."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.cases import CASES, GENERATED_LOGS
from benchmarks.peers.jobs import END_TO_END_JOB, HIERSQL, JOBS
from benchmarks.peers.runner import Result, Runner

COLUMNS = ("job", "data", "hiersql", "fastest peer", "ratio", "peak MB", "answers", "other peers")
DATA_NAMES = [*CASES, *GENERATED_LOGS]
MAX_SECONDS = 300.0


def compare_job(runner: Runner, name: str, case: str, skipped_peers: list[str]) -> tuple[list[str], bool]:
    """Return one table row, and whether any peer's answer agrees with hiersql's."""
    job = JOBS[name]
    peers = [peer for peer in job.peers if peer not in skipped_peers]
    end_to_end_results = runner.measure_end_to_end(case, (HIERSQL, *peers)) if name == END_TO_END_JOB else {}
    hiersql_result = end_to_end_results.get(HIERSQL) or runner.measure_job(name, case, HIERSQL, 0)
    peer_summaries: dict[str, str] = {}
    fastest: Result | None = None
    for peer in peers:
        # Stop a peer once it is clearly slower than the fastest peer so far.
        timeout = 1 + 1.25 * fastest.seconds if fastest else MAX_SECONDS
        result = end_to_end_results.get(peer) or runner.measure_job(name, case, peer, timeout)
        if result.answer is None:
            peer_summaries[peer] = f"{peer} > {result.seconds:.2g} s"
            continue
        comparison = job.compare_answers(hiersql_result.answer, result.answer)
        difference = "" if comparison.agrees else f"; differs: {comparison.evidence}"
        peer_summaries[peer] = (
            f"{peer} {result.seconds:.3g} s ({result.peak_bytes / 1e6:,.0f} MB{difference})"
        )
        if comparison.agrees and (fastest is None or result.seconds < fastest.seconds):
            fastest = result
    row = [job.title.format(CASES.get(case)), case, f"{hiersql_result.seconds:.3g} s"]
    if fastest is None:
        return [
            *row,
            "none agrees",
            "",
            f"{hiersql_result.peak_bytes / 1e6:,.0f}",
            "",
            ", ".join(peer_summaries.values()),
        ], False
    del peer_summaries[fastest.library]
    return [
        *row,
        f"{fastest.library} {fastest.seconds:.3g} s",
        f"{fastest.seconds / hiersql_result.seconds:.1f}x",
        f"{hiersql_result.peak_bytes / 1e6:,.0f}, {fastest.peak_bytes / 1e6:,.0f}",
        job.compare_answers(hiersql_result.answer, fastest.answer).evidence,
        ", ".join(peer_summaries.values()),
    ], True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers", description="Time hiersql beside its peers."
    )
    parser.add_argument("data_directory", type=Path, help="holds gowalla/ and ml-latest-small/")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--data", nargs="+", choices=DATA_NAMES, default=DATA_NAMES)
    parser.add_argument("--skip-peers", nargs="+", default=[], metavar="PEER", help="such as RecTools")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    parser.add_argument("--work", type=Path, help="keep the prepared inputs here, for later runs")
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path(".venv-peers/bin/python"),
        help="the Python that has the packages of requirements-peers.txt",
    )
    parser.add_argument(
        "--rectools",
        type=Path,
        default=Path(".venv-rectools/bin/python"),
        help="the Python that has RecTools",
    )
    arguments = parser.parse_args()
    needs_rectools = END_TO_END_JOB in arguments.jobs and "RecTools" not in arguments.skip_peers
    for option in ("peers", "rectools") if needs_rectools else ("peers",):
        if not (python := getattr(arguments, option)).exists():
            parser.error(f"There is no {python}. `make bench` creates it; or name another with --{option}.")
    for case, subdirectory in (("gowalla", "gowalla"), ("small", "ml-latest-small")):
        if case in arguments.data and not (arguments.data_directory / subdirectory).is_dir():
            parser.error(
                f"There is no {arguments.data_directory / subdirectory}. Put it there, or leave {case} out of --data."
            )
    return arguments


def main() -> int:
    arguments, all_agree = parse_arguments(), True
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.work or Path(temporary_directory)
        runner = Runner(
            arguments.data_directory,
            work_directory,
            arguments.threads,
            arguments.clock,
            arguments.peers,
            arguments.rectools,
        )
        work_directory.mkdir(parents=True, exist_ok=True)
        for row in COLUMNS, ["---"] * len(COLUMNS):
            print("|", " | ".join(row), "|")
        for job in arguments.jobs:
            for case in arguments.data:
                if case in GENERATED_LOGS and job != END_TO_END_JOB:
                    continue
                runner.prepare_case(case)
                row, agrees = compare_job(runner, job, case, arguments.skip_peers)
                print("|", " | ".join(row), "|", flush=True)
                all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.output or ''}{error}")
