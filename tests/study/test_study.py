import contextlib
import json
import shutil
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.runs.inputs import read_split
from ns4ar_tf.study import results as experiment_results
from ns4ar_tf.study import search_space, tuning
from ns4ar_tf.study.plan import PlanSettings, make_rows
from ns4ar_tf.training.config import Config

SMALL_MODEL = {"epochs": 3, "dim": 8}
PLAN = SMALL_MODEL | {"samplers": ["uniform", "ns4ar"], "seeds": 2}


@pytest.fixture(scope="module")
def comparison(log_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    ns.compare(log_file, directory, **PLAN)
    return directory


def read_metrics(directory):
    return pd.read_csv(directory / "results.csv").drop(columns="seconds")


def test_results_match_a_standalone_training(comparison, log_file):
    results = pd.read_csv(comparison / "results.csv")
    assert ",".join(results) == "data,encoder,sampler,seed,recall@20,ndcg@20,hr@20,seconds"
    assert sorted(results["sampler"]) == [
        *["ease", "item-affinity", "item-knn", "most-popular", "ns4ar", "ns4ar", "recent-popular"],
        *["uniform"] * 2,
    ]
    protocol = {"signals": "popularity", "serve": False, "warm_start": False, "loss": "bpr"}
    expected = ns.Recommender(seed=1, **protocol, **SMALL_MODEL).fit(log_file).metrics
    ndcg = results.set_index(["sampler", "seed"])["ndcg@20"]
    assert ndcg["ns4ar", 1] == pytest.approx(expected["test"]["ndcg@20"], rel=1e-5)
    assert ndcg["most-popular", 0] == pytest.approx(
        expected["most_popular"]["test"]["ndcg@20"], rel=1e-5
    )
    assert f"| {100 * ndcg['ns4ar'].mean():.2f} ± " in (comparison / "tables.md").read_text()


def test_each_trained_run_has_a_tensorboard_log(comparison):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    assert len(list((comparison / "tensorboard").rglob("events.*"))) == 4
    (directory,) = comparison.glob("tensorboard/log/lightgcn/ns4ar/seed-1-*")
    events = EventAccumulator(str(directory)).Reload().Tensors("valid/recall@20")
    assert [event.step for event in events] == [1, 2, 3]
    stored = map(experiment_results.load_result, comparison.glob("runs/*.npz"))
    curves = {
        (r["settings"]["sampler"], r["settings"]["seed"]): r["curve"]
        for r in stored
        if "curve" in r
    }
    logged = [make_ndarray(event.tensor_proto).item() for event in events]
    assert logged == pytest.approx(curves["ns4ar", 1])


def test_the_paper_plan_trains_every_row_with_the_papers_components():
    settings = json.loads((Path(__file__).parents[2] / "experiments" / "paper.json").read_text())
    settings["data"] = "simulated"
    plan = PlanSettings(
        **{name: settings.pop(name) for name in PlanSettings.model_fields.keys() & settings}
    )
    configs = {(row.encoder, row.label): row.config.to_dict() for row in make_rows(plan, settings)}
    assert len(configs) == 10 and all("hinge" in config["loss"] for config in configs.values())
    for encoder in ("lightgcn", "pinsage"):
        expected = {
            "region_engine": "networkx",
            "similarity": "adasim",
            "region_weight": "affinity",
        }
        assert expected.items() <= configs[encoder, "ns4ar"].items()


def test_the_report_is_one_file_with_curves_and_diagnostics(comparison):
    page = (comparison / "report.html").read_text()
    assert page.count("src=") == page.count('src="data:image/png') == 1 and "href" not in page
    assert all(word in page for word in ("Hardness", "Rare items", "Coverage", "AUC against shown"))


def test_an_interrupted_comparison_resumes_to_the_same_table(
    comparison, log_file, tmp_path, monkeypatch
):
    calls, train = [], experiment_results.train_and_evaluate

    def interrupt_third_call(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train(*args)

    monkeypatch.setattr(experiment_results, "train_and_evaluate", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        ns.compare(log_file, tmp_path, **PLAN)
    ns.compare(log_file, tmp_path, **PLAN)
    assert len(calls) == 5 and read_metrics(tmp_path).equals(read_metrics(comparison))


def test_parallel_jobs_give_the_same_table(comparison, log_file, tmp_path):
    ns.compare(log_file, tmp_path, jobs=2, **PLAN)
    pd.testing.assert_frame_equal(read_metrics(tmp_path), read_metrics(comparison), atol=0.005)


def test_other_settings_cannot_replace_a_comparison(comparison, log_file):
    with pytest.raises(ns.InputError, match="dim was 8 and is now 9"):
        ns.compare(log_file, comparison, **PLAN | {"dim": 9})


def test_one_failed_run_does_not_abort_the_others(log_file, tmp_path):
    class FailingSampler(ns.Sampler):
        def setup(self):
            raise RuntimeError("<b>no</b>")

    special_name = shutil.copy(log_file, tmp_path / "=<i>50%_&.csv")
    results = ns.compare(
        special_name, tmp_path / "out", samplers=[FailingSampler, "dns"], seeds=1, **SMALL_MODEL
    )
    assert results.attrs["failed"] == 1 and "dns" in set(results["sampler"])
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;no" in page and "&lt;i&gt;50%_&amp;" in page and "<i>" not in page
    assert r"\textless{}i\textgreater{}50\%\_\&" in (tmp_path / "out" / "tables.tex").read_text()
    assert [path.name for path in (tmp_path / "out" / "tensorboard").iterdir()] == ["=_i_50___"]
    assert "\n'=<i>50%_&" in (tmp_path / "out" / "results.csv").read_text()


def test_a_setting_applies_to_the_rows_that_have_it():
    plan = PlanSettings(
        data="x", samplers=["dns", "ns4ar", "ns4ar-paper"], sweep={"regions": [1, 10]}
    )
    rows = {row.label: row.config.to_dict() for row in make_rows(plan, {"half_rank": 5})}
    assert list(rows)[:3] == ["dns", "ns4ar regions=1", "ns4ar regions=10"] and len(rows) == 5
    assert rows["ns4ar-paper regions=10"]["similarity"] == "paper"
    assert len({(row["loss"], row["blend"]) for row in rows.values()}) == 1
    for invalid_name, hint in [("half_rnk", "'half_rank'"), ("memory", "belongs to srns")]:
        with pytest.raises(ns.InputError, match=hint):
            make_rows(PlanSettings(data="x", samplers=["ns4ar"]), {invalid_name: 5})


def test_the_reference_can_be_chosen_without_running_again(comparison, log_file, tmp_path, ns4ar):
    out = shutil.copytree(comparison, tmp_path / "out")
    arguments = ["compare", f"--data={log_file}", f"--out={out}", "--samplers=uniform,ns4ar"]
    arguments += ["--seeds=2", "--epochs=3", "--dim=8"]
    assert "Did you mean 'ease'" in ns4ar(*arguments, "--reference=easy", status=2)
    lines = ns4ar(*arguments, "--reference=ease").splitlines()
    (line,) = [line for line in lines if "| reference |" in line]
    assert line.startswith("| ease |")
    assert (out / "results.csv").read_text() == (comparison / "results.csv").read_text()


def test_every_output_flags_an_unconverged_row(comparison):
    diagnostics = pd.read_csv(comparison / "diagnostics.csv").set_index("sampler")
    assert diagnostics["flags"]["ns4ar"].str.contains("not converged").all()
    assert pd.isna(diagnostics["flags"]["most-popular"])
    for name in ("tables.md", "tables.tex", "report.html"):
        text = (comparison / name).read_text(encoding="utf-8")
        assert "not converged" in text and "not tested" in text and "A flagged row" in text


def test_every_sampler_searches_one_or_two_settings_of_its_own():
    for loss in ("bpr", "softmax"):
        for row in make_rows(PlanSettings(data="x"), {"loss": loss}):
            searched = set(search_space.select_comparison_parameters(row.config))
            common = {"learning_rate", "layers", "l2"} | (
                {"temperature"} if loss == "softmax" else set()
            )
            assert ("half_rank" in searched) == (row.label == "ns4ar")
            assert common < searched and len(searched - common) <= 2, row.label


def test_a_row_with_nothing_to_search_is_rejected(log_file, tmp_path):
    given = {"learning_rate": 0.01, "l2": 0, "layers": 1, "candidates": 8}
    with pytest.raises(ns.InputError, match="dns has no setting left to search"):
        ns.compare(log_file, tmp_path, samplers=["ns4ar", "dns"], trials=2, **given)
    assert not (tmp_path / "plan.json").exists()


@pytest.mark.parametrize(
    "plan", [{"sweep": {"test_users": [5]}}, {"variants": {"x": {"split_seed": 1}}}]
)
def test_rows_cannot_use_different_test_sets(plan):
    with pytest.raises(ns.InputError, match="the same test"):
        make_rows(PlanSettings(data="x", **plan), {})


def test_a_later_row_cannot_use_another_test_set(comparison, log_file):
    with pytest.raises(ns.InputError, match="other --test_users"):
        ns.compare(log_file, comparison, samplers=["popularity"], test_users=5, **SMALL_MODEL)


def test_the_full_softmax_is_compared_only_when_it_is_named():
    labels = {row.label for row in make_rows(PlanSettings(data="x"), {})}
    assert len(labels) == 14 and "full" not in labels


class TestTune:
    FIXED: ClassVar = {"epochs": 2, "dim": 8, "blend": False, "layers": 1}

    def test_resumes_and_writes_a_file_for_config(self, log_file, tmp_path):
        ns.tune(log_file, tmp_path / "resumed", 2, **self.FIXED)
        resumed = ns.tune(log_file, tmp_path / "resumed", 4, **self.FIXED)
        uninterrupted = ns.tune(log_file, tmp_path / "uninterrupted", 4, **self.FIXED)
        assert (
            resumed | {"file": ""} == uninterrupted | {"file": ""} and uninterrupted["trials"] == 4
        )
        trials = pd.read_csv(tmp_path / "uninterrupted" / "trials.csv")
        assert trials["params_regions"].nunique() > 1 and "params_layers" not in trials
        assert (
            ns.Recommender(config=uninterrupted["file"]).fit(log_file).metrics["valid"]
            == uninterrupted["valid"]
        )
        with pytest.raises(ns.InputError, match="dim was 8"):
            ns.tune(log_file, tmp_path / "uninterrupted", 5, **self.FIXED | {"dim": 4})
        with pytest.raises(ns.InputError, match="regions was searched"):
            ns.tune(log_file, tmp_path / "uninterrupted", 5, **self.FIXED | {"regions": 100})

    def test_workers_share_a_database(self, log_file, tmp_path):
        url = f"sqlite:///{tmp_path / 'shared.db'}"
        ns.tune(log_file, tmp_path / "first", 1, storage=url, **self.FIXED)
        ns.tune(log_file, tmp_path / "second", 3, storage=url, jobs=2, **self.FIXED)
        assert len(pd.read_csv(tmp_path / "second" / "trials.csv")) in (3, 4)

    def test_a_comparison_gives_each_sampler_the_same_budget(self, log_file, tmp_path):
        ns.compare(log_file, tmp_path, samplers=["dns", "ahns"], seeds=1, trials=2, **self.FIXED)
        journals = [path.read_text() for path in (tmp_path / "tuning").glob("*.log")]
        assert [text.count('"user_attr":{"valid"') for text in journals] == [2, 2]
        assert len(json.loads((tmp_path / "settings.json").read_text())) == 2
        for text in journals:
            assert 3 <= text.count('"param_name"') <= 4

    def test_a_killed_trial_does_not_affect_later_ones(self, log_file, tmp_path, monkeypatch):
        def run_trial(self, space, trial):
            values = {
                name: tuning._suggest_value(trial, name, domain) for name, domain in space.items()
            }
            if trial.number in killed_trials:
                raise SystemExit
            trial.set_user_attr("settings", values)
            return -abs(values.get("learning_rate", 0) - 0.02)

        monkeypatch.setattr(tuning.HyperparameterSearch, "_run_trial", run_trial)
        config, parameters_by_search = Config.of({}), []
        split = read_split(log_file, config)[0]
        for killed_trials in ([], [6]):
            search = tuning.HyperparameterSearch(
                split, config, ["learning_rate"], str(tmp_path / f"{killed_trials}")
            )
            with contextlib.suppress(SystemExit):
                search.run_trials(9)
            search.run_trials(9)
            trials = search.load_study().trials
            assert [t.number for t in trials if t.state.name == "RUNNING"] == killed_trials
            parameters_by_search.append([t.params for t in trials if t.state.name == "COMPLETE"])
        assert parameters_by_search[0] == parameters_by_search[1]
