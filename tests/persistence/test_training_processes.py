"""Real processes that are killed, interrupted, out of disk, or spread over two workers."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ns4ar_tf as ns
from ns4ar_tf.cli.main import main
from ns4ar_tf.persistence import outputs

SETTINGS = {"epochs": 12, "patience": 12, "dim": 8, "refit": True}
SETTINGS |= {"signals": "popularity", "serve": False, "warm_start": False}

# A child of the fork server has TensorFlow imported, which saves 4 seconds for each process.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["ns4ar_tf.recommender", "ns4ar_tf.training.trainer"])


def make_arguments(log_file, out, *flags):
    overridden = {flag.removeprefix("--").partition("=")[0] for flag in flags}
    setting_flags = [f"--{name}={SETTINGS[name]}" for name in SETTINGS if name not in overridden]
    return ["train", f"--data={log_file}", f"--out={out}", "--verbose", *setting_flags, *flags]


def run_main(arguments, output_pipe, environment, max_file_size):
    os.dup2(output_pipe.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    sys.argv[1:] = arguments
    sys.exit(main())


class TrainingProcess:
    """`ns4ar train` in a child process."""

    def __init__(self, log_file, out, *flags, environment=None, max_file_size=None):
        reader, writer = FORK_SERVER.Pipe(duplex=False)
        arguments = make_arguments(log_file, out, *flags)
        environment = os.environ | (environment or {})
        self.process = FORK_SERVER.Process(
            target=run_main, args=(arguments, writer, environment, max_file_size), daemon=True
        )
        with reader, writer:
            self.process.start()
            self.output = os.fdopen(os.dup(reader.fileno()))

    def wait_for_line(self, prefix):
        lines = []
        while not (line := self.output.readline()).startswith(prefix):
            assert line, f"the process exited after: {''.join(lines)}"
            lines.append(line)

    def wait(self):
        """Returns the exit status and the remaining output."""
        self.process.join(timeout=120)
        self.process.kill()
        self.process.join()
        with self.output:
            return self.process.exitcode, self.output.read()

    def stop(self, stop_signal=signal.SIGKILL):
        os.kill(self.process.pid, stop_signal)
        return self.wait()


def read_result(directory):
    model = ns.Recommender.load(directory)
    curve = [(entry["loss"], entry["valid/merit"]) for entry in model.metrics["history"]]
    return (
        model.metrics["test"],
        curve,
        model.serving_model.pipeline.retriever.embeddings.items.tobytes(),
    )


@pytest.fixture(scope="module")
def uninterrupted(log_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("complete")
    ns.Recommender(**SETTINGS).fit(log_file, directory)
    return read_result(directory)


def test_resuming_after_ctrl_c_and_kills_gives_the_uninterrupted_result(
    log_file, tmp_path, uninterrupted
):
    stops = [("train epoch   3", signal.SIGINT), ("train epoch   8", signal.SIGKILL)]
    for line, stop_signal in [*stops, ("refit epoch   2", signal.SIGKILL)]:
        process = TrainingProcess(log_file, tmp_path, "--resume")
        process.wait_for_line(line)
        status, output = process.stop(stop_signal)
        if stop_signal == signal.SIGINT:
            assert status == 130 and "--resume" in output and "Traceback" not in output
        with pytest.raises(ns.InputError, match="unfinished"):
            ns.Recommender.load(tmp_path)
    ns.Recommender(**SETTINGS).fit(log_file, tmp_path, resume=True)
    assert read_result(tmp_path) == uninterrupted
    names = {path.name for path in tmp_path.glob("[!.]*")}
    assert names == {
        "config.json",
        "metrics.json",
        "model.npz",
        "held_out.npz",
        "weights.npz",
        "tensorboard",
    }


@pytest.mark.parametrize(
    "max_file_size", [6_000, 150_000]
)  # fails at the first epoch; at the final model
def test_full_disk_gives_a_one_line_error_and_is_resumable(
    log_file, tmp_path, uninterrupted, max_file_size
):
    status, errors = TrainingProcess(log_file, tmp_path, max_file_size=max_file_size).wait()
    assert status == 1 and "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("error: ")
    ns.Recommender(**SETTINGS).fit(log_file, tmp_path, resume=True)
    assert read_result(tmp_path) == uninterrupted


def test_killed_or_out_of_disk_replacement_keeps_the_old_run(
    run, log_file, tmp_path, uninterrupted
):
    directory, old = shutil.copytree(run, tmp_path / "run"), read_result(run)
    process = TrainingProcess(log_file, directory, "--overwrite")
    process.wait_for_line("train epoch   3")
    process.stop()
    assert read_result(directory) == old

    process = TrainingProcess(log_file, directory, "--overwrite", "--resume", max_file_size=6_000)
    errors = process.wait()[1]
    assert "Resuming after epoch" in errors and errors.splitlines()[-1].startswith("error: ")
    assert read_result(directory) == old
    ns.Recommender(**SETTINGS).fit(log_file, directory, resume=True)
    assert read_result(directory) == uninterrupted


def test_finished_run_is_replaced_only_with_overwrite(log_file, tmp_path):
    def fit(seed, **options):
        return ns.Recommender(epochs=1, dim=4, blend=False, serve=False, seed=seed).fit(
            log_file, tmp_path, **options
        )

    first = fit(0).metrics
    with pytest.raises(ns.InputError, match="finished run"):
        fit(1)
    with pytest.raises(ns.InputError, match="seed was 0 and is now 1"):
        fit(1, resume=True)
    with pytest.raises(ns.InputError, match="data or its split differs"):
        ns.Recommender(epochs=1, dim=4, blend=False, serve=False).fit(
            ns.simulate(50, 50), tmp_path, resume=True
        )
    with pytest.raises(ns.InputError):
        ns.Recommender().fit(tmp_path / "missing.csv", tmp_path, overwrite=True)
    assert fit(0, resume=True).metrics == first
    (tmp_path / "notes.txt").write_text("mine")
    assert fit(1, overwrite=True).metrics["test"] != first["test"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_foreign_config_is_never_replaced(log_file, tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(ns.InputError, match=r"config\.json is in the way"):
        ns.Recommender().fit(log_file, tmp_path, overwrite=True)


def test_two_writers_cannot_share_a_directory(log_file, tmp_path):
    with outputs.lock_output_directory(tmp_path, []):
        assert "Another process" in TrainingProcess(log_file, tmp_path, "--resume").wait()[1]


def test_job_that_exceeds_memory_is_refused_at_once(log_file, tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)

    flags = ["--sampler=dns", "--candidates=4096", "--batch_size=4000", "--dim=256"]
    command = [sys.executable, "-m", "ns4ar_tf", *make_arguments(log_file, tmp_path, *flags)]
    error = subprocess.run(command, preexec_fn=limit_memory, capture_output=True, text=True).stderr
    assert "2.0 GB is available. Lower --batch_size" in error and error.count("\n") == 1


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in sockets]
    for server in sockets:
        server.close()
    return ports


def test_two_workers_match_one_and_resume_after_a_kill(log_file, tmp_path, uninterrupted):
    def start_workers(out):
        cluster = {"worker": [f"127.0.0.1:{port}" for port in find_free_ports(2)]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
        flags = ("--resume", f"--cache_dir={tmp_path / 'cache'}")
        return [
            TrainingProcess(log_file, out, *flags, environment={"TF_CONFIG": json.dumps(config)})
            for config in configs
        ]

    def wait_for_workers(workers):
        statuses, messages = zip(*(worker.wait() for worker in workers), strict=True)
        assert statuses == (0, 0), messages
        return messages

    wait_for_workers(start_workers(tmp_path / "complete"))
    complete = read_result(tmp_path / "complete")
    assert complete[0]["recall@20"] == pytest.approx(uninterrupted[0]["recall@20"], abs=0.04)
    assert complete[1][-1][0] == pytest.approx(uninterrupted[1][-1][0], rel=0.03)
    sizes = [path.stat().st_size for path in (tmp_path / "cache").glob("*.bin")]
    assert len(sizes) == 4 and sum(sizes) == 2 * 2 * np.prod(ns.load(log_file).shape), "sharded"

    chief, other = start_workers(tmp_path / "killed")
    chief.wait_for_line("train epoch   5")
    other.stop()
    time.sleep(0.5)
    chief.process.kill()
    chief.wait()
    assert all(
        "Resuming after epoch" in output
        for output in wait_for_workers(start_workers(tmp_path / "killed"))
    )
    assert read_result(tmp_path / "killed") == complete


def train_on_two_devices(log_file):
    """Returns the number of replicas and the last loss."""
    from ns4ar_tf.backend import keras, tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    callback = keras.callbacks.Callback()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = ns.Recommender(**SETTINGS | {"refit": False}).fit(log_file, callbacks=[callback])
    replica_count = callback.model.distribute_strategy.num_replicas_in_sync
    return replica_count, model.metrics["history"][-1]["loss"]


def test_two_devices_match_one(log_file, uninterrupted):
    with ProcessPoolExecutor(1, FORK_SERVER) as executor:  # devices are fixed once they are used
        replica_count, loss = executor.submit(train_on_two_devices, log_file).result()
    assert replica_count == 2 and loss == pytest.approx(uninterrupted[1][-1][0], rel=0.03)


def test_evaluate_accepts_an_array_of_cutoffs_and_refuses_unused_arguments(run):
    model = ns.Recommender.load(run)
    assert {"recall@3", "recall@7"} < model.evaluate(np.array([3, 7]))["test"].keys()
    with pytest.raises(ns.InputError, match="cutofs"):
        model.evaluate(cutofs=[5])
    with pytest.raises(ns.InputError, match="how to read --data"):
        model.evaluate(user_column="who")
