"""Keras optimizers, with Adam on TensorFlow's fused kernel."""

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.training.settings import TrainSettings


@keras.saving.register_keras_serializable("ns4ar_tf")
class FusedAdam(keras.optimizers.Adam):
    """Adam in one pass over the weights, where Keras's implementation makes about ten."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: float) -> None:
        momentum, velocity, step = self._get_slots(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )

    def _get_slots(self, variable: tf.Variable) -> tuple[tf.Variable, tf.Variable, tf.Tensor]:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        return self._momentums[index].value, self._velocities[index].value, step


@keras.saving.register_keras_serializable("ns4ar_tf")
class LazyAdam(FusedAdam):
    """Updates only the rows that a step touched, so that it never passes over a whole table."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: float) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        momentum, velocity, step = self._get_slots(variable)
        rows, groups = tf.unique(gradient.indices)  # replicas may name the same row
        values = tf.math.unsorted_segment_sum(gradient.values, groups, tf.size(rows))
        mean = self.beta_1 * tf.gather(momentum, rows) + (1 - self.beta_1) * values
        square = self.beta_2 * tf.gather(velocity, rows) + (1 - self.beta_2) * tf.square(values)
        rate = learning_rate * tf.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        momentum.scatter_update(tf.IndexedSlices(mean, rows))
        velocity.scatter_update(tf.IndexedSlices(square, rows))
        variable.scatter_sub(tf.IndexedSlices(rate * mean / (tf.sqrt(square) + self.epsilon), rows))


def make_optimizer(settings: TrainSettings) -> keras.optimizers.Optimizer:
    """The optimizer that `settings` names, at its learning rate."""
    if settings.optimizer == "sgd":
        return keras.optimizers.SGD(settings.learning_rate)
    # Keras's ε of 1e-7 would dominate the gradients of a mean over a large batch.
    return (LazyAdam if settings.fanout else FusedAdam)(settings.learning_rate, epsilon=1e-9)
