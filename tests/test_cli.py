import io
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.cli.commands import COMMANDS


def test_train_prints_and_stores_its_metrics(ns4ar, log_file, tmp_path):
    out = ns4ar(
        "train",
        f"--data={log_file}",
        "--out",
        tmp_path,
        "--epochs=2",
        "--batch-size=500",
        "--noblend",
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert set(metrics["valid"]) == set(metrics["test"]) == {"recall@20", "ndcg@20", "hr@20"}
    assert set(metrics["seconds"]) == {"regions", "train", "evaluate"}
    assert (
        metrics["epochs"] == 2 and metrics["steps"] % 2 == 0 and 400 < metrics["batch_size"] <= 500
    )
    assert f"{metrics['test']['recall@20']:.4f}" in out and "most popular" in out
    assert json.loads(ns4ar("evaluate", f"--run={tmp_path}", "--json"))["test"] == metrics["test"]

    second_run = tmp_path / "again"
    ns4ar(
        "train", f"--data={log_file}", f"--out={second_run}", f"--config={tmp_path / 'config.json'}"
    )
    assert json.loads((second_run / "metrics.json").read_text())["test"] == metrics["test"]


def test_a_plugin_sampler_takes_its_own_flags(ns4ar, log_file, tmp_path):
    arguments = ["train", f"--data={log_file}", f"--out={tmp_path}", "--epochs=1"]
    arguments.append("--sampler=examples.shown_first.ShownFirst")
    assert "'shown_share'" in ns4ar(*arguments, "--shown_shar=0.5", status=2)
    ns4ar(*arguments, "--shown_share=0.5")
    assert json.loads((tmp_path / "config.json").read_text())["shown_share"] == 0.5


def test_recommend_to_standard_output_and_to_files(ns4ar, run, tmp_path, monkeypatch):
    monkeypatch.setattr("ns4ar_tf.serving.handler.MAX_BATCH_ROWS", 100)
    output = pd.read_csv(io.StringIO(ns4ar("recommend", f"--run={run}", "--k=3")))
    assert list(output) == ["user", "rank", "item", "score"] and len(output) == 900
    for name, read in [("all.csv", pd.read_csv), ("all.parquet", pd.read_parquet)]:
        ns4ar("recommend", f"--run={run}", "--k=3", f"--out={tmp_path / name}")
        pd.testing.assert_frame_equal(read(tmp_path / name), output, check_dtype=False)
    (tmp_path / "block.txt").write_text(f"\ufeff{output['item'][0]}\r\n\r\n")
    out = ns4ar("recommend", f"--run={run}", "--users=u0", f"--block_file={tmp_path / 'block.txt'}")
    assert out.splitlines()[1].startswith(f"u0,1,{output['item'][1]},")


def test_a_repeated_list_flag_takes_the_union(ns4ar, run, tmp_path):
    ranking = ns.Recommender.load(run).recommend("u0", 5)["item"].tolist()
    arguments = ["--users=u0", "--users=u0", "--k=1", *(f"--block={i}" for i in ranking[:2])]
    for item in ranking[2:4]:
        (tmp_path / item).write_text(item)
        arguments.append(f"--block_file={tmp_path / item}")
    (row,) = ns4ar("recommend", f"--run={run}", *arguments).splitlines()[1:]
    assert row.startswith(f"u0,1,{ranking[4]},")


def test_repeated_sequences_and_list_settings_keep_every_value():
    arguments = ["--run=x", "--history=a,b", "--history=a"]
    assert COMMANDS["recommend"].parse_arguments(arguments)["history"] == ["a", "b", "a"]
    arguments = ["--cutoffs=5", "--cutoffs=10,5,20", "--click_events=buy", "--click_events=cart"]
    settings = COMMANDS["train"].parse_arguments(["--data=x", "--out=y", *arguments])["settings"]
    assert settings == {"cutoffs": "5,10,20", "click_events": "buy,cart"}


def test_flags_for_clicked_items_on_a_repeats_run(ns4ar):
    directory = Path(__file__).parent / "formats" / "3" / "repeats"
    clicks = pd.read_csv(directory / "log.csv")[["user", "item"]].drop_duplicates()

    def count_max_repeats(*flags):
        output = ns4ar("recommend", f"--run={directory / 'run'}", "--k=5", *flags)
        table = pd.read_csv(io.StringIO(output))
        assert set(table["user"].value_counts()) == {5}
        return max(table.merge(clicks)["user"].value_counts(), default=0)

    assert count_max_repeats() == count_max_repeats("--include_clicked") > 2
    assert count_max_repeats("--max_repeats=2") == 2
    assert count_max_repeats("--noinclude_clicked") == count_max_repeats("--max_repeats=0") == 0


def test_history_similar_explain_and_evaluate(ns4ar, run):
    assert len(ns4ar("recommend", f"--run={run}", "--history=i1,i2", "--k=4").splitlines()) == 5
    assert ns4ar("similar", f"--run={run}", "--items=i1").startswith("query,rank,item,score\ni1,1,")
    assert "Region: " in ns4ar("explain", f"--run={run}", "--user=u1", "--item=i3")
    assert "ndcg@7" in ns4ar("evaluate", f"--run={run}", "--cutoffs=7")


def test_regions_of_a_log_small_enough_to_check(ns4ar, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nann,a\nbob,a\nbob,b\ncy,b\ncy,c\ndi,d\n")
    arguments = ["regions", f"--data={tmp_path / 'log.csv'}", "--regions=2", "--half_rank=1"]
    lines = ns4ar(*arguments, "--user=ann", f"--plot={tmp_path / 'ann.png'}").splitlines()
    assert "2 items in the queue, 1 distant" in lines[0]
    rows = [line.split() for line in lines[2:]]
    assert [(row[3], row[-1]) for row in rows] == [("0.500", "b"), ("0.667", "c")]
    assert (tmp_path / "ann.png").read_bytes().startswith(b"\x89PNG")
    assert "0 items in the queue" in ns4ar(*arguments, "--user=di", f"--plot={tmp_path / 'di.svg'}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --data=x --out=y --epoch=3", "Did you mean '--epochs'"),
        ("train --data=x", "--out is required"),
        ("train --data=x --out=y --epochs=soon", "epochs='soon'"),
        ("train --data=x --out=y --blend no", "Unexpected 'no'"),
        ("compare --data=x --out=y --jobs=0", "--jobs should be"),
        ("tune --data=simulated --out=y --storage=bad://x", "Cannot open --storage"),
        ("train --data=a --data=b --out=y", "--data is given more than once"),
        ("train --data=x --out=y --dim=8 --dim=16", "--dim is given more than once"),
        ("train --data=x --out=y --blend --noblend", "--blend is given more than once"),
        ("train --data=x --out=y --loss=a.B --c=1 --c=2", "--c is given more than once"),
        ("recommend --run=x --block_pairs=a --block_pairs=b", "--block_pairs is given more"),
        ("compare --data=x --out=y --resume", "Unknown flag '--resume'"),
        ("recommend --run=nowhere", "not a run"),
        ("recommend --run=x --k=ten", "--k=ten should be a whole number."),
        ('recommend --run=x --users="a', "with its quotes closed."),
        ("train --data=x --out=y --blend=0.3", "--blend=0.3 should be true or false."),
        ("train --data=x --out=y --cutoffs=0", "cutoffs='0' should be greater than 0."),
        ("train --data=x --out=y --cutoffs=", "cutoffs should not be empty."),
        ("compare --data=x --out=y --sweep=regions", "--sweep=regions=1,10,100"),
    ],
)
def test_usage_errors_get_one_line(ns4ar, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = ns4ar(*arguments.split(), status=2)
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag(ns4ar, command):
    output = ns4ar(command, "--helpfull")
    assert all(
        f"--{name} " in output
        for name in [*COMMANDS[command].flags, *COMMANDS[command].get_setting_fields()]
    )


def test_the_short_help_has_the_common_flags_and_python_has_every_keyword(ns4ar):
    output = ns4ar("train", "--help")
    assert "--item_table" in output and "--half_rank" not in output and "--helpfull" in output
    assert all(f" {name} " in ns.Recommender.__doc__ for name in ns.Recommender().settings)


def test_help_inspect_and_usage_errors_do_not_import_tensorflow(log_file, tmp_path):
    script = f"""
import sys
from ns4ar_tf.cli.main import main
assert main(["train", "--help"]) == main(["inspect", "--data={log_file}", "--json"]) == 0
assert main(["train", "--dimm=3"]) == main(["train", "--data=no.csv", "--out={tmp_path}"]) == 2
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
