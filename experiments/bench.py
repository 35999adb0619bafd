"""Benchmarks ns4ar_tf against PyTorch Geometric, implicit and RecTools. See docs/performance.md.

The cases of a group are interleaved in rounds, and each reports the median of its rounds.
Each case runs in a separate process, which isolates its threads and memory.
"""

import math
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from absl import app, flags

import ns4ar_tf as ns
from experiments import als_benchmarks, benchmark_cases, service
from experiments.measure import (
    RESULTS_DIRECTORY,
    describe_cpu,
    describe_machine,
    format_markdown_table,
    get_peak_memory_gb,
    run_command,
    start_process_with_peers,
    time_training,
)
from ns4ar_tf.persistence import storage
from ns4ar_tf.samplers import SAMPLERS

PEERS = flags.DEFINE_string("peers", ".venv/peers", "The directory that holds the peers.")
SASREC = flags.DEFINE_string("sasrec", ".venv/rectools/bin/python", "A Python that has RecTools.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "The number of rounds of each case.")
OUT = flags.DEFINE_string("out", str(RESULTS_DIRECTORY / "bench.json"), "The output file.")
SIMULATED_RUN = flags.DEFINE_string(
    "simulated_run", None, "A run on the simulated 10 × log, which spares `top-10` its training."
)
DATA, SMALL_DATA = "gowalla", "zhihurec-split"
SIMULATED_SCALE = "10"  # a simulated log of `scaling.py`

UNIFORM = ("prepare_step", DATA, {"sampler": "uniform"})
EPOCH = {"epochs": 10, "batch_size": 8192}
# Each group maps a label to (a function of `benchmark_cases`, a data set, its settings).
GROUPS = {
    "step": {
        "pyg": ("prepare_pyg_step", DATA, {}),
        "uniform": UNIFORM,
        "ns4ar": ("prepare_step", DATA, {"sampler": "ns4ar"}),
        "products": ("prepare_matrix_products", DATA, {}),
        "regions": ("prepare_regions", DATA, {}),
    },
    "samplers": {
        name: ("prepare_step", DATA, {"sampler": name})
        for name in SAMPLERS.built_in
        if name not in ("ns4ar", "popularity_per_user", "in_batch", "full")  # for the softmax
    },
    "recns": {
        name: ("prepare_epoch", SMALL_DATA, EPOCH | {"sampler": name})
        for name in ("uniform", "recns")
    },
    "ranking": {
        "implicit": ("prepare_implicit_ranking", DATA, {}),
        "ours": ("prepare_ranking", DATA, {}),
        "product": ("prepare_dense_product", DATA, {}),
    },
    "pinsage": {
        "step": ("prepare_step", DATA, {"sampler": "uniform", "encoder": "pinsage", "steps": 8}),
        "products": ("prepare_matrix_products", DATA, {"encoder": "pinsage"}),
    },
    "regions": {
        "one": ("prepare_regions", DATA, {}),
        "ten": ("prepare_regions", DATA, {"copies": 10}),
    },
    "loading": {
        "pyarrow": ("prepare_pyarrow_read", SIMULATED_SCALE, {}),
        "ours": ("prepare_load", SIMULATED_SCALE, {}),
    },
    "accuracy": {
        "pyg": ("prepare_pyg_step", DATA, {}),
        "ours": ("prepare_time_to_recall", DATA, {}),
    },
}
# Each of these groups is a function that runs whole commands once.
END_TO_END_GROUPS = {
    "commands": lambda: time_commands(),
    "timed": lambda: time_timestamped_logs(),
    "tafeng": lambda: als_benchmarks.time_default_run("tafeng", PEERS.value),
    "tafeng-repeats": lambda: als_benchmarks.time_default_run("tafeng", PEERS.value, "--repeats"),
    "globo": lambda: als_benchmarks.time_default_run("globo", PEERS.value),
    "time-limit": lambda: als_benchmarks.time_limited_run(PEERS.value),
    "time-limit-baselines": lambda: als_benchmarks.evaluate_time_limit_baselines(PEERS.value),
    "top-10": lambda: als_benchmarks.time_all_lists(
        SIMULATED_SCALE, SIMULATED_RUN.value, PEERS.value
    ),
}
ONLY = flags.DEFINE_list("only", [*GROUPS, *END_TO_END_GROUPS], "The groups to time.")
flags.register_validator(
    ONLY,
    lambda names: {*names} <= {*GROUPS, *END_TO_END_GROUPS},
    f"The groups are {', '.join([*GROUPS, *END_TO_END_GROUPS])}.",
)
_PREPARED_CASES = {}


def _run_round(label, function, data, settings):
    if label not in _PREPARED_CASES:
        _PREPARED_CASES[label] = getattr(benchmark_cases, function)(data, **settings)
    return _PREPARED_CASES[label](), get_peak_memory_gb()


def time_group(group):
    measurements = {label: [] for label in group}
    with ExitStack() as stack:
        processes = {
            label: stack.enter_context(start_process_with_peers(PEERS.value)) for label in group
        }
        for _ in range(ROUNDS.value):
            for label, case in group.items():
                measurements[label].append(
                    processes[label].submit(_run_round, label, *case).result()
                )
                print(f"  {label}: {measurements[label][-1][0]:.4f} s", file=sys.stderr)
    return {
        label: {
            "seconds": median(seconds for seconds, _ in rounds),
            "rounds": [seconds for seconds, _ in rounds],
            "peak_gb": rounds[-1][1],
        }
        for label, rounds in measurements.items()
    }


def time_commands():
    with tempfile.TemporaryDirectory() as directory:
        peer = time_group({"pyg": GROUPS["step"]["pyg"]})
        run, default = time_training(directory, DATA, "--refit")
        one_user = [run_command("recommend", f"--run={run}", "--users=0") for _ in range(3)]
        return peer | {
            "train": default,
            "help": run_command("--help"),
            "inspect": run_command("inspect", f"--data={DATA}"),
            "mistyped": run_command("train", "--epoch=1", status=2),
            "recommend": sorted(one_user, key=lambda usage: usage["seconds"])[1],
            "service": service.measure_latency(run),
        }


def time_timestamped_logs():
    """Default runs on two timestamped logs, an epoch of SASRec, and the update of a last day."""
    with tempfile.TemporaryDirectory() as directory:
        clicks = Path(directory, "beauty.csv")
        ns.load("beauty").to_frame().to_csv(clicks, index=False)
        script = Path(__file__).with_name("sasrec.py")
        results = {
            "sasrec": {"seconds": float(subprocess.check_output([SASREC.value, script, clicks]))}
        }
        results["beauty"] = time_training(directory, "beauty", "--split=last")[1]
        results["online-retail"] = time_training(directory, "online-retail")[1]

        retail, run = ns.load("online-retail").to_frame(), Path(directory, "run")
        is_last_day = retail["time"] > retail["time"].max() - 86400
        retail[~is_last_day].to_csv(earlier := Path(directory, "earlier.csv"), index=False)
        run_command("train", f"--data={earlier}", f"--out={run}")
        retail[is_last_day].to_csv(day := Path(directory, "day.csv"), index=False)
        results["update"] = run_command("update", f"--run={run}", f"--data={day}", f"--out={run}")
        return results


def format_table(results):
    """The timings as Markdown, each with its ratio to its reference."""
    header, rows = ["Work", "Time", "Against", "Its time", "Ratio", "Peak memory", "CPU"], []

    def format_duration(seconds):
        return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"

    def add_row(group, title, case, reference_title, reference_case, faster=False, times=1):
        if group in results:
            result, reference = results[group][case], results[group][reference_case]
            seconds, reference_seconds = result["seconds"], reference["seconds"] * times
            speedup = reference_seconds / seconds
            ratio = f"{speedup:.1f} × as fast" if faster else f"{1 / speedup:.2f} ×"
            peaks = [result, reference] if faster and times == 1 else [result]
            memory = " against ".join(f"{side['peak_gb']:.1f} GB" for side in peaks)
            reference_cells = [reference_title, format_duration(reference_seconds)]
            rows.append(
                [
                    title,
                    format_duration(seconds),
                    *reference_cells,
                    ratio,
                    memory,
                    results["cpus"][group],
                ]
            )

    add_row("step", "LightGCN step, uniform", "uniform", "PyTorch Geometric", "pyg", faster=True)
    add_row("step", "The same", "uniform", "its products alone", "products")
    add_row("step", "Step with ns4ar", "ns4ar", "uniform", "uniform")
    for name in list(results.get("samplers", ()))[1:]:
        add_row("samplers", f"Step with {name}", name, "uniform", "uniform")
    add_row("recns", f"RecNS epoch, {SMALL_DATA}", "recns", "uniform", "uniform")
    add_row("step", "Regions, no cache", "regions", "one PyTorch Geometric step", "pyg")
    add_row("regions", "Regions, ten copies of Gowalla", "ten", "one copy", "one")
    add_row("ranking", "Top 20 for all users", "ours", "implicit", "implicit", faster=True)
    add_row("ranking", "The same", "ours", "the dense product alone", "product")
    add_row("pinsage", "PinSage step", "step", "its products alone", "products")
    if "accuracy" in results:
        steps = results["steps_per_epoch"]
        add_row(
            "accuracy",
            "Recall@20 of 0.183",
            "ours",
            "one PyTorch Geometric epoch",
            "pyg",
            times=steps,
        )
    add_row(
        "loading", "Loading 34 million simulated rows", "ours", "a bare pyarrow read", "pyarrow"
    )
    epoch = ("one PyTorch Geometric epoch", "pyg")
    add_row("commands", "`train --refit`", "train", *epoch, times=results["steps_per_epoch"])
    add_row("timed", "`train --split=last`, beauty", "beauty", "one SASRec epoch", "sasrec")
    als_titles = {
        "tafeng": "`train`, tafeng",
        "tafeng-repeats": "`train --repeats`, tafeng",
        "globo": "`train`, globo",
        "time-limit": "`train --time_limit` of one ALS fit, globo",
    }
    for group, title in als_titles.items():
        add_row(group, title, "train", "ALS", "als")
    add_row("top-10", "Top 10 for all users, simulated 10 ×", "ours", "implicit", "implicit", True)
    if "timed" in results:
        retail = results["timed"]["online-retail"]
        usage = f"{format_duration(retail['seconds'])} ({retail['cpu_seconds']:.0f} CPU-s)"
        rows.append(["`train`, online-retail", usage, "", "", "", f"{retail['peak_gb']:.1f} GB"])
    add_row("timed", "`update` with a day, online-retail", "update", "`train`", "online-retail")
    if commands := results.get("commands"):
        names = {"help": "`--help`", "inspect": "`inspect`", "mistyped": "A mistyped flag"}
        names["recommend"] = "`recommend` for one user"
        times = {label: commands[name]["seconds"] for name, label in names.items()}
        times["A request to `serve`, 99th percentile of 4 clients"] = (
            commands["service"]["p99_ms"] / 1000
        )
        rows += [[label, format_duration(seconds)] for label, seconds in times.items()]
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    tables = [format_markdown_table(header, rows, text_columns=(0, 2, 6))]
    if outcome_rows := _get_outcome_rows(results, als_titles):
        tables.append(format_markdown_table(["Outcome", "Value"], outcome_rows))
    return "\n\n".join(tables)


def _get_outcome_rows(results, titles):
    """The accuracy and the sizes that go with the timings beside ALS, which have `titles`."""
    rows = []
    for group, title in titles.items():
        if usage := results.get(group, {}).get("train"):
            if group == "time-limit":
                rows.append([f"{title}: Recall@20 on later clicks", f"{usage['recall']:.4f}"])
            else:
                recall = usage["metrics"]["test"]["recall@20"]
                rows.append([f"{title}: its test's Recall@20", f"{recall:.4f}"])
                rows.append([f"{title}: the saved run", f"{usage['run_mb']:.0f} MB"])
    for label, baseline in results.get("time-limit-baselines", {}).items():
        rows.append([f"{label}, globo: Recall@20 on later clicks", f"{baseline['recall']:.4f}"])
    if "top-10" in results:
        share = results["top-10"]["ours"]["kept"]
        rows.append(["Top 10 for all users: the share of the exact lists", f"{share:.2%}"])
    return rows


def main(_):
    out = Path(OUT.value)
    click_count = benchmark_cases.load_training_data(DATA).clicks.nnz
    steps = math.ceil(click_count / benchmark_cases.BATCH_SIZE)
    results = storage.read_json(out) if ONLY.present and out.exists() else {}
    results |= {"machine": describe_machine(), "steps_per_epoch": steps}
    for name in ONLY.value:
        print(name, file=sys.stderr)
        results[name] = time_group(GROUPS[name]) if name in GROUPS else END_TO_END_GROUPS[name]()
        results.setdefault("cpus", {})[name] = describe_cpu()
        storage.write_json(out, results)
    print(format_table(results))


if __name__ == "__main__":
    app.run(main)
