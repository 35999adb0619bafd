"""TensorBoard logs: each epoch's metrics, and the run's settings as hyperparameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.persistence import outputs
from ns4ar_tf.training.state import TrainingState


class TensorBoardLogger(keras.callbacks.Callback):
    """Writes the history of `state` and the `settings` to `directory`."""

    def __init__(self, state: TrainingState, directory: Path, settings: dict[str, Any]) -> None:
        super().__init__()
        self._state, self._directory, self._settings = state, directory, settings

    def on_train_begin(self, logs: Any = None) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams

        # A resumed run repeats the epochs after its checkpoint, so the log is rewritten.
        outputs.remove_logs(self._directory)
        with self._convert_errors():
            self._writer = tf.summary.create_file_writer(str(self._directory), max_queue=1000)
            with self._writer.as_default():
                hparams(
                    {
                        name: value if isinstance(value, int | float | str) else str(value)
                        for name, value in self._settings.items()
                    }
                )
        for epoch in range(len(self._state.history)):
            self.on_epoch_end(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._convert_errors(), self._writer.as_default(step=epoch + 1):
            for name, value in self._state.history[epoch].items():
                tf.summary.scalar(name, value)
            self._writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        with self._convert_errors():
            self._writer.close()

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:  # how TensorFlow reports a full disk
            reason = error.message.splitlines()[0].rpartition(";")[2].strip()
            raise OSError(f"Cannot write to {self._directory}: {reason}") from None
