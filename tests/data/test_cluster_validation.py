"""`--valid_split=cluster`, on users who each click a few groups of related items."""

import numpy as np
import pytest

from ns4ar_tf.data import SplitSettings, load, split
from ns4ar_tf.data.splitters import clusters
from ns4ar_tf.errors import InputError


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each user has ten of 30 groups of three items, so validation takes three clicks."""
    directory, rng = tmp_path_factory.mktemp("groups"), np.random.default_rng(0)
    lines = []
    for user in range(60):
        items = 3 * rng.choice(30, (10, 1), replace=False) + np.arange(3)
        lines.append(" ".join(map(str, [user, *items.ravel()])))
    (directory / "train.txt").write_text("\n".join(lines))
    (directory / "test.txt").write_text("0 90 91 92\n1 90\n")
    return load(directory, layout="lists")


def count_held_out_groups(result):
    groups = np.array(result.item_ids, int)[result.valid.indices] // 3
    return [len(set(row)) for row in groups.reshape(60, 3)]


def test_each_user_loses_one_whole_group(dataset, monkeypatch):
    monkeypatch.setattr(clusters, "_MAX_BATCH_ENTRIES", 700)  # seven users in a batch
    clustered, random = (
        split(dataset, SplitSettings(valid_split=name)) for name in ("cluster", "random")
    )
    assert set(count_held_out_groups(clustered)) == {1}
    assert np.mean(count_held_out_groups(random)) > 2.5
    assert len(set(clustered.valid.indices)) > 45  # the anchors vary
    assert not (clustered.test != random.test).nnz


def test_it_is_rejected_where_it_would_have_no_effect(dataset, log_file):
    for source, method in ((dataset, "random"), (load(log_file), "auto")):
        with pytest.raises(InputError, match="needs a split directory"):
            split(source, SplitSettings(valid_split="cluster", split=method))
