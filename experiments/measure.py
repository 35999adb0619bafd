"""Utilities of the benchmarks: timing, peak memory, machine description and Markdown tables."""

import multiprocessing
import os
import platform
import re
import resource
import site
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import psutil

from ns4ar_tf.persistence import storage
from ns4ar_tf.utils.parallel import get_thread_count

RESULTS_DIRECTORY = Path(__file__).parent / "results"
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def time_call(function):
    """The seconds that `function()` takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def run_in_subprocess(function, *arguments):
    """The result of `function(*arguments)`, in a new process, to isolate its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def start_process_with_peers(peers):
    """An executor of one process that can also import from the directory `peers`."""
    # Last on the path: both sides use the same NumPy and BLAS.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), site.addsitedir, (peers,))


def run_with_peers(peers, function, *arguments):
    """As `run_in_subprocess`, in a process of `start_process_with_peers`."""
    with start_process_with_peers(peers) as process:
        return process.submit(function, *arguments).result()


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES / 1e9


def run_command(*arguments, status=0):
    """The seconds and the peak memory of `ns4ar` in a subprocess, which must exit with `status`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "ns4ar_tf", *map(str, arguments)]
    stderr = subprocess.DEVNULL if status else None
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode != status:
        raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": usage.ru_maxrss * _MAXRSS_UNIT_BYTES / 1e9,
    }


def time_training(directory, data, *arguments):
    """A run in `directory`, and the usage and metrics of its `train`, with an empty cache."""
    run = Path(directory, f"run-{Path(data).name}")
    with tempfile.TemporaryDirectory() as cache:
        paths = f"--data={data}", f"--out={run}", f"--cache_dir={cache}"
        usage = run_command("train", *paths, *arguments)
    metrics = storage.read_json(run / "metrics.json")
    metrics.pop("history", None)
    return run, usage | {"metrics": metrics}


def format_markdown_table(header, rows, text_columns=(0,)):
    """Columns whose index is not in `text_columns` are right-aligned."""
    rule = "|".join("---" if index in text_columns else "--:" for index in range(len(header)))
    header_line, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header_line, f"|{rule}|", *body])


def describe_cpu():
    """The CPU's model and its widest x86 vector extension, where Linux reports them."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    if not (model := re.search(r"model name\s*: (.+)", text)):
        return platform.processor() or platform.machine()
    extensions = {"avx512f": ", AVX-512", "avx2": ", AVX2"}
    return model[1] + next((label for flag, label in extensions.items() if flag in text), "")


def describe_machine():
    return {
        "processor": describe_cpu(),
        "cores": get_thread_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
        "tensorflow": version("tensorflow"),
    }
