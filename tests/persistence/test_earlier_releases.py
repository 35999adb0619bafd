"""What a release stored must open in every later one. Never regenerate a directory of `formats/`.

Each holds work on `log.csv`: a finished run with its recommendations, an interrupted run, one that
was interrupted on its last preset, a comparison and a hyperparameter search.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ns4ar_tf as ns

FORMATS = sorted((Path(__file__).parents[1] / "formats").iterdir())


@pytest.mark.parametrize("directory", FORMATS, ids=lambda directory: directory.name)
class TestStoredByEarlierReleases:
    def test_finished_run_loads(self, directory):
        model = ns.Recommender.load(directory / "finished")
        expected = pd.read_csv(directory / "recommended.csv")
        pd.testing.assert_frame_equal(model.recommend(k=3), expected, check_dtype=False, atol=1e-4)
        assert model.evaluate()["test"] == pytest.approx(model.metrics["test"])
        assert len(model.recommend(history=["i1"], k=2)) == 2
        assert model.explain("u1", expected["item"][3]).rank == 1

    def test_checkpoint_resumes(self, directory, tmp_path):
        run = shutil.copytree(directory / "interrupted", tmp_path / "run")
        finished = ns.Recommender.load(directory / "finished").metrics["history"]
        model = ns.Recommender(config=run / "config.json").fit(
            directory / "log.csv", run, resume=True
        )
        losses = [[e["loss"] for e in history] for history in (model.metrics["history"], finished)]
        assert losses[0][0] == losses[1][0] and losses[0] == pytest.approx(losses[1], rel=0.05)

    def test_run_resumes_with_its_own_presets(self, directory, tmp_path):
        run = shutil.copytree(directory / "searching", tmp_path / "run")
        expected = json.loads((directory / "searched.json").read_text())
        for _ in ("unfinished", "finished"):
            model = ns.Recommender(**expected["given"]).fit(directory / "log.csv", run, resume=True)
            tried = model.metrics["tried"]
            assert [entry["score"] for entry in tried] == pytest.approx(
                expected["merits"], rel=0.05
            )
            last = {"1": (0.11, 1), "2": (0.10, 2), "3": (0.15, 2)}[directory.name]
            assert (tried[-1]["temperature"], tried[-1]["layers"]) == last

    def test_comparison_keeps_its_runs_and_adds_more(self, directory, tmp_path):
        out = shutil.copytree(directory / "comparison", tmp_path / "out")
        plan = {"samplers": ["ns4ar"], "loss": "softmax", "dim": 4, "epochs": 2}
        ns.compare(directory / "log.csv", out, seeds=2, **plan)
        before, after = (
            pd.read_csv(root / "results.csv") for root in (directory / "comparison", out)
        )
        assert len(before.merge(after)) == len(before)  # the seconds too: nothing ran again
        assert after.query("sampler == 'ns4ar'")["seed"].tolist() == [0, 1]

    def test_search_resumes(self, directory, tmp_path):
        out = shutil.copytree(directory / "tuning", tmp_path / "out")
        assert ns.tune(directory / "log.csv", out, 2, dim=4, epochs=2)["trials"] == 2
        before, after = (pd.read_csv(root / "trials.csv") for root in (directory / "tuning", out))
        assert after["value"][0] == before["value"][0]
        assert ns.Recommender(config=directory / "tuning" / "best.json").settings["dim"] == 4


@pytest.mark.parametrize("directory", FORMATS[:2], ids=lambda directory: directory.name)
def test_update_without_stored_weights_is_refused(directory):
    with pytest.raises(ns.InputError, match="no weights to start from"):
        ns.Recommender.load(directory / "finished").update(directory / "log.csv")


@pytest.mark.parametrize("directory", FORMATS[2:], ids=lambda directory: directory.name)
def test_update_starts_from_the_stored_weights(directory):
    day = pd.DataFrame({"user": ["new"] * 2, "item": ["i1", "i2"], "time": [0, 1]})
    model = ns.Recommender.load(directory / "finished").update(day)
    assert model.metrics["update"]["added"] == {"events": 2, "users": 1, "items": 0}
    assert "next_click" in model.serving_model.pipeline.retriever.signals
    assert len(model.recommend("new", k=3)) == 3


@pytest.mark.parametrize("directory", FORMATS[:2], ids=lambda directory: directory.name)
def test_run_without_weights_survives_saving_in_the_current_format(directory, tmp_path):
    original = ns.Recommender.load(directory / "finished")
    original.save(tmp_path)
    loaded = ns.Recommender.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.recommend(k=3), original.recommend(k=3))
    assert loaded.evaluate() == original.evaluate() and loaded.settings == original.settings
