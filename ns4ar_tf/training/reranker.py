"""Trains the reranker's network by a softmax over each user's candidates."""

from dataclasses import replace

import numpy as np
from scipy import special

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.ranking.examples import RankingExamples
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.training.loop import disable_grappler
from ns4ar_tf.training.optimizers import FusedAdam
from ns4ar_tf.utils.deadline import check_deadline
from ns4ar_tf.utils.parallel import split_into_slices

_HIDDEN_UNITS, _BATCH_SIZE, _LEARNING_RATE = 32, 64, 0.01
# The L2 penalty, and the factor on the trained adjustment. Between periods the best adjustment
# drifts, and half of it gains in more of them than all of it does.
_REGULARIZATION, _REGULARIZATION_UNDER_DRIFT = (0.001, 1.0), (0.015, 0.5)
_MAX_EPOCHS, _EARLY_STOPPING_EPOCHS = 20, 4
_AVERAGE_MOMENTUM = 0.97  # of the moving average of the weights, which is validated and kept
_PADDING_SCORE = -1e4

type Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # standard scores, retrieval scores, targets


def train_reranker(
    reranker: NeuralReranker,
    weights: np.ndarray,
    examples: RankingExamples,
    seed: int,
    validation: RankingExamples | None = None,
    expects_drift: bool = False,
) -> NeuralReranker:
    """`reranker` with a trained network.

    Args:
        reranker: Standardises the inputs. Without `validation`, training runs for its `epochs`.
        weights: [inputs], the retriever's weights, whose sum the network adjusts.
        examples: The training examples.
        seed: Seeds the initial weights and the order of the examples.
        validation: Training stops early on these, and keeps the best epoch.
        expects_drift: Whether the reranker will serve a later period than those of `examples`.
    """

    def make_batches(rows: RankingExamples) -> list[Batch]:
        mean_weight = rows.targets.sum(axis=1).mean()
        order = np.random.default_rng(seed).permutation(len(rows))
        return [
            (
                reranker.standardize(batch.inputs),
                np.where(batch.is_candidate, batch.inputs @ weights, np.float32(_PADDING_SCORE)),
                batch.targets / mean_weight,
            )
            for batch in (rows[order[each]] for each in split_into_slices(len(rows), _BATCH_SIZE))
        ]

    l2, shrinkage = _REGULARIZATION_UNDER_DRIFT if expects_drift else _REGULARIZATION
    trainer = _NetworkTrainer(len(weights), seed, l2)
    batches = [tuple(map(tf.constant, batch)) for batch in make_batches(examples)]
    if validation is None:
        for _ in range(reranker.epochs):
            trained = set_network_weights(reranker, trainer.train_epoch(batches))
    else:
        validation_batches, losses = make_batches(validation), []
        for epoch in range(1, _MAX_EPOCHS + 1):
            candidate = set_network_weights(reranker, trainer.train_epoch(batches))
            losses.append(_compute_loss(candidate, validation_batches, l2))
            if (best_epoch := int(np.argmin(losses)) + 1) == epoch:
                trained = replace(candidate, epochs=epoch)
            elif epoch - best_epoch >= _EARLY_STOPPING_EPOCHS:
                break
    return replace(trained, linear=shrinkage * trained.linear, output=shrinkage * trained.output)


def build_network(input_count: int, seed: int, l2: float = 0) -> keras.Model:
    """From standardised inputs [rows, `input_count`] to adjustments [rows, 1], which start at 0.

    `seed` seeds the hidden layer, and `l2` penalises the kernels.
    """

    def make_layer(units: int, name: str, **options: object) -> keras.layers.Dense:
        regularizer = keras.regularizers.L2(l2)
        return keras.layers.Dense(units, name=name, kernel_regularizer=regularizer, **options)

    inputs, initializer = keras.Input((input_count,)), keras.initializers.GlorotUniform(seed)
    hidden = make_layer(_HIDDEN_UNITS, "hidden", activation="relu", kernel_initializer=initializer)
    linear, output = (
        make_layer(1, name, use_bias=False, kernel_initializer="zeros")
        for name in ("linear", "output")
    )
    return keras.Model(inputs, linear(inputs) + output(hidden(inputs)))


def set_network_weights(reranker: NeuralReranker, weights: dict[str, np.ndarray]) -> NeuralReranker:
    """`reranker` with the `weights` of `build_network`, by their Keras paths."""
    return replace(
        reranker,
        linear=weights["linear/kernel"][:, 0],
        hidden=weights["hidden/kernel"],
        hidden_bias=weights["hidden/bias"],
        output=weights["output/kernel"][:, 0],
    )


class _NetworkTrainer:
    """A custom loop: the step is so small that most of the time of `Model.fit` is overhead."""

    def __init__(self, input_count: int, seed: int, l2: float) -> None:
        self._model = build_network(input_count, seed, l2)
        self._optimizer = FusedAdam(_LEARNING_RATE)
        self._optimizer.build(self._model.weights)
        self._averages = {weight.path: tf.Variable(weight) for weight in self._model.weights}
        shapes = (None, None, input_count), (None, None), (None, None)
        with disable_grappler():
            step = tf.function(self._train_step, autograph=False)
            self._run_step = step.get_concrete_function(*map(tf.TensorSpec, shapes))

    def train_epoch(self, batches: list[tuple[tf.Tensor, ...]]) -> dict[str, np.ndarray]:
        """Returns the moving average of each weight."""
        check_deadline()
        with disable_grappler():
            for batch in batches:
                self._run_step(*batch)
        return {path: average.numpy() for path, average in self._averages.items()}

    def _train_step(self, inputs: tf.Tensor, scores: tf.Tensor, targets: tf.Tensor) -> None:
        model = self._model
        with tf.GradientTape() as tape:
            adjustments = model(tf.reshape(inputs, [-1, inputs.shape[2]]))
            logits = scores + tf.reshape(adjustments, tf.shape(scores))
            user_losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)
            loss = tf.add_n([tf.reduce_mean(user_losses), *model.losses])
        momentum = _AVERAGE_MOMENTUM * tf.cast(self._optimizer.iterations > 0, tf.float32)
        self._optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        for average, weight in zip(self._averages.values(), model.weights, strict=True):
            average.assign(momentum * average + (1 - momentum) * weight)


def _compute_loss(reranker: NeuralReranker, batches: list[Batch], l2: float) -> float:
    """The loss of `_NetworkTrainer`, for the network of `reranker`."""
    user_losses = []
    for inputs, scores, targets in batches:
        logits = scores + reranker.apply_layers(inputs)
        user_losses.append(-(targets * special.log_softmax(logits, axis=1)).sum(axis=1))
    kernels = reranker.linear, reranker.hidden, reranker.output
    return float(np.concatenate(user_losses).mean() + l2 * sum((k**2).sum() for k in kernels))
