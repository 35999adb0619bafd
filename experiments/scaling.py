"""Measures `ns4ar train` on logs of growing size, and each command on its run.

"1" and "10" are simulated logs with that many times Gowalla's users and items, and train for one
epoch. "globo-N" has N copies of each user of the data set `globo`, and trains with the default
settings. See docs/scaling.md.
"""

import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
from absl import app, flags
from pyarrow import csv, parquet

import ns4ar_tf as ns
from experiments import service
from experiments.measure import (
    RESULTS_DIRECTORY,
    describe_machine,
    format_markdown_table,
    get_peak_memory_gb,
    run_command,
    run_in_subprocess,
)
from ns4ar_tf.persistence import storage

LOGS = flags.DEFINE_list("logs", ["1", "10", "globo-1", "globo-34"], "The logs to measure.")
STEPS = flags.DEFINE_list("steps", ["train", "commands"], "What to measure on each.")
COMMANDS = flags.DEFINE_list("commands", None, "The commands to measure. By default, all.")
KEEP = flags.DEFINE_string("keep", None, "A directory that keeps the logs and the runs.")
_BATCH_USERS, _LATER_ROWS, _REQUESTS = 100_000, 100_000, 20


def write_simulated_log(name, path):
    size = int(name)
    frame = ns.simulate(30_000 * size, 40_000 * size, clicks_per_user=28).to_frame()
    csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), path)


def write_copied_log(copy_count, path):
    """`globo` in the order of time, with each row for `copy_count` users."""
    dataset = ns.load("globo")
    table, item_ids = dataset.table, dataset.item_ids.astype(np.int64)
    schema = pa.schema(dict.fromkeys(["user", "item", "time"], pa.int64()))
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in np.array_split(np.argsort(table.timestamps, stable=True), 3 * copy_count):
            users = table.users[rows, None] + dataset.shape[0] * np.arange(copy_count)
            items = item_ids[table.items[rows]].repeat(copy_count)
            times = np.rint(1000 * table.timestamps[rows]).astype(np.int64).repeat(copy_count)
            writer.write_table(pa.table([users.ravel(), items, times], schema=schema))


def measure_training(source, settings, run):
    """The cost of `ns4ar train` on `source`, in all and until its memory estimate."""
    from ns4ar_tf.cli.main import main as run_ns4ar
    from ns4ar_tf.training.memory import estimate_memory

    def get_cost():
        return {"cpu_seconds": time.process_time(), "peak_gb": get_peak_memory_gb()}

    def record_estimate(data, config):
        entries["read and split"] = get_cost()
        entries["estimate_gb"] = sum(estimate_memory(data, config).values()) / 1e9

    entries = {}
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        patch("ns4ar_tf.recommender.check_available_memory", record_estimate),
    ):
        options = settings | {"data": source, "out": run, "cache_dir": cache_directory}
        assert run_ns4ar(["train", *(f"--{name}={value}" for name, value in options.items())]) == 0
    entries["train"] = get_cost()
    recommender = ns.Recommender.load(run)
    model = recommender.serving_model
    return entries | {
        "rows": len(model.queries.history.table),
        "users": len(model.users),
        "items": len(model.items),
        "trained_users": model.sampled_history.n_users,
        "recall": recommender.metrics["test"]["recall@20"],
        "run_gb": sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / 1e9,
    }


def write_requests(run, directory):
    """Writes some users of `run` and a later log to `directory`. Returns a user and an item."""
    model, rng = ns.Recommender.load(run).serving_model, np.random.default_rng(0)
    users, table = rng.choice(model.users.ids, _BATCH_USERS), model.queries.history.table
    (directory / "users.txt").write_text("\n".join(users))
    rows = np.argpartition(table.timestamps, -_LATER_ROWS)[-_LATER_ROWS:]
    times = table.timestamps[rows]
    later = {  # the latest rows again, by other users
        "user": rng.choice(users, _LATER_ROWS),
        "item": model.items.ids[table.items[rows]],
        "time": times + np.ptp(times) + 1,
    }
    csv.write_csv(pa.table(later), directory / "later.csv")
    return users[0], model.items.ids[np.bincount(table.items[rows]).argmax()]


def measure_service(run, user, item):
    """The cost of starting to serve `run`, and the mean CPU time of each endpoint."""
    bodies = {
        "/recommend": {"users": [user]},
        "/similar": {"items": [item]},
        "/explain": {"user": user, "item": item},
    }
    with service.run_service(run) as server, service.open_connection(server.port) as connection:
        process = psutil.Process(server.pid)
        costs = {"serve": {"cpu_seconds": sum(process.cpu_times()[:2])}}
        for path, body in bodies.items():
            start_seconds = sum(process.cpu_times()[:2])
            for _ in range(_REQUESTS):
                status, response = service.send_request(connection, path, body)
                assert status == 200, response
            seconds = (sum(process.cpu_times()[:2]) - start_seconds) / _REQUESTS
            costs[f"POST {path}"] = {"cpu_seconds": seconds}
        costs["serve"]["peak_gb"] = process.memory_info().rss / 1e9
    return costs


def measure_commands(run):
    """Yields the name and the cost of each command on `run`."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        user, item = run_in_subprocess(write_requests, run, directory)
        later, out = f"--data={directory}/later.csv", f"--out={directory}/out"
        commands = {
            "recommend one user": ["recommend", f"--users={user}"],
            "recommend in a batch": ["recommend", f"--users_file={directory}/users.txt"],
            "recommend-users": ["recommend-users", f"--items={item}"],
            "similar": ["similar", f"--items={item}"],
            "complementary": ["similar", f"--items={item}", "--relation=complementary"],
            "explain": ["explain", f"--user={user}", f"--item={item}"],
            "evaluate": ["evaluate", later],
            "update": ["update", later, f"{out}-update", "--force", f"--cache_dir={out}-cache"],
            "export": ["export", f"{out}-export"],
        }
        for name, arguments in commands.items():
            if name in (COMMANDS.value or commands):
                yield name, run_command(*arguments, f"--run={run}")
        if "serve" in (COMMANDS.value or ["serve"]):
            yield from measure_service(run, user, item).items()


def measure_log(name, directory):
    """Yields the entries of the log `name` in the results. Its files are in `directory`."""
    copy_count = name.partition("globo-")[2]
    settings = {} if copy_count else {"epochs": 1}
    source = directory / f"{name}.{'parquet' if copy_count else 'csv'}"
    run = directory / f"run-{name}"
    if not source.exists():
        write_log = write_copied_log if copy_count else write_simulated_log
        run_in_subprocess(write_log, int(copy_count or name), source)
    if "train" in STEPS.value:
        shutil.rmtree(run, ignore_errors=True)
        yield from run_in_subprocess(measure_training, source, settings, run).items()
    if "commands" in STEPS.value and copy_count:
        yield from measure_commands(run)


def format_table(results):
    columns = {name: entries for name, entries in results.items() if name != "machine"}
    formats = {
        "rows": ("Rows", "{:,}"),
        "users": ("Users", "{:,}"),
        "items": ("Items", "{:,}"),
        "trained_users": ("Users trained on", "{:,}"),
        "recall": ("Test Recall@20", "{:.4f}"),
        "run_gb": ("Saved run", "{:.2f} GB"),
        "estimate_gb": ("Estimate for `train`", "{:.1f} GB"),
    }
    rows = [
        [
            title,
            *(
                template.format(entries[key]) if key in entries else ""
                for entries in columns.values()
            ),
        ]
        for key, (title, template) in formats.items()
        if any(key in entries for entries in columns.values())
    ]
    names = dict.fromkeys(key for entries in columns.values() for key in entries)
    for name in (name for name in names if name not in formats):
        rows.append([name, *(format_cost(entries.get(name)) for entries in columns.values())])
    titles = [f"`globo` × {n[6:]}" if n.startswith("globo-") else f"{n} ×" for n in columns]
    return format_markdown_table(["", *titles], rows)


def format_cost(cost):
    if cost is None:
        return ""
    if "peak_gb" not in cost:
        return f"{1000 * cost['cpu_seconds']:,.0f} ms"
    return f"{cost['cpu_seconds']:,.{cost['cpu_seconds'] < 10:d}f} s, {cost['peak_gb']:.1f} GB"


def main(_):
    results_file = RESULTS_DIRECTORY / "scaling.json"
    results = storage.read_json(results_file) if results_file.exists() else {}
    results["machine"] = describe_machine()
    for name in LOGS.value:
        with tempfile.TemporaryDirectory() as temporary:
            for key, value in measure_log(name, Path(KEEP.value or temporary)):
                results.setdefault(name, {})[key] = value
                storage.write_json(results_file, results)
                print(name, key, value, flush=True)


if __name__ == "__main__":
    app.run(main)
