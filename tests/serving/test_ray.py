"""Recommendation on a local Ray cluster, which is bound to loopback."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from ns4ar_tf.errors import InputError
from ns4ar_tf.ranking import approximate
from ns4ar_tf.ranking.pipeline import rank_by_mask
from tests.servers import HOST, find_free_port, run_server

# Set during collection, because Ray reads some of these when it is imported.
os.environ |= {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or Ray sends a report that says they are disabled
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, Ray then uses only loopback
}


@pytest.fixture(scope="module")
def ray_address():
    port = find_free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # a socket's path must be short
        # Without this file, Ray queries cloud metadata services, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [f"--node-ip-address={HOST}", f"--port={port}", f"--temp-dir={home}"]
        command += ["--include-dashboard=false", "--disable-usage-stats", "--no-monitor"]
        command += ["--num-cpus=2", "--num-gpus=0", f"--object-store-memory={2**27}"]
        is_ready = Path(home, "ray_current_cluster").exists
        with run_server(command, is_ready, env=os.environ | {"HOME": home}):
            yield f"{HOST}:{port}"


def test_a_cluster_gives_the_same_lists_though_a_worker_is_killed(
    make_reranked_recommender, ray_address, tmp_path, monkeypatch
):
    monkeypatch.setattr("ns4ar_tf.serving.handler.MAX_BATCH_USERS", 2)
    model = make_reranked_recommender(repeats=True)
    users = [*model.serving_model.users.ids, "new"]
    options = {"k": 5, "fallback": True, "max_repeats": 1, "max_per": "brand:2"}
    expected = model.recommend(users, **options)
    calls = tmp_path / "calls.txt"

    def rank_or_die(queries, *arguments, **keywords):
        is_first_attempt = not (tmp_path / "killed").exists()
        with calls.open("a") as file:
            print(os.getpid(), file=file)
        if is_first_attempt and 2 in queries.user_indices:
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rank_by_mask(queries, *arguments, **keywords)

    monkeypatch.setattr("ns4ar_tf.serving.handler.rank_by_mask", rank_or_die)
    model.write_recommendations(tmp_path / "lists", users, ray_address=ray_address, **options)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "lists"), expected, check_dtype=False, check_exact=True
    )
    process_ids = calls.read_text().split()
    assert len(process_ids) == 7 + 1  # the batches, and one retry
    assert str(os.getpid()) not in process_ids


def test_a_cluster_searches_the_index_as_one_process_does(
    make_random_recommender, ray_address, monkeypatch, caplog
):
    monkeypatch.setattr(approximate, "MIN_USERS", 100)
    monkeypatch.setattr(approximate, "MIN_ITEMS", 100)
    model = make_random_recommender(n_users=300, n_items=3000)
    with caplog.at_level(logging.INFO, "ns4ar_tf"):
        actual = model.recommend(approximate=True, ray_address=ray_address)
    assert "The index keeps" in caplog.text
    pd.testing.assert_frame_equal(actual, model.recommend(approximate=True), rtol=1e-6)


def test_an_address_without_a_cluster_is_refused(make_random_recommender):
    with socket.socket() as closed_port:
        closed_port.bind((HOST, 0))
        for address in ("local", f"{HOST}:{closed_port.getsockname()[1]}"):
            with pytest.raises(InputError, match="No Ray cluster answers"):
                make_random_recommender().recommend(ray_address=address)
