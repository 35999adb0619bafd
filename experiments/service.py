"""The latency of `ns4ar serve`, and its failed requests while its run is replaced.

python -m experiments.service --run=runs/tafeng --workers=1,2

Local keep-alive clients each ask for one random user's top 10, back to back. The replacements
happen in a temporary copy of the run.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from absl import app, flags

import ns4ar_tf as ns

TIMEOUT_SECONDS = 120
_WARM_UP_REQUESTS = 100


class Service(NamedTuple):
    port: int
    pid: int


@contextmanager
def run_service(
    run: str | Path, workers: int = 1, token: str | None = None, log: IO | int = subprocess.DEVNULL
) -> Iterator[Service]:
    """Serves `run` on loopback with `workers` and any `token`. The request log goes to `log`."""
    command = [sys.executable, "-m", "ns4ar_tf", "serve", f"--run={run}", "--port=0"]
    environment = {name: value for name, value in os.environ.items() if name != "NS4AR_API_TOKEN"}
    with subprocess.Popen(
        [*command, f"--workers={workers}"],
        env=environment | ({"NS4AR_API_TOKEN": token} if token else {}),
        stdout=log,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = ""
            for line in process.stderr or ():
                output += line
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                raise RuntimeError(f"The service did not start: {output}")
            threading.Thread(
                target=sys.stderr.writelines, args=[process.stderr], daemon=True
            ).start()
            yield Service(int(address[1]), process.pid)
        finally:
            process.terminate()


def send_request(
    connection: http.client.HTTPConnection, path: str, body: Any = None, token: str | None = None
) -> tuple[int, Any]:
    """The status and the JSON of the response to a POST of `body`, or to a GET without one."""
    content = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    connection.request("GET" if body is None else "POST", path, content, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def open_connection(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS))


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition did not hold within {TIMEOUT_SECONDS} seconds.")
        time.sleep(0.05)


def run_client(port: int, users: Iterable[str]) -> list[float]:
    """The milliseconds of a request for each of `users`, or NaN if it failed. It never retries."""
    latencies_ms = []
    with open_connection(port) as connection:
        send_request(connection, "/health")
        for user in users:
            start = time.perf_counter()
            try:
                status, _ = send_request(connection, "/recommend", {"users": [user]})
            except OSError, ValueError, http.client.HTTPException:
                status = None
                connection.close()
            latencies_ms.append(1000 * (time.perf_counter() - start) if status == 200 else np.nan)
    return latencies_ms


def summarize_latencies(client_latencies_ms: Iterable[list[float]]) -> dict[str, Any]:
    latencies_ms = np.concatenate(list(client_latencies_ms))
    counts = {"requests": len(latencies_ms), "failed": int(np.isnan(latencies_ms).sum())}
    return counts | {f"p{p}_ms": float(np.nanpercentile(latencies_ms, p)) for p in (50, 90, 99)}


def draw_users(recommender: ns.Recommender, clients: int, requests: int) -> list[np.ndarray]:
    users = np.random.default_rng(0).choice(recommender.serving_model.users.ids, requests)
    return np.array_split(users, clients)


def measure_latency(
    run: str | Path, clients: int = 4, requests: int = 4000, workers: int = 1
) -> dict[str, Any]:
    """The percentiles over `requests` from `clients` concurrent clients of `run`'s `workers`."""
    client_users = draw_users(ns.Recommender.load(run), clients, requests)
    with run_service(run, workers) as service, ThreadPoolExecutor(clients) as pool:
        run_client(service.port, client_users[0][:_WARM_UP_REQUESTS])  # until every worker is up
        start = time.perf_counter()
        summary = summarize_latencies(pool.map(run_client, cycle([service.port]), client_users))
        rate = requests / (time.perf_counter() - start)
    if summary["failed"]:
        raise RuntimeError(f"{summary['failed']} of {requests} requests failed.")
    return {"clients": clients, "per_second": rate} | summary


def measure_replacements(
    run: str | Path, clients: int, replacements: int, workers: int
) -> dict[str, Any]:
    """As `measure_latency`, while the service takes up `replacements` runs, one after another."""
    recommender, is_done = ns.Recommender.load(run), threading.Event()
    client_users = [
        takewhile(lambda _: not is_done.is_set(), cycle(users))
        for users in draw_users(recommender, clients, 4000)
    ]

    def get_load_time() -> str:
        with open_connection(service.port) as connection:
            return send_request(connection, "/health")[1]["loaded"]

    def replace_run() -> None:
        load_time = get_load_time()
        recommender.save(directory, overwrite=True)
        wait_until(lambda: get_load_time() > load_time)

    with tempfile.TemporaryDirectory() as directory:
        recommender.save(directory)
        with run_service(directory, workers) as service, ThreadPoolExecutor(clients) as pool:
            results = pool.map(run_client, cycle([service.port]), client_users)
            try:
                for _ in range(replacements):
                    replace_run()
            finally:
                is_done.set()
            return {"replacements": replacements} | summarize_latencies(results)


def main(_: list[str]) -> None:
    options, run = flags.FLAGS, str(flags.FLAGS["run"].value)
    has_reranker = ns.Recommender.load(run).serving_model.pipeline.reranker is not None
    for workers in map(int, options.workers):
        result: dict[str, Any] = {"workers": workers, "reranker": has_reranker}
        result["steady"] = measure_latency(run, options.clients, options.requests, workers)
        if count := options.replacements:
            result["while_replaced"] = measure_replacements(run, options.clients, count, workers)
        print(json.dumps(result, indent=2), flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("run", None, "A run's directory.", required=True)
    flags.DEFINE_list("workers", "1", "The service's --workers. Each value is measured.")
    flags.DEFINE_integer("clients", 4, "The number of concurrent clients.", lower_bound=1)
    flags.DEFINE_integer("requests", 4000, "The requests for the latency.", lower_bound=1)
    flags.DEFINE_integer("replacements", 20, "How often to replace the run.", lower_bound=0)
    app.run(main)
