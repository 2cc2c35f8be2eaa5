"""The throughput of `hiersql serve` against an empty route, and its behavior across publishes under load.

    python benchmarks/http_server.py throughput reference.duckdb [--seconds 5]
    python benchmarks/http_server.py publishes demo.duckdb [--publishes 100] [--changed-share 0.01]

`benchmarks/warehouses.py` builds the warehouses. This trains the recommender `http` in them, with item_knn, and
`publishes` appends an interaction for --changed-share of the users before each publish, so give it a copy. The server
is one worker on loopback, with an added route /empty. Every request is for another user, over keep-alive connections.
"""

import argparse
import json
import multiprocessing
import selectors
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from urllib.parse import quote

import psutil

import hiersql

NAME = "http"
SPAWN = multiprocessing.get_context("spawn")
RELOAD_TIMEOUT_SECONDS = 60
# Some users repeat their last item after the end of the log.
APPENDED_ROWS = """
SELECT user_id, arg_max(item_id, time) AS item_id, 1.0::DOUBLE AS portion, $time AS time
FROM interactions
WHERE user_id IN (SELECT user_id FROM users WHERE hash(user_id, $time) % 1000000 < 1e6 * $share)
GROUP BY user_id
"""


@dataclass
class LoadResult:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    failure_count: int = 0
    # By the JSON of `published_at`, the time.time() of the first response from that copy.
    first_response_times: dict[bytes, float] = field(default_factory=dict)


def run_worker(path: Path, listener: socket.socket) -> None:
    import uvicorn

    from hiersql.server.app import create_app
    from hiersql.server.runner import UVICORN_OPTIONS

    app = create_app(path, [NAME])

    @app.get("/empty")
    async def get_nothing() -> None:
        pass

    # Routes are matched in order.
    app.router.routes.insert(0, app.router.routes.pop())
    config = uvicorn.Config(app, **UVICORN_OPTIONS | {"log_config": None})
    uvicorn.Server(config).run([listener])


@contextmanager
def start_server(path: Path) -> Iterator[tuple[tuple[str, int], psutil.Process]]:
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        worker = SPAWN.Process(target=run_worker, args=(path, listener))
        worker.start()
        address = listener.getsockname()
    try:
        generate_load(address, ["/health"], 1, lambda result: bool(result.latencies))
        yield address, psutil.Process(worker.pid)
    finally:
        worker.terminate()
        worker.join()


def generate_load(
    address: tuple[str, int], urls: list[str], connection_count: int, is_done: Callable[[LoadResult], bool]
) -> LoadResult:
    """Each connection sends its next request on receiving a response. A lost connection raises."""
    requests = cycle([f"GET {url} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() for url in urls])
    result, selector = LoadResult(), selectors.DefaultSelector()
    start_time = time.perf_counter()
    for _ in range(connection_count):
        connection = socket.create_connection(address)
        selector.register(connection, selectors.EVENT_READ, [time.perf_counter(), b""])
        connection.sendall(next(requests))
    while not is_done(result):
        for key, _ in selector.select():
            if not (chunk := key.fileobj.recv(65536)):
                raise ConnectionError("The server closed a connection.")
            key.data[1] += chunk
            head, _, body = key.data[1].partition(b"\r\n\r\n")
            if not body or len(body) < int(head.partition(b"content-length: ")[2].partition(b"\r")[0]):
                continue
            now = time.perf_counter()
            result.latencies.append(now - key.data[0])
            result.failure_count += not head.startswith(b"HTTP/1.1 200") or body.endswith(b'"rows":[]}')
            result.first_response_times.setdefault(body[16:50].partition(b",")[0], time.time())
            key.data[:] = now, b""
            key.fileobj.sendall(next(requests))
        result.seconds = time.perf_counter() - start_time
    for key in list(selector.get_map().values()):
        key.fileobj.close()
    return result


def measure_throughput(path: Path, urls: list[str], arguments: argparse.Namespace) -> None:
    print(
        "| connections | route | requests/s | of the empty route | server CPU, µs | median, ms | 99th percentile |"
    )
    print("| --- " * 7 + "|")
    with start_server(path) as (address, worker):
        for connection_count in (1, 32):
            rates = []
            for route, route_urls in {"empty": ["/empty"], "recommend": urls}.items():
                cpu_seconds = sum(worker.cpu_times()[:2])
                result = generate_load(
                    address, route_urls, connection_count, lambda result: result.seconds > arguments.seconds
                )
                cpu_seconds = sum(worker.cpu_times()[:2]) - cpu_seconds
                assert not result.failure_count
                rates.append(len(result.latencies) / result.seconds)
                percentiles = statistics.quantiles(result.latencies, n=100)
                print(
                    f"| {connection_count} | {route} | {rates[-1]:,.0f} | {rates[-1] / rates[0]:.2f} | "
                    f"{1e6 * cpu_seconds / len(result.latencies):.0f} | {1e3 * percentiles[49]:.2f} | "
                    f"{1e3 * percentiles[98]:.2f} |"
                )


def publish_repeatedly(arguments: argparse.Namespace, path: Path, output_path: Path) -> None:
    """Write the `published_at` of each copy, and the time.time() at which `publish` returned."""
    warehouse, publications = hiersql.connect(arguments.warehouse), []
    latest_time = warehouse.sql("SELECT max(time) FROM interactions").item()
    for index in range(arguments.publishes):
        if arguments.changed_share:
            new_time = latest_time + timedelta(seconds=index + 1)
            warehouse.load(
                warehouse.sql(APPENDED_ROWS, time=new_time, share=arguments.changed_share), append=True
            )
        warehouse.publish(path)
        return_time = time.time()
        published_at = hiersql.connect(path).sql("FROM published_copy").item()
        publications.append((published_at.isoformat(timespec="microseconds"), return_time))
    output_path.write_text(json.dumps(publications))


def measure_publishes(path: Path, urls: list[str], arguments: argparse.Namespace) -> None:
    output_path = path.with_suffix(".json")
    publisher = SPAWN.Process(target=publish_repeatedly, args=(arguments, path, output_path))

    def is_last_copy_served(result: LoadResult) -> bool:
        if publisher.is_alive():
            return False
        published_at, return_time = json.loads(output_path.read_text())[-1]
        if time.time() > return_time + RELOAD_TIMEOUT_SECONDS:
            raise TimeoutError(f"The last copy was not served within {RELOAD_TIMEOUT_SECONDS} s.")
        return any(json.loads(text)[:26] >= published_at for text in result.first_response_times)

    with start_server(path) as (address, worker):
        initial_bytes = worker.memory_info().rss
        publisher.start()
        result = generate_load(address, urls, 8, is_last_copy_served)
        final_bytes = worker.memory_info().rss
    responses = [
        (json.loads(text), response_time) for text, response_time in result.first_response_times.items()
    ]
    # A copy that is replaced before it is loaded is served by its successor.
    delays = [
        min(response_time for served, response_time in responses if served[:26] >= published_at) - return_time
        for published_at, return_time in json.loads(output_path.read_text())
    ]
    print(
        f"{len(delays)} publishes, {len(responses) - 1} loaded; {len(result.latencies):,} requests, "
        f"{result.failure_count} failed, the slowest in {1e3 * max(result.latencies):.0f} ms\n"
        f"served after {statistics.median(delays):.2f} s in the median, and {max(delays):.2f} s at most\n"
        f"memory {initial_bytes / 1e6:.0f} MB before, {final_bytes / 1e6:.0f} MB after"
    )


def main() -> None:
    measurements = {"throughput": measure_throughput, "publishes": measure_publishes}
    parser = argparse.ArgumentParser(description="Measure the HTTP server.")
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each throughput run")
    parser.add_argument("--publishes", type=int, default=100)
    parser.add_argument(
        "--changed-share", type=float, default=0.01, help="the users appended to before a publish"
    )
    arguments = parser.parse_args()
    warehouse = hiersql.connect(arguments.warehouse)
    warehouse.train(NAME, "item_knn", "shows")
    user_ids = warehouse.sql("SELECT user_id FROM users ORDER BY md5(user_id)")["user_id"]
    urls = [f"/recommenders/{NAME}/recommend?user={quote(user_id)}" for user_id in user_ids]
    with tempfile.TemporaryDirectory() as directory:
        measurements[arguments.measurement](
            warehouse.publish(Path(directory) / "live.duckdb"), urls, arguments
        )


if __name__ == "__main__":
    main()
