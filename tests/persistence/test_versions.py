"""Rollback and the deletion of users, on the runs of earlier releases."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.persistence import outputs
from ns4ar_tf.persistence.run_directory import RunWriter, get_run_version
from ns4ar_tf.persistence.training_directory import TrainingDirectory
from ns4ar_tf.runs.updates import deferred_training

FORMATS = Path(__file__).parents[1] / "formats"
SHOP = FORMATS / "3" / "item_table"
OLD_RUNS = ["1/finished", "2/finished", "3/noserve/run", "3/repeats/run", "3/item_table/run"]
USER, CITY, TIME = "erased-7c1f", "Erasedville", pd.Timestamp("2024-05-01 03:04:05")


def make_day(number, user="u1"):
    return pd.DataFrame(
        {"user": user, "item": ["i1", "i2"], "date": TIME + pd.Timedelta(number, "D")}
    )


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def get_lists(run, **options):
    return ns.Recommender.load(run).recommend(**{"k": 5} | options)


@pytest.fixture
def skip_training(monkeypatch):
    """Small updates fold their clicks in, as those of a large log do."""
    monkeypatch.setattr(deferred_training, "MIN_CLICKS", 0)


@pytest.fixture(scope="module")
def learned_run(tmp_path_factory):
    """Three versions. The latest two have learned `USER`, with an attribute that `u2` shares."""
    root = tmp_path_factory.mktemp("learned")
    run = shutil.copytree(SHOP / "run", root / "run")
    users = pd.DataFrame({"user": [USER, "u2", "u3", "u4"], "city": [CITY, CITY, "Oslo", "Oslo"]})
    model = ns.Recommender.load(run, cache_dir=root / "cache")
    items = pd.DataFrame({"item": ["i1", "i2", "new"], "colour": "red"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred_training, "MIN_CLICKS", 0)
        model.update(out=run, item_table=items).update(make_day(0, USER), run, user_table=users)
    model.update(make_day(1), run)  # trains, in a feature space that the warm start has not seen
    assert model._run.load_update_state().untrained_click_count == 0
    return run


@pytest.fixture
def run(learned_run, tmp_path):
    return shutil.copytree(learned_run, tmp_path / "run")


def test_deleted_user_is_in_no_stored_byte(learned_run, tmp_path, ns4ar):
    run, cache = shutil.copytree(learned_run, tmp_path / "run"), learned_run.parent / "cache"
    (cache / "notes.txt").write_text("mine")
    (cache / f"queues-{'0' * 24}.bin").write_bytes(b"cached")
    before = ns.Recommender.load(run)
    model, state = before.serving_model, before._run.load_update_state()
    (index,) = model.queries.user_indices[model.users.get_indices([USER])]
    secrets = [
        *(text.encode() for text in (USER, '"u2"', CITY, CITY.lower())),
        np.float64(TIME.timestamp()).tobytes(),
        model.pipeline.retriever.signals["embeddings"].users[index].tobytes(),
        state.warm_start_states["embeddings"].weights[0][index].tobytes(),
    ]
    assert all(secret in read_all_bytes(run) for secret in secrets)
    assert USER.encode() in read_all_bytes(run / ".ns4ar-versions")

    (tmp_path / "ids.txt").write_text(f"{USER}\nu2\n")
    output = ns4ar("update", f"--run={run}", f"--remove_users={tmp_path / 'ids.txt'}")
    assert "Removed 2 users and 0 items" in output
    assert [secret for secret in secrets if secret in read_all_bytes(run)] == []
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
    assert [ns.Recommender.rollback(run).metrics["version"] for _ in range(2)] == [2, 1]
    assert "u2" not in set(get_lists(run)["user"])


@pytest.mark.parametrize("name", OLD_RUNS)
def test_old_run_takes_a_deletion_and_a_rollback(name, tmp_path):
    run = shutil.copytree(FORMATS / name, tmp_path / "run")
    before = ns.Recommender.load(run)
    expected = before.recommend(k=5).query("user not in ['u0', 'u7']").reset_index(drop=True)
    ns.Recommender.load(FORMATS / "3/click_events/run").save(run, overwrite=True)
    ns.Recommender.load(run).update(out=run, remove_users=["u0", "u7"])
    assert b'"u7"' not in read_all_bytes(run)
    restored = ns.Recommender.rollback(run)
    pd.testing.assert_frame_equal(restored.recommend(k=5), expected, atol=1e-5)
    assert restored.evaluate()["test"] == pytest.approx(before.evaluate()["test"])
    for ranks in restored._run.load_ranks().values():  # no longer says which items a user clicked
        assert ranks.indices.max() == np.diff(ranks.indptr).max() - 1


def test_removals_outlast_resent_events_until_they_are_restored(run, skip_training):
    model = ns.Recommender.load(run)
    model.update(out=run, remove_users=[USER, "u3", "later", 7], remove_items=["i9"])
    model = ns.Recommender.rollback(run)
    events = pd.concat([pd.read_csv(SHOP / "log.csv", parse_dates=["date"]), make_day(0, USER)])
    events = pd.concat([events, make_day(1, "later"), make_day(1, "7.0")])
    model.update(events, run, user_table=pd.DataFrame({"user": [USER], "city": "Lima"}))
    assert model.metrics["update"]["added"] == {"events": 0, "users": 0, "items": 0}
    assert USER.encode() not in read_all_bytes(run)

    model.update(make_day(2, USER), run, restore_users=[USER])
    lists = get_lists(run, k=1000)
    assert USER in set(lists["user"]) and "u3" not in set(lists["user"])
    assert "i9" not in set(lists["item"])
    model.update(out=run, restore_items=["i9"])
    assert "i9" in set(get_lists(run, k=1000)["item"])


def test_deletion_from_a_run_that_trained_on_a_sample():
    model = ns.Recommender.load(SHOP / "run")
    serving, state = model.serving_model, model._run.load_update_state()
    graph, sample = state.warm_start_states["embeddings"], np.array([9, 2, 5], np.int32)
    states = {"embeddings": replace(graph, weights=[np.float32([[9], [2], [5]])])}
    model._run = replace(
        model._run,
        model=replace(serving, sampled_users=sample),
        load_update_state=lambda: replace(state, warm_start_states=states),
    )
    run = model.update(remove_users=serving.users.ids[[0, 2]])._run
    assert [*run.model.users.ids[run.model.sampled_users]] == [*serving.users.ids[[9, 5]]]
    assert run.load_update_state().warm_start_states["embeddings"].weights[0].tolist() == [[9], [5]]


def test_hashes_differ_between_runs():
    first, second = (ns.Recommender.load(SHOP / "run").update(remove_users=["u1"]) for _ in "ab")
    (first_hashes,), (second_hashes,) = (
        m._run.removals.user_hashes.values() for m in (first, second)
    )
    assert first_hashes != second_hashes


def test_replacing_run_obeys_the_removals_of_the_directory(run):
    ns.Recommender.load(run).update(out=run, remove_users=["u3"], remove_items=["i9"])
    other = ns.Recommender.load(FORMATS / "3/repeats/run").update(remove_users=["u4"])
    other.save(run, overwrite=True)
    assert not [text for text in (b'"u3"', b'"u4"') if text in read_all_bytes(run)]
    assert "i9" not in set(get_lists(run, k=1000)["item"])


def test_training_leaves_out_removed_users_and_continues_the_history(run):
    ns.Recommender.load(run).update(out=run, remove_users=["u3"], remove_items=["i9"])
    settings = {"sampler": "uniform", "epochs": 1, "dim": 4, "blend": False, "serve": False}
    users = pd.DataFrame({"user": [f"u{n}" for n in range(99)], "city": ["a", "b", "c"] * 33})
    model = ns.Recommender(user_table=users, **settings).fit(SHOP / "log.csv", run, overwrite=True)
    assert b'"u3"' not in read_all_bytes(run) and "i9" not in set(get_lists(run, k=1000)["item"])
    assert model.metrics["version"] == 4
    assert [entry["action"] for entry in model.metrics["updates"]] == ["update"] * 4 + ["train"]
    assert ns.Recommender.rollback(run).metrics["version"] == 3


def test_only_learning_rotates_the_three_versions(tmp_path, skip_training, ns4ar):
    run = shutil.copytree(SHOP / "run", tmp_path / "run")
    model = ns.Recommender.load(run)
    for number in range(3):
        inode = (run / "model.npz").stat().st_ino
        model.update(make_day(number), run)
        assert (run / ".ns4ar-versions/1/model.npz").stat().st_ino == inode  # nothing is copied
        model.update(make_day(0)[:0], run)
        model.update(out=run, item_table=pd.DataFrame({"item": ["i1"], "price": number}))
    assert model.metrics["update"]["status"] == "amended" and model.metrics["version"] == 4

    version = get_run_version(run)  # what a service polls
    assert "Restored version 3" in ns4ar("rollback", f"--run={run}")
    assert get_run_version(run) != version
    assert set(get_lists(run, where="price=1", k=99)["item"]) == {"i1"}
    assert json.loads(ns4ar("rollback", f"--run={run}", "--json"))["version"] == 2
    assert "no earlier version" in ns4ar("rollback", f"--run={run}", status=2)
    assert "is not a run" in ns4ar("rollback", f"--run={tmp_path / 'none'}", status=2)
    with pytest.raises(ns.InputError, match="replaced after it was loaded"):
        model.update(make_day(5), run)
    metrics = ns.Recommender.load(run).update(make_day(5), run).metrics
    assert metrics["version"] == 5 and len(metrics["updates"]) == 12


@pytest.mark.parametrize("name", ["model.npz", "metrics.json"])
def test_rollback_replaces_a_damaged_run(run, name):
    ns.Recommender.load(run).update(out=run, remove_items=["i9"])
    (run / name).write_bytes((run / name).read_bytes()[:900])
    assert "i9" not in set(ns.Recommender.rollback(run).recommend(k=1000)["item"])


def test_kept_version_that_cannot_be_rewritten_is_deleted(run, caplog):
    path = run / ".ns4ar-versions/1/model.npz"
    path.write_bytes(path.read_bytes()[:-900])
    ns.Recommender.load(run).update(out=run, remove_users=[USER])
    assert "not kept for rollback" in caplog.text and USER.encode() not in read_all_bytes(run)
    assert ns.Recommender.rollback(run).metrics["version"] == 1


def test_deletion_discards_the_checkpoints_of_an_unfinished_replacement(run):
    with pytest.raises(KeyboardInterrupt), TrainingDirectory(run, overwrite=True).lock():
        (run / ".ns4ar-next" / "checkpoint-train.npz").write_text(USER)
        raise KeyboardInterrupt
    ns.Recommender.load(run).update(out=run, remove_users=[USER])
    assert USER.encode() not in read_all_bytes(run)


def test_bad_removal_lists_change_nothing(run, ns4ar, tmp_path, caplog):
    model, version = ns.Recommender.load(run), get_run_version(run)
    with pytest.raises(ns.InputError, match="every user"):
        model.update(out=run, remove_users=model.serving_model.users.ids)
    assert "does not exist" in ns4ar("update", f"--run={run}", "--remove_users=no.txt", status=2)
    assert "nothing to update" in ns4ar("update", f"--run={run}", status=2)
    assert get_run_version(run) == version
    model.update(remove_users=["stranger", "u1"])
    assert "does not have 1 of these 2 ids" in caplog.text and "stranger" not in caplog.text


OPERATIONS = {
    "update": lambda run: ns.Recommender.load(run).update(make_day(2), run),
    "rollback": ns.Recommender.rollback,
    "deletion": lambda run: ns.Recommender.load(run).update(out=run, remove_users=[USER]),
}


def describe_run(directory):
    """The version number and the number of users of a run, or of a kept version."""
    model = ns.Recommender.load(directory)  # verifies the model's checksums
    return model.metrics.get("version", 1), len(model.serving_model.users)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("update", [(4, 121), (3, 121), (2, 121)]),
        ("rollback", [(2, 121), (1, 120)]),
        ("deletion", [(3, 120), (2, 120), (1, 120)]),
    ],
)
def test_kill_at_any_file_operation_leaves_every_version_whole(
    run, record_snapshots, skip_training, operation, expected
):
    original = [(3, 121), (2, 121), (1, 120)]
    with record_snapshots(run) as snapshots:
        OPERATIONS[operation](run)
    outcomes = []
    for snapshot in snapshots:
        served = describe_run(snapshot)
        with RunWriter(snapshot).lock() as writer:  # the next command's recovery
            outcomes.append(list(map(describe_run, [snapshot, *writer.find_kept_versions()])))
        assert outcomes[-1][0] == served
        if operation == "deletion" and outcomes[-1] == expected:
            assert USER.encode() not in read_all_bytes(snapshot)
    kill_count = outcomes.count(original)
    assert outcomes == [original] * kill_count + [expected] * (len(outcomes) - kill_count)
    assert 5 <= kill_count <= len(outcomes) - 5


@pytest.mark.parametrize("kept_bytes", [0, -30])
def test_removed_users_outlast_the_loss_of_their_file(run, kept_bytes):
    ns.Recommender.load(run).update(out=run, remove_users=["u3"])
    content = (run / "removals.npz").read_bytes()
    (run / "removals.npz").unlink()
    if kept_bytes:
        (run / "removals.npz").write_bytes(content[:kept_bytes])
    assert ns.Recommender.rollback(run)._run.removals.find_users(["u3", "u4"]).tolist() == [1, 0]

    shutil.rmtree(run / ".ns4ar-versions")
    (run / "removals.npz").unlink()
    with pytest.raises(ns.InputError, match="removed users could come back"):
        ns.Recommender().fit(SHOP / "log.csv", run, overwrite=True)


def test_only_a_deletion_discards_an_unfinished_training(run):
    (pending := run / outputs.PENDING_DIRECTORY).mkdir()
    shutil.copy(run / "config.json", pending)
    model = ns.Recommender.load(run).update(out=run, remove_items=["i1"])
    assert (pending / "config.json").exists()
    model.update(out=run, remove_users=["u3"])
    assert not pending.exists()


def test_another_model_is_saved_as_a_new_version(run):
    ns.Recommender.load(SHOP / "run").save(run, overwrite=True)
    assert ns.Recommender.load(run).metrics["version"] == 4


def test_a_removed_user_is_not_quoted_in_a_message(caplog):
    users = pd.DataFrame({"user": ["a-removed", "u2", "u3"], "city": "Oslo"})
    ns.Recommender.load(SHOP / "run").update(user_table=users, remove_users=["a-removed", "u0"])
    assert "look like" in caplog.text
    assert "a-removed" not in caplog.text and "'u0'" not in caplog.text


def test_evaluation_leaves_out_removed_items():
    model = ns.Recommender.load(SHOP / "run")
    *others, last = model.recommend(["u1"], k=1000)["item"]
    later = pd.DataFrame({"user": "u1", "item": [others[0], last], "date": TIME})
    assert model.evaluate([1], data=later)["test"]["recall@1"] == 0.5
    assert model.update(remove_items=others).evaluate([2], data=later)["test"]["ndcg@2"] == 1
