"""Progress messages when standard error is not a terminal, as under pytest."""

import re
import sys

import pytest

from ns4ar_tf.testing import make_clustered_interactions
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.trainer import train
from ns4ar_tf.utils import progress


@pytest.fixture(autouse=True)
def log_info(caplog):
    caplog.set_level("INFO", "ns4ar_tf")


def test_a_stage_logs_its_start_and_the_time_left(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 1e-6)
    config = Config.of({"sampler": "uniform", "encoder": "mf", "dim": 4, "epochs": 2})
    train(make_clustered_interactions()[0], config, "train", TrainingOptions(), label="Stage")
    first, *_, last_status, summary = (m for m in caplog.messages if m.startswith("Stage"))
    assert first == "Stage: started" and summary.startswith("Stage: 2 epochs in ")
    pattern = r"Stage: \d\d:\d\d elapsed, at most 00:00 left, epoch 2 of at most 2, loss [\d.]+"
    assert re.fullmatch(pattern, last_status)
    assert "\r" not in capsys.readouterr().err


def test_a_long_loop_logs_once_a_minute(caplog, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    for _ in progress.make_progress_bar(range(10), "Queues"):
        now[0] += 15
    assert caplog.messages == [
        "Queues: 40% in 01:00, about 01:30 left",
        "Queues: 80% in 02:00, about 00:30 left",
    ]


def test_a_terminal_gets_no_start_line(caplog, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress.log_stage_start("Stage")
    assert not caplog.messages
