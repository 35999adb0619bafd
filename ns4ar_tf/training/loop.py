"""Keras's `fit` and `evaluate`, deterministic to the bit, for models on the CSR op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.encoders.products import restore_gradient_registry
from ns4ar_tf.errors import InputError

type Batch = dict[str, tf.Tensor]
type Logs = dict[str, tf.Tensor]


@contextmanager
def disable_grappler() -> Iterator[None]:
    """Grappler rewrites large sums to add in order of arrival, which is not deterministic."""
    options = tf.config.optimizer.get_experimental_options()
    was_disabled = options.get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": was_disabled})


class DeterministicModel(keras.Model):
    """A model whose `call` gives the mean loss of a batch, and whose weights all exist at once."""

    train_function: Any
    test_function: Any
    steps_per_execution: int

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.compute_dtype != "float32":
            raise InputError(
                f"The sparse products need float32, and Keras's policy is {self.dtype_policy.name}."
                ' Call keras.config.set_dtype_policy("float32") first.'
            )
        # Keras would scan a dict for layers. `call` puts tensors in `step_tensors`, and after
        # each step of `fit`, `step_values` has their values.
        object.__setattr__(self, "step_tensors", {})
        object.__setattr__(self, "step_values", {})

    def compile(self, optimizer: Any = None, **options: Any) -> None:
        """As in Keras. Without an `optimizer`, the model keeps its own."""
        for name in ("loss", "loss_weights", "metrics", "weighted_metrics"):
            if options.get(name) is not None:
                raise InputError(
                    f"compile() cannot take {name}: a batch has no labels. Choose the loss with "
                    "the setting 'loss', and add terms or metrics in compute_loss."
                )
        if options.get("jit_compile") is True:
            raise InputError("XLA cannot compile the sparse products. Drop jit_compile=True.")
        with self.distribute_strategy.scope():
            super().compile(optimizer or self.optimizer, **options | {"jit_compile": False})

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras skips this on loading unless a model with its own `compile` defines it."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, *args: Any, **options: Any) -> keras.callbacks.History:
        epoch_lengths = [options.get("steps_per_epoch") or _count_batches(x)]
        if (validation := options.get("validation_data")) is not None:
            epoch_lengths.append(options.get("validation_steps") or _count_batches(validation))
        with disable_grappler(), self._align_steps_per_execution(*epoch_lengths):
            return super().fit(x, *args, **{"shuffle": False} | options)  # the pipeline shuffles

    def evaluate(self, x: Any = None, *args: Any, **options: Any) -> Any:
        with (
            disable_grappler(),
            self._align_steps_per_execution(options.get("steps") or _count_batches(x)),
        ):
            return super().evaluate(x, *args, **options)

    def compute_loss(
        self,
        x: Any = None,
        y: None = None,
        y_pred: tf.Tensor | None = None,
        sample_weight: None = None,
        training: bool = True,
    ) -> tf.Tensor:
        """The batch's mean loss, plus every term from `add_loss` and from regularisers.

        Args:
            x: The batch.
            y: Always None: a batch has no labels.
            y_pred: What `call` returned for the batch. By default, it is called.
            sample_weight: Always None.
            training: Whether noise and dropout are on.
        """
        loss = self(x, training=training) if y_pred is None else y_pred
        return sum(map(tf.reduce_sum, self.losses), loss)

    def train_step(self, batch: Batch) -> Logs:
        with tf.GradientTape() as tape:
            loss = self._compute_loss(batch, None, self(batch, training=True), training=True)
            # The optimizer sums the replicas' gradients.
            replica_loss = loss / tf.distribute.get_strategy().num_replicas_in_sync
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(replica_loss, weights), weights)
        return self._update_metrics(loss)

    def test_step(self, batch: Batch) -> Logs:
        loss = self._compute_loss(batch, None, self(batch, training=False), training=False)
        return self._update_metrics(loss)

    def _update_metrics(self, loss: tf.Tensor) -> Logs:
        next(metric for metric in self.metrics if metric.name == "loss").update_state(loss)
        return self.get_metrics_result()

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self.train_function = self._make_step_function(self.train_step, self.step_values)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self.test_function = self._make_step_function(self.test_step, {})

    def _make_step_function(
        self, step: Callable[[Batch], Logs], step_values: Batch
    ) -> Callable[[Any], Logs]:
        """Unlike Keras's, this fills `step_values` and needs no reduction across workers."""
        strategy = self.distribute_strategy

        @restore_gradient_registry()
        def run_step(data: Any) -> tuple[Logs, Batch]:
            batch, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
            if labels is not None or weights is not None:
                raise InputError("A batch takes no labels or weights. Pass the pipeline's alone.")
            self.step_tensors.clear()
            logs = strategy.experimental_local_results(strategy.run(step, (batch,)))[0]
            return logs, dict(self.step_tensors)

        def trace(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
            if self.run_eagerly:
                return function
            return tf.function(function, autograph=False, reduce_retracing=True)

        run_batch, run_next_batch = (
            trace(run_step),
            trace(lambda iterator: run_step(next(iterator))),
        )

        def execute(iterator: Any) -> Logs:
            if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                for _ in range(self.steps_per_execution):
                    logs, values = run_next_batch(iterator)
                    step_values.update(values)
                return logs
            return run_batch(next(iterator))[0]  # from train_on_batch or test_on_batch

        return execute

    @contextmanager
    def _align_steps_per_execution(self, *epoch_lengths: int) -> Iterator[None]:
        """Lowers `steps_per_execution` until it divides the epochs: Keras would run past them."""
        requested = self.steps_per_execution
        while any(length % self.steps_per_execution for length in epoch_lengths):
            self.steps_per_execution -= 1
        try:
            yield
        finally:
            self.steps_per_execution = requested

    def _maybe_symbolic_build(self, *args: Any, **options: Any) -> None:
        """All weights exist already, and Keras's symbolic build fails on several workers."""


def _count_batches(batches: Any) -> int:
    """The number of batches, or 1 if it is not known."""
    return max(1, int(batches.cardinality())) if isinstance(batches, tf.data.Dataset) else 1
