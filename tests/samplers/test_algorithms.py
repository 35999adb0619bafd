"""Each sampler's defining behaviour, on fixed embeddings."""

import networkx as nx
import numpy as np
import pytest
from scipy import special, stats

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.graph import convert_to_graph
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.samplers.base import Context, Sampler
from ns4ar_tf.samplers.exposure import compute_amplification
from ns4ar_tf.samplers.mcns import find_depth_first_items
from ns4ar_tf.samplers.step import Step
from ns4ar_tf.testing import make_interactions

# User 0 clicked item 0 alone. Items 1 and 2 are 3 hops away, 3 is 5, and 4 and 5 are unreachable.
CLICKS = [[1, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]
SCORES = [1.5, -2.0, 2.0, 0.0, -1.0, 1.0]


def make_sampler(name, data=None, batch_size=1, **settings):
    sampler_class = SAMPLERS.load(name)
    settings = {"pool": 0} | settings if "pool" in sampler_class.Settings.model_fields else settings
    return sampler_class(
        data or make_interactions(CLICKS),
        sampler_class.Settings(**settings),
        Context(batch_size, dim=1),
    )


def make_step(sampler, scores=SCORES, seed=0, epoch=0, layers=None, **proposal):
    """A batch of user 0's click on item 0, in which item j scores scores[j]."""
    users = np.zeros(sampler.context.batch_size, np.int32)
    batch = sampler.draw(users, users, np.random.default_rng(seed)) | proposal
    batch |= {"users": users, "items": users, "epoch": epoch, "seed": np.int32([seed, 0])}
    items = tf.constant(np.float32(scores)[:, None])
    embeddings = Embeddings(tf.ones([sampler.data.n_users, 1]), items, item_layers=layers)
    return Step({k: tf.constant(v) for k, v in batch.items()}, embeddings)


def select_negatives(sampler, **options):
    return sampler.select(make_step(sampler, **options))


def assert_distribution(items, weights):
    counts, weights = np.bincount(np.ravel(items), minlength=len(weights)), np.array(weights, float)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-3


def test_uniform_draws_unclicked_items_equally():
    assert_distribution(
        select_negatives(make_sampler("uniform", batch_size=5000)).items, [0, 1, 1, 1, 1, 1]
    )


def test_popularity_draws_by_a_power_of_clicks():
    sampler = make_sampler("popularity", batch_size=5000, popularity_power=2)
    assert_distribution(select_negatives(sampler).items, [0, 1, 4, 1, 1, 1])


def test_base_class_replaces_clicked_candidates():
    class ClickedItemSampler(Sampler):
        def propose(self, users, items, rng):
            return {"candidates": items[:, None]}

    sampler = ClickedItemSampler(
        make_interactions(CLICKS), Sampler.Settings(), Context(5000, dim=1)
    )
    assert_distribution(select_negatives(sampler).items, [0, 1, 1, 1, 1, 1])


def test_dns_keeps_the_highest_scores():
    choice = select_negatives(make_sampler("dns", negatives=2), candidates=[[1, 5, 3, 2]])
    assert choice.items.numpy().tolist() == [[2, 5]]
    assert choice.scores.numpy().tolist() == [[2.0, 1.0]]


@pytest.mark.parametrize(("hardest", "weights"), [(2, [0, 0, 1, 0, 0, 1]), (9, [0, 1, 1, 1, 0, 1])])
def test_dns_mn_draws_evenly_among_the_hardest(hardest, weights):
    sampler = make_sampler("dns_mn", batch_size=3000, hardest=hardest)
    assert_distribution(select_negatives(sampler, candidates=[[1, 5, 3, 2]] * 3000).items, weights)


def test_in_batch_draws_for_each_click_from_the_other_clicks():
    users, items = np.int32([0, 1, 1, 2] * 1000), np.int32([0, 1, 2, 2] * 1000)
    drawn = make_sampler("in_batch").draw(users, items, np.random.default_rng(0))["candidates"]
    assert_distribution(drawn[users == 0], [0, 1, 2, 0, 0, 0])


class TestDENS:
    @pytest.fixture
    def sampler(self):
        """The click's gate is 3/4, and a negative n has the gate 3^n / (1 + 3^n)."""
        sampler = make_sampler("dens", warmup_epochs=2, gate_weight=0.5)
        sampler.gate_kernels.assign(np.log(3) * np.float32([0, 1, 1, 0]).reshape(4, 1, 1))
        return sampler

    @pytest.mark.parametrize(("epoch", "expected"), [(0, 5), (1, 3), (2, 4), (9, 4)])
    def test_warmup_shifts_from_the_irrelevant_part_to_the_least_relevant_item(
        self, sampler, epoch, expected
    ):
        # Items 1 to 5 score −2, 2, 0, −1, 1, and their relevant parts −0.2, 1.8, 0, −0.25, 0.75.
        assert (
            select_negatives(sampler, epoch=epoch, candidates=[[1, 2, 3, 4, 5]]).items == expected
        )

    def test_the_gates_learn_from_four_pairs(self, sampler):
        choice = select_negatives(sampler, candidates=[[2]])
        # The click's 1.5 splits into 1.125 and 0.375, and the negative's 2 into 1.8 and 0.2.
        margins = np.array([0.375 - 1.125, 1.8 - 0.2, 1.8 - 1.125, 0.375 - 0.2])
        assert choice.own_loss.numpy() == pytest.approx(0.5 * np.log1p(np.exp(margins)).mean())
        assert choice.scores == 2

    def test_sums_the_selected_item_of_each_layer(self, sampler):
        layers = np.float32([[0, 1, 0, 0, 0, 0], [0, 0, 2, 0, 0, 0]])
        tables = list(tf.constant(layers[:, :, None]))
        choice = select_negatives(sampler, layers=lambda: tables, candidates=[[1, 2]])
        assert choice.scores == 1 + 2


@pytest.mark.parametrize(
    ("positive", "expected"), [(19.0, 3), (1.0, 5), (0.0, 2), (-1.0, 2), (-9.0, 2)]
)
def test_ahns_selects_easier_negatives_for_higher_positive_scores(positive, expected):
    sampler = make_sampler("ahns", hardness_scale=2)  # the target score is 2 / (positive + 1)
    choice = select_negatives(sampler, scores=[positive, *SCORES[1:]], candidates=[[1, 2, 3, 4, 5]])
    assert choice.items.numpy().item() == expected


def test_mixgcf_mixes_the_hardest_item_of_each_layer_with_the_positive():
    layers = np.float32([[0, 4, 0, 0, 0, 0], [2, 0, 8, 0, 0, 0]])
    choice = select_negatives(
        make_sampler("mixgcf", batch_size=4000, candidates=200),
        scores=layers.sum(axis=0),
        layers=lambda: list(tf.constant(layers[:, :, None])),
    )
    # U(0, 4) + U(2, 8): its mean is 7 and its variance (16 + 36) / 12.
    assert np.mean(choice.scores) == pytest.approx(7, abs=0.1)
    assert np.var(choice.scores) == pytest.approx(52 / 12, rel=0.07)


def test_mcns_converges_to_its_target_across_batches():
    sampler = make_sampler(
        "mcns", batch_size=20_000, chain_steps=2, search_size=2, target_power=0.75
    )
    for seed in range(20):
        choice = select_negatives(sampler, seed=seed)
    assert_distribution(choice.items, [0, *special.expit(SCORES[1:]) ** 0.75])


def test_mcns_neighbourhoods_are_depth_first():
    data = make_interactions(np.random.default_rng(0).random((15, 12)) < 0.25)
    edges = [(matrix.indptr, matrix.indices) for matrix in (data.clicks, data.clickers)]
    for item, row in enumerate(find_depth_first_items(*edges, 5)):
        order = nx.dfs_preorder_nodes(convert_to_graph(data), ("item", item), sort_neighbors=sorted)
        reached = [index for sampler_class, index in order if sampler_class == "item"][1:] or [item]
        assert row.tolist() == np.resize(reached, 5).tolist()


class TestRecNS:
    @pytest.mark.parametrize("density", [0.01, 0.05])  # enumeration, rejection sampling
    def test_draws_uniformly_from_three_hops(self, density):
        clicks = np.random.default_rng(0).random((400, 150)) < density
        clicks[0, :3] = True
        data = make_interactions(clicks)
        expected = np.zeros(150)
        expected[
            [j for _, j in nx.descendants_at_distance(convert_to_graph(data), ("user", 0), 3)]
        ] = 1
        sampler = make_sampler("recns", data, negatives=1, candidates=4)
        rng, user = np.random.default_rng(0), np.zeros(1, np.int32)
        assert_distribution(
            [sampler.draw(user, user, rng)["candidates"] for _ in range(1500)], expected
        )

    def test_item_weights_count_candidate_draws(self):
        # The only 3-hop items: 2 for user 0, who has two clicks, and 0 for user 1, who has two.
        sampler = make_sampler(
            "recns", make_interactions([[1, 1, 0, 0], [0, 1, 1, 0]]), candidates=20
        )
        assert sampler.item_weights.tolist() == [41, 1, 41, 1]

    def test_scores_interpolate_the_user_and_the_positive(self):
        sampler = make_sampler("recns", batch_size=20_000, negatives=1, candidates=2)
        choice = select_negatives(
            sampler, scores=[-3.0, -1, 1, 0, 0, 0], candidates=[[1, 2]] * 20_000
        )
        query = np.linspace(0, 1, 1001) * 4 - 3  # a·1 + (1 − a)·(−3)
        first = special.expit(special.expit(-query) - special.expit(query)).mean()
        assert_distribution(choice.items, [0, first, 1 - first, 0, 0, 0])

    def test_merges_the_amplified_shown_item(self):
        sampler = make_sampler("recns", negatives=2, candidates=2)
        choice = select_negatives(
            sampler, candidates=[[1, 1]], shown=[[2, 5]], beta=np.float32([[1, 3]])
        )
        # Item 5 wins at 3 × 1. m = (−2 + 1) / 2, and each negative is (−2 + m) / 2.
        assert choice.scores.numpy().tolist() == [[-1.25, -1.25]]


def test_beta_counts_the_overlap():
    overlap = np.array([[1, 0, 1, 1], [0, 1, 0, 0]], bool)
    assert compute_amplification(overlap).tolist() == [[3, 1, 3, 3], [1, 1, 1, 1]]


class TestNS4AR:
    @pytest.mark.parametrize("share", [0, 0.5])
    def test_damps_a_pool_by_each_items_region(self, share):
        sampler = make_sampler(
            "ns4ar", pool=6, popularity_power=0, regions=3, half_rank=1, region_share=share
        )
        (weights,) = select_negatives(sampler).weights.numpy()
        # The queue is 1, 2, 3, and rank r weighs r / (r + 1).
        np.testing.assert_allclose(weights / weights[5], [0, 1 / 2, 2 / 3, 3 / 4, 1, 1], rtol=1e-5)

    def test_amplifies_shown_core_items_and_mixes_in_the_highest(self):
        shown = np.zeros((4, 6))
        shown[0, [1, 5]] = 1
        data = make_interactions(CLICKS, shown)
        sampler = make_sampler("ns4ar", data, shown_weight=0.25, candidates=12, core_fraction=1)
        step = make_step(sampler, scores=[0, 0.8, 0, 4, 0, 1])
        shown_items = step.batch["shown"].numpy()[0]
        assert set(shown_items) == {1, 5}  # only item 1 is in the queue, and so in the core
        assert (
            step.batch["beta"][0].numpy().tolist()
            == np.where(shown_items == 1, sum(shown_items == 1), 1).tolist()
        )
        step.batch["candidates"] = tf.constant([[2, 3]])
        assert sampler.select(step).scores.numpy().item() == pytest.approx(0.75 * 4 + 0.25 * 0.8)

    def test_without_impressions_of_a_user_nothing_is_mixed_in(self):
        shown = np.zeros((4, 6))
        shown[1, 5] = 1
        sampler = make_sampler("ns4ar", make_interactions(CLICKS, shown), shown_weight=0.5)
        assert select_negatives(sampler, candidates=[[3, 5]]).scores.numpy().item() == 1


class TestSRNS:
    def test_warmup_shifts_from_the_highest_score_to_the_highest_variance(self):
        sampler = make_sampler("srns", memory=2, warmup_epochs=10)
        for epoch in range(5):
            past = np.tile(np.float32([0, 4 * (-1) ** epoch, 2, 0, 0, 0])[:, None], 2)
            sampler.end_epoch(epoch, lambda past=past: (np.ones((4, 2), np.float32), past))
        for epoch, expected in [(0, 2), (10, 1)]:
            sampler.memory.assign(np.tile([1, 2], (4, 1)))
            assert select_negatives(sampler, epoch=epoch).items.numpy().item() == expected

    def test_memory_keeps_high_scores_of_this_user_only(self):
        sampler = make_sampler("srns", memory=2, memory_temperature=0.01)
        sampler.memory.assign(np.tile([1, 2], (4, 1)))
        select_negatives(sampler, candidates=[[3, 4, 5]])
        assert sampler.memory.numpy().tolist() == [[2, 5], [1, 2], [1, 2], [1, 2]]


@pytest.mark.parametrize(("shown_item", "expected_item"), [(4, 4), (None, 2)])
def test_simns_generator_learns_to_prefer_shown_or_else_hard_items(shown_item, expected_item):
    shown = np.zeros((4, 6))
    shown[0, shown_item] = shown_item is not None
    sampler = make_sampler(
        "simns", make_interactions(CLICKS, shown), batch_size=128, kernel_share=0.25
    )
    optimizer = keras.optimizers.Adam(0.03)
    for seed in range(60):
        with tf.GradientTape() as tape:
            choice = select_negatives(sampler, seed=seed)
        weights = sampler.trainable_variables
        optimizer.apply(tape.gradient(choice.own_loss, weights), weights)
    assert np.mean(choice.items.numpy() == expected_item) > 0.9
