"""Pytest suites that every sampler, encoder and loss must pass, built-in or custom:

from ns4ar_tf.testing import SamplerContract

class TestMine(SamplerContract):
    sampler = MySampler
"""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
from scipy import sparse

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders import ENCODERS
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.model import LossModel
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.trainer import build, train


def make_interactions(clicks: Any, shown: Any = None) -> Interactions:
    """Build interactions from dense users × items arrays of 0 and 1.

    Args:
        clicks: The clicked pairs.
        shown: The shown pairs, or None. Clicked pairs are removed from them.
    """
    clicked = np.asarray(clicks, bool)
    unclicked = np.zeros_like(clicked) if shown is None else np.asarray(shown, bool) & ~clicked
    return Interactions.from_matrices(
        *(sparse.csr_array(m.astype(np.float32)) for m in (clicked, unclicked))
    )


def make_edge_case_interactions(users: int, items: int, impressions: bool = True) -> Interactions:
    """Build random interactions whose first four users are edge cases.

    They clicked every item, all but the last, none, and only the last.

    Args:
        users: The number of users, at least 4.
        items: The number of items.
        impressions: Whether some unclicked items are shown.
    """
    rng = np.random.default_rng(users)
    clicks = rng.random((users, items)) < 0.3
    clicks[0], clicks[1], clicks[2], clicks[3] = True, True, False, False
    clicks[1, -1], clicks[3, -1] = False, True
    return make_interactions(clicks, (rng.random(clicks.shape) < 0.2) & impressions)


def make_clustered_interactions() -> tuple[Interactions, np.ndarray]:
    """Build two user clusters that each click half of the items; also return that pair mask."""
    in_cluster = (np.arange(60) % 2)[:, None] == np.arange(40) % 2
    rng = np.random.default_rng(0)
    clicks = in_cluster & (rng.random(in_cluster.shape) < 0.4)
    clicks |= ~in_cluster & (rng.random(in_cluster.shape) < 0.03)  # connects the clusters
    return make_interactions(clicks, ~in_cluster & (rng.random(in_cluster.shape) < 0.2)), in_cluster


class _VectorRecorder(keras.callbacks.Callback):
    """Records the model's vectors after each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.user_vectors: list[np.ndarray] = []
        self.item_vectors: list[np.ndarray] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        users, items = self.model.vectors()
        self.user_vectors.append(users)
        self.item_vectors.append(items)


class _Contract:
    settings: ClassVar[dict[str, Any]] = {}

    @pytest.fixture(autouse=True)
    def _use_temporary_cache(self, tmp_path: Path) -> None:
        self._cache_dir = str(tmp_path / "cache")

    def _get_component_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def make_config(self, **settings: Any) -> Config:
        defaults = {"dim": 8, "batch_size": 64, "loss": "bpr", "averaging": 0}
        return Config.of(self._get_component_settings() | self.settings | settings, defaults)

    def assert_step_updates_tables(self, data: Interactions, **settings: Any) -> None:
        model, pipeline = build(data, self.make_config(**settings), self._cache_dir)
        before = model.encoder.get_weights()
        loss = model.train_step(_get_first_batch(pipeline))["loss"]
        after = model.encoder.get_weights()
        assert np.isfinite(loss) and all(np.isfinite(weights).all() for weights in after)
        assert not np.array_equal(before[0], after[0]) and not np.array_equal(before[1], after[1])

    @pytest.fixture(scope="class")
    @classmethod
    def reference_run(cls, tmp_path_factory: pytest.TempPathFactory) -> _VectorRecorder:
        """One uninterrupted training for two tests: tracing the train step is slow."""
        recorder = _VectorRecorder()
        options = TrainingOptions(None, str(tmp_path_factory.mktemp("cache")), [recorder])
        config = cls().make_config(epochs=25, averaging=0)
        train(make_clustered_interactions()[0], config, "train", options)
        return recorder

    def test_learns_user_clusters(self, reference_run: _VectorRecorder) -> None:
        data, in_cluster = make_clustered_interactions()
        scores = reference_run.user_vectors[-1] @ reference_run.item_vectors[-1].T
        unclicked = data.clicks.toarray() == 0
        user_aucs = [
            (row[is_in_cluster & is_unclicked, None] > row[~is_in_cluster & is_unclicked]).mean()
            for row, is_in_cluster, is_unclicked in zip(scores, in_cluster, unclicked, strict=True)
        ]
        assert np.mean(user_aucs) > 0.7, "unclicked items of a user's cluster should rank first"

    def test_resumed_run_equals_uninterrupted_run(
        self, reference_run: _VectorRecorder, tmp_path: Path
    ) -> None:
        """Fails on any state outside `add_weight`, and on any randomness that is not passed in."""
        data, config = make_clustered_interactions()[0], self.make_config(epochs=4, averaging=0)
        interrupt = _make_interrupt_callback(epoch=2)
        with pytest.raises(KeyboardInterrupt):
            train(data, config, "train", TrainingOptions(tmp_path, self._cache_dir, [interrupt]))
        assert (tmp_path / "checkpoint-train.npz").exists()
        resumed = train(data, config, "train", TrainingOptions(tmp_path, self._cache_dir))
        np.testing.assert_array_equal(resumed.item_vectors, reference_run.item_vectors[3])


class SamplerContract(_Contract):
    """Set `sampler` to a class, a name or an import path, and `settings` if it needs any."""

    sampler: ClassVar[Any]

    def _get_component_settings(self) -> dict[str, Any]:
        return {"sampler": self.sampler}

    @pytest.mark.parametrize("loss", ["bpr", "softmax"])
    @pytest.mark.parametrize("shape", [(30, 9), (9, 30), (12, 12)])
    def test_never_selects_a_clicked_item(self, shape: tuple[int, int], loss: str) -> None:
        data = make_edge_case_interactions(*shape)
        model, pipeline = build(data, self.make_config(loss=loss), self._cache_dir)
        clicks = data.clicks.toarray()
        for batch in pipeline.dataset(epochs=2):
            users = batch["users"].numpy()
            assert clicks[users, batch["items"]].all(), "every positive is a click"
            assert 0 not in users, "a user who clicked everything has no negative"
            items, has_weight = _select_negatives(model, batch)
            assert items.min() >= 0 and items.max() < data.n_items
            assert has_weight.any(axis=1).all(), "every click has a negative"
            assert not (clicks[users[:, None], items] * has_weight).any()

    def test_small_pool_gives_clicked_items_zero_weight(self) -> None:
        if not hasattr(self.make_config().sampler, "pool"):
            pytest.skip("this sampler has no pool")
        data = make_edge_case_interactions(30, 12)
        model, pipeline = build(data, self.make_config(loss="softmax", pool=4), self._cache_dir)
        clicks = data.clicks.toarray()
        for batch in pipeline.dataset(epochs=2):
            items, has_weight = _select_negatives(model, batch)
            assert has_weight.any()
            assert not (clicks[batch["users"][:, None], items] * has_weight).any()

    @pytest.mark.parametrize("impressions", [True, False])
    @pytest.mark.parametrize("loss", LOSSES.built_in)
    def test_trains_with_every_loss(self, loss: str, impressions: bool) -> None:
        self.assert_step_updates_tables(make_edge_case_interactions(14, 11, impressions), loss=loss)

    @pytest.mark.parametrize("encoder", ENCODERS.built_in)
    def test_trains_with_every_encoder(self, encoder: str) -> None:
        self.assert_step_updates_tables(make_edge_case_interactions(14, 11), encoder=encoder)


class EncoderContract(_Contract):
    """Set `encoder` to a class, a name or an import path, and `settings` if it needs any."""

    encoder: ClassVar[Any]

    def _get_component_settings(self) -> dict[str, Any]:
        return {"encoder": self.encoder, "sampler": "uniform"}

    @pytest.mark.parametrize("shape", [(30, 9), (9, 30)])
    def test_gives_every_node_a_finite_vector(self, shape: tuple[int, int]) -> None:
        clicks = make_edge_case_interactions(*shape).clicks.toarray()
        clicks[:, 0] = 0
        encoder = build(make_interactions(clicks), self.make_config())[0].encoder
        users, items = (side.numpy() for side in encoder.call())
        assert (users.shape, items.shape) == tuple((rows, encoder.output_dim) for rows in shape)
        assert np.isfinite(users).all() and np.isfinite(items).all()

    def test_the_seed_sets_the_initial_weights(self) -> None:
        data = make_edge_case_interactions(14, 11)
        first, repeated, other = (
            build(data, self.make_config(seed=seed))[0].vectors()[1] for seed in (1, 1, 2)
        )
        assert np.array_equal(first, repeated) and not np.array_equal(first, other)

    def test_noise_is_off_outside_training(self) -> None:
        model = build(make_edge_case_interactions(14, 11), self.make_config())[0]
        np.testing.assert_array_equal(model.vectors()[1], model.vectors()[1])

    def test_item_layers_sum_to_the_items(self) -> None:
        model = build(make_edge_case_interactions(14, 11), self.make_config())[0]
        embeddings = model.encoder.embed()
        np.testing.assert_allclose(tf.add_n(embeddings.layers()), embeddings.items, atol=1e-6)

    @pytest.mark.parametrize("loss", LOSSES.built_in)
    def test_trains_with_every_loss(self, loss: str) -> None:
        self.assert_step_updates_tables(make_edge_case_interactions(14, 11), loss=loss)


class LossContract(_Contract):
    """Set `loss` to a class, a name or an import path, and `settings` if it needs any."""

    loss: ClassVar[Any]

    def _get_component_settings(self) -> dict[str, Any]:
        return {"loss": self.loss, "sampler": "uniform"}

    def _make_loss(self) -> Any:
        config = self.make_config()
        return LOSSES.load(config.training.loss)(config.loss)

    def _compute_losses(self, positive: Any, scores: Any, **fields: Any) -> np.ndarray:
        tensors = {name: tf.constant(value) for name, value in fields.items()}
        choice = Choice(None, tf.constant(scores), **tensors)
        return self._make_loss().call(tf.constant(positive), choice).numpy()

    def test_returns_one_loss_per_positive(self) -> None:
        scores = [[0.6, 0.3, 0.4], [0.1, 0.5, 0.3]]
        losses = self._compute_losses([[0.2, 0.0], [-0.1, 0.1]], scores)
        assert losses.shape == (2, 2)
        np.testing.assert_allclose(
            losses[:, 1:], self._compute_losses([[0.0], [0.1]], scores), 1e-5
        )

    def test_gradient_raises_the_positive_and_lowers_the_negative(self) -> None:
        positive, scores = tf.constant([[0.0]]), tf.constant([[0.5]])
        with tf.GradientTape() as tape:
            tape.watch([positive, scores])
            value = self._make_loss()(positive, Choice(None, scores))
        positive_gradient, negative_gradient = map(
            tf.convert_to_tensor, tape.gradient(value, [positive, scores])
        )
        assert positive_gradient.numpy().item() < 0 < negative_gradient.numpy().item()

    def test_ignores_a_negative_of_weight_zero(self) -> None:
        """A shared pool may contain a user's clicked items, with weight 0."""
        high, low = (
            self._compute_losses([[0.2]], [[0.6, s]], weights=[[1.0, 0.0]]) for s in (0.9, -0.9)
        )
        np.testing.assert_allclose(high, low, 1e-6)

    def test_clicks_can_share_a_row_of_negatives(self) -> None:
        positive, rows = [[0.2], [0.0], [-0.3]], [1, 0, 1]
        scores = np.array([[0.6, 0.3], [0.1, 0.5]], np.float32)
        weights = np.array([[1, 2], [3, 1]], np.float32)
        shared = self._compute_losses(positive, scores, weights=weights, rows=rows)
        expanded = self._compute_losses(positive, scores[rows], weights=weights[rows])
        np.testing.assert_allclose(shared, expanded, 1e-6)

    def test_stays_finite_on_large_scores(self) -> None:
        assert np.isfinite(self._compute_losses([[-30.0], [30.0]], [[30.0], [-30.0]])).all()

    def test_config_round_trips(self) -> None:
        loss = self._make_loss()
        assert type(loss).from_config(loss.get_config()).settings == loss.settings

    @pytest.mark.parametrize("pool", [0, 8])
    def test_trains_with_and_without_a_pool(self, pool: int) -> None:
        self.assert_step_updates_tables(make_edge_case_interactions(14, 11), pool=pool)


def _get_first_batch(pipeline: Any) -> dict[str, tf.Tensor]:
    return {
        name: tf.constant(array[0]) for name, array in pipeline.draw_batches(0, slice(0, 1)).items()
    }


def _select_negatives(
    model: LossModel, batch: dict[str, tf.Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each click's negatives [B, k], and a mask of those with a positive weight."""
    choice = model.sampler.select(Step(batch, model.encoder.embed()))
    weights = tf.ones_like(choice.scores) if choice.weights is None else choice.weights
    items = tf.broadcast_to(choice.items, weights.shape)
    return choice.by_click(items).numpy(), choice.by_click(weights).numpy() > 0


def _make_interrupt_callback(epoch: int) -> Any:
    def interrupt(current: int, logs: Any) -> None:
        if current == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=interrupt)
