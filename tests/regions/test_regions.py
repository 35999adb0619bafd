import numpy as np
import pytest
from scipy import stats

import ns4ar_tf as ns
from ns4ar_tf.regions import build, cache, partition, selection
from ns4ar_tf.regions.build import build_regions, build_user_regions
from ns4ar_tf.regions.settings import RegionSettings
from ns4ar_tf.testing import make_interactions

SETTINGS = RegionSettings(queue_size=60, regions=6, half_rank=20, core_fraction=0.1, richness=1.5)


@pytest.fixture(scope="module")
def data():
    return ns.simulate(users=400, items=150, clicks_per_user=12).interactions()


@pytest.fixture(scope="module")
def regions(data):
    return build_regions(data, SETTINGS)


def test_bounds_are_even_and_agree_with_region_indices():
    assert partition.compute_bounds(np.array([10, 2, 0]), 4).tolist() == [
        [0, 3, 5, 8, 10],
        [0, 1, 1, 2, 2],
        [0] * 5,
    ]
    actual = partition.get_region_indices(np.arange(-1, 10), np.array(10), 4)
    assert actual.tolist() == [4, 0, 0, 0, 1, 1, 2, 2, 2, 3, 3]


def test_rank_weights(regions):
    # The regions' middle ranks are 5.5, 15.5, ..., and h is 20.
    np.testing.assert_allclose(regions.negative_weights[-1, :2], [5.5 / 25.5, 15.5 / 35.5], 1e-5)


def test_affinity_weights_are_means_over_the_largest_and_below_one():
    affinities = np.array([[8, 4, 2, 0], [0, 0, 0, 0], [3, 3, 0, 0]], np.float32)
    weights = partition.compute_affinity_weights(affinities, np.array([4, 4, 2]), 2)
    np.testing.assert_allclose(weights, [[0.75, 0.125], [0, 0], [0.999, 0.999]], 1e-6)


@pytest.mark.parametrize(
    "select", [selection.select_forward_stagewise, selection.select_by_backward_elimination]
)
class TestSelection:
    def test_selects_enriched_regions_at_any_index(self, select):
        clicks = np.array([900, 100, 500, 95, 105, 100])
        assert select(clicks, np.full(6, 10_000), 3).nonzero()[0].tolist() == [0, 2]

    def test_requires_the_minimum_ratio(self, select):
        clicks, pairs = np.array([15_000, 10_000, 10_000]), np.full(3, 10**6)
        assert select(clicks, pairs, 1.2).tolist() == [True, False, False]
        assert not select(clicks, pairs, 2).any()

    @pytest.mark.parametrize("clicks", [[2, 0, 0], [0, 0, 0]])
    def test_requires_significance(self, select, clicks):
        assert not select(np.array(clicks), np.full(3, 50), 2).any()


@pytest.mark.parametrize("clicks", range(1, 12))
def test_is_enriched_equals_fishers_exact_test(clicks):
    p = stats.fisher_exact([[clicks, 40 - clicks], [10, 190]], alternative="greater").pvalue
    assert selection.is_enriched(np.array([clicks]), 40, 10, 200, 1).item() == (p < 0.05)


def test_the_core_is_the_nearest_unselected_items(regions):
    selected_count = regions.selected.sum()
    assert regions.selected[:selected_count].all() and 0 < selected_count < 5
    queue = regions.get_queue(0).astype(int)
    _, in_core = regions.locate(np.array([0]), queue[None])
    assert in_core[0].nonzero()[0].tolist() == list(
        range(10 * selected_count, 10 * selected_count + 15)
    )


def compute_expected_weights(data, regions, user):
    """Each item's 1 − w², whether it is in the core set, and whether it is in the queue."""
    weights, in_core, in_queue = (
        np.ones(data.n_items),
        np.zeros(data.n_items),
        np.zeros(data.n_items),
    )
    middle_ranks = np.arange(60) // 10 * 10 + 5.5
    queue, core_start = regions.get_queue(user), 10 * regions.selected.sum()
    weights[queue], in_queue[queue], in_core[queue[core_start : core_start + 15]] = (
        middle_ranks / (middle_ranks + 20),
        1,
        1,
    )
    weights[data.clicks[[user]].indices] = 0
    return weights, in_core, in_queue


def assert_drawn_from(drawn, expected):
    counts = np.bincount(drawn.ravel(), minlength=len(expected))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0] * drawn.size).pvalue > 1e-3


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_negatives_follow_their_weights(data, regions, share):
    users = np.tile([7, 3], 4000)
    drawn = regions.draw_negatives(users, 5, share, data.clicks, np.random.default_rng(0))
    for user in (7, 3):
        weights, in_core, _ = compute_expected_weights(data, regions, user)
        expected = (1 - share) * weights / weights.sum() + share * weights * in_core / (
            weights @ in_core
        )
        assert_drawn_from(drawn[users == user], expected)


def test_weak_positives_follow_w_squared(data, regions):
    weights, _, in_queue = compute_expected_weights(data, regions, 3)
    drawn = regions.draw_positives(np.full(4000, 3), 5, np.random.default_rng(0))
    assert_drawn_from(drawn, (1 - weights) * in_queue / ((1 - weights) @ in_queue))


@pytest.mark.parametrize("share", [0, 0.3])
def test_reweighted_pool_matches_the_draw_distribution(data, regions, share):
    users, pool = np.array([3, 7]), np.arange(0, 150, 2)
    unclicked = 1 - data.clicks[users][:, pool].toarray()
    reweighted = unclicked.copy()
    regions.reweight_pool(users, pool, reweighted, share)
    for user, row, total in zip(users, reweighted, unclicked.sum(axis=1), strict=True):
        weights, in_core, _ = (
            values[pool] for values in compute_expected_weights(data, regions, user)
        )
        expected = (1 - share) * weights / weights.sum() + share * weights * in_core / (
            weights @ in_core
        )
        np.testing.assert_allclose(row, total * expected, 1e-5)


def test_an_empty_core_falls_back_to_all_unclicked_items():
    data = make_interactions(np.eye(4))
    drawn = build_regions(data, RegionSettings()).draw_negatives(
        np.zeros(600, int), 5, 1.0, data.clicks, np.random.default_rng(0)
    )
    assert_drawn_from(drawn, np.array([0, 1, 1, 1]) / 3)


def test_only_regions(data):
    regions = build_regions(data, RegionSettings(queue_size=60, regions=6, only_regions="4+6"))
    drawn = regions.draw_negatives(
        np.zeros(500, int), 2, 1.0, data.clicks, np.random.default_rng(0)
    )
    assert set(drawn.ravel()) == {*regions.get_queue(0)[30:40], *regions.get_queue(0)[50:]}


def test_single_user_shard_and_networkx_builds_equal_the_full_build(data, regions):
    networkx_settings = SETTINGS.model_copy(update={"region_engine": "networkx"})
    shard = build_regions(data, SETTINGS, users=range(100, 200))
    assert len(shard.queues) == 100
    for other in (
        build_user_regions(data, SETTINGS, 150),
        shard,
        build_regions(data, networkx_settings),
    ):
        np.testing.assert_array_equal(other.get_queue(150), regions.get_queue(150))
        np.testing.assert_array_equal(other.selected, regions.selected)
        drawn = [
            r.draw_negatives(np.full(9, 150), 4, 0.5, data.clicks, np.random.default_rng(0))
            for r in (other, regions)
        ]
        np.testing.assert_array_equal(*drawn)


class TestCache:
    @pytest.fixture
    def build_calls(self, monkeypatch):
        calls, original = [], build._rank_held_out_clicks
        monkeypatch.setattr(
            build, "_rank_held_out_clicks", lambda *args: calls.append(1) or original(*args)
        )
        return calls

    def test_is_keyed_by_data_and_settings(self, data, tmp_path, build_calls):
        build_regions(data, SETTINGS, tmp_path)
        build_regions(data, SETTINGS.model_copy(update={"regions": 3}), tmp_path)
        assert len(build_calls) == 1
        build_regions(data, SETTINGS.model_copy(update={"similarity": "paper"}), tmp_path)
        build_regions(make_interactions(data.clicks.toarray()[::-1]), SETTINGS, tmp_path)
        assert len(build_calls) == 3

    @pytest.mark.parametrize("suffix", ["bin", "npz"])
    @pytest.mark.parametrize(
        "corrupt", [lambda b: b[:50], lambda b: b[:900] + b"\x7f" * 9 + b[909:]]
    )
    def test_corrupt_entry_is_rebuilt(self, data, regions, tmp_path, build_calls, suffix, corrupt):
        build_regions(data, SETTINGS, tmp_path)
        (path,) = tmp_path.glob(f"*.{suffix}")
        path.write_bytes(corrupt(path.read_bytes()))
        np.testing.assert_array_equal(
            build_regions(data, SETTINGS, tmp_path).queues, regions.queues
        )
        assert len(build_calls) == 2

    def test_stays_within_its_limit(self, data, tmp_path, monkeypatch):
        monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 100_000)  # two entries of 400 × 60 × 2 bytes
        for neighbours in (10, 11, 12, 13):
            build_regions(data, SETTINGS.model_copy(update={"neighbours": neighbours}), tmp_path)
        assert len(list(tmp_path.iterdir())) == 4
