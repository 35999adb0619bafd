"""The model supports the Keras API, or raises a one-line `InputError`."""

import numpy as np
import pytest
from scipy.special import logsumexp

import ns4ar_tf as ns
from examples.squared_hinge import SquaredHinge
from examples.xsimgcl import XSimGCL
from ns4ar_tf.backend import keras, tf
from ns4ar_tf.testing import EncoderContract, make_clustered_interactions, make_interactions
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.model import LossModel
from ns4ar_tf.training.state import TrainingState
from ns4ar_tf.training.trainer import build

DATA = make_clustered_interactions()[0]
SMALL_SETTINGS = {"dim": 4, "batch_size": 80, "sampler": "uniform", "loss": "bpr", "encoder": "mf"}
PLAIN_SGD = {"optimizer": "sgd", "learning_rate": 0.1, "l2": 0}


def build_model(data=DATA, model_class=LossModel, **settings):
    return build(data, Config.of(SMALL_SETTINGS | settings), model_class=model_class)


def fit_history(model, pipeline, epochs=1, **options):
    steps = pipeline.steps_per_epoch
    options |= {"epochs": epochs, "steps_per_epoch": steps, "verbose": 0}
    return model.fit(pipeline.dataset(epochs), **options).history


class DropoutEncoder(ns.Encoder):
    """Stock layers, with no seeds, no `training` and nothing built."""

    def __init__(self, data, settings=None, seed=0):
        super().__init__(data, settings, seed)
        self.dense = keras.layers.Dense(self.settings.dim)
        self.dropout = keras.layers.Dropout(0.25)

    def propagate(self, graph, users, items):
        return ns.Embeddings(self.dropout(users), items + 0.1 * self.dense(items))


class TestStockLayers(EncoderContract):
    encoder = DropoutEncoder


def test_dropout_is_on_only_in_training_and_a_dense_layer_learns():
    model, pipeline = build_model(encoder=DropoutEncoder)
    batch = next(iter(pipeline.dataset()))
    assert model(batch, training=True) != model(batch, training=True)
    assert model(batch) == model(batch)
    np.testing.assert_array_equal(model.vectors()[0][:, :-1], model.encoder.user_table)
    before = model.encoder.dense.kernel.numpy()
    model.train_on_batch(batch)
    assert np.abs(model.encoder.dense.kernel - before).max() > 0.005


@pytest.mark.parametrize("method", ["add_loss", "regulariser", "compute_loss"])
def test_an_added_term_is_logged_and_trained_on(method):
    class PenalizedEncoder(ns.Encoder):
        def __init__(self, *args):
            super().__init__(*args)
            penalty = keras.regularizers.L2(1) if method == "regulariser" else None
            self.extra = self.add_weight(shape=(), initializer="ones", regularizer=penalty)

        def propagate(self, graph, users, items):
            self.add_loss(self.extra**2 * (method == "add_loss"))
            return ns.Embeddings(users, items)

    class CustomModel(LossModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            extra = self.encoder.extra**2 * (method == "compute_loss")
            return super().compute_loss(x, y, y_pred, sample_weight) + extra

    model, pipeline = build_model(
        make_interactions([[1, 0]]), CustomModel, encoder=PenalizedEncoder, **PLAIN_SGD
    )
    model.encoder.user_table.assign(np.zeros((1, 4)))
    assert fit_history(model, pipeline)["loss"] == pytest.approx([np.log(2) + 1])
    assert model.encoder.extra.numpy() == pytest.approx(1 - 0.1 * 2)


def test_fit_calls_an_overridden_train_step():
    class CustomStepModel(LossModel):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(batch)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"steps": self.optimizer.iterations + 0}

    (custom, pipeline), (stock, _) = build_model(model_class=CustomStepModel), build_model()
    assert fit_history(custom, pipeline) == {"steps": [pipeline.steps_per_epoch]}
    fit_history(stock, pipeline)
    np.testing.assert_array_equal(custom.vectors()[1], stock.vectors()[1])


@pytest.mark.parametrize(("steps", "executions"), [(8, 2), (6, 2), (5, 5)])
def test_steps_per_execution_changes_nothing_that_is_learned(steps, executions):
    size = -(-DATA.clicks.nnz // steps)
    (grouped, pipeline), (single, _) = build_model(batch_size=size), build_model(batch_size=size)
    grouped.compile(steps_per_execution=4)
    started_steps = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: started_steps.append(step)
    )
    assert fit_history(grouped, pipeline, 3, callbacks=[recorder]) == fit_history(
        single, pipeline, 3
    )
    assert (grouped.optimizer.iterations, len(started_steps)) == (3 * steps, 3 * executions)
    np.testing.assert_array_equal(grouped.vectors()[1], single.vectors()[1])


@pytest.mark.parametrize(
    "settings",
    [{"encoder": "lightgcn", "sampler": "ns4ar", "loss": "softmax"}, {"sampler": "simns"}],
    ids=str,
)
def test_a_saved_model_loads_and_continues_training(settings, tmp_path):
    model, pipeline = build_model(**settings)
    model.compile(keras.optimizers.RMSprop(0.02) if "loss" in settings else None)
    path = str(tmp_path / "model.keras")
    fit_history(model, pipeline, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    loaded = keras.saving.load_model(path)
    assert loaded.config.to_dict() == model.config.to_dict()
    assert fit_history(loaded, pipeline) == fit_history(model, pipeline)
    np.testing.assert_array_equal(loaded.vectors()[1], model.vectors()[1])


def test_a_configuration_rebuilds_the_model_and_its_encoder():
    model, _ = build_model(encoder="pinsage", seed=3, loss="hinge", margin=0.3)
    rebuilt = keras.models.model_from_json(model.to_json())
    assert rebuilt.ranking_loss.settings.margin == 0.3
    np.testing.assert_array_equal(rebuilt.vectors()[1], model.vectors()[1])
    encoder = type(model.encoder).from_config(model.encoder.get_config())
    np.testing.assert_array_equal(encoder.call()[1], model.encoder.call()[1])


def test_validation_data_gives_the_mean_loss_and_does_not_affect_training():
    (validated, pipeline), (unvalidated, _) = (
        build_model(sampler="srns"),
        build_model(sampler="srns"),
    )
    batches = pipeline.dataset().take(1)
    history = fit_history(validated, pipeline, 2, validation_data=batches)
    assert history["loss"] == fit_history(unvalidated, pipeline, 2)["loss"]
    assert history["val_loss"][-1] == validated.evaluate(batches, verbose=0)
    assert history["val_loss"][-1] == pytest.approx(float(unvalidated(next(iter(batches)))))


def test_a_checkpoint_holds_the_state_of_each_seed_generator(tmp_path):
    (model, pipeline), (restored, _) = (
        build_model(encoder=DropoutEncoder),
        build_model(encoder=DropoutEncoder),
    )
    fit_history(model, pipeline)
    TrainingState().save(tmp_path / "checkpoint.npz", model)
    TrainingState.restore(tmp_path / "checkpoint.npz", restored)
    assert restored.encoder.dropout.seed_generator.state.numpy()[1] == pipeline.steps_per_epoch


def test_unsupported_keras_features_raise():
    model, pipeline = build_model()
    batches = pipeline.dataset()
    for attempt, reason in [
        (lambda: model.compile(loss="mse"), "setting 'loss'"),
        (lambda: model.compile(metrics=["accuracy"]), "no labels"),
        (lambda: model.compile(jit_compile=True), "XLA"),
        (lambda: model.predict(batches, verbose=0), "vectors"),
        (lambda: model.fit(batches.map(lambda batch: (batch, 1.0)), verbose=0), "no labels"),
    ]:
        with pytest.raises(ns.InputError, match=reason):
            attempt()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with pytest.raises(ns.InputError, match="float32"):
            build_model()
    finally:
        keras.config.set_dtype_policy("float32")


def test_xsimgcls_term_by_hand():
    clicks = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]])
    model, pipeline = build_model(make_interactions(clicks), encoder=XSimGCL, noise=0)
    batch = next(iter(pipeline.dataset()))
    edges = clicks / np.sqrt(np.outer(clicks.sum(axis=1), clicks.sum(axis=0)))
    users, items = model.encoder.get_weights()

    def compute_contrastive_loss(edges, table, other_table):
        first, second = edges @ other_table, edges @ edges.T @ table
        final, first = (x / np.linalg.norm(x, axis=1)[:, None] for x in (first + second, first))
        logits = final @ first.T / 0.15
        return 0.2 * np.mean(logsumexp(logits, axis=1) - np.diag(logits))

    expected = compute_contrastive_loss(edges, users, items) + compute_contrastive_loss(
        edges.T, items, users
    )
    assert float(model.compute_loss(batch) - model(batch)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("loss", [SquaredHinge, "examples.squared_hinge:SquaredHinge"])
def test_a_loss_from_outside_the_package_trains_a_run(loss, log_file, tmp_path):
    settings = SMALL_SETTINGS | {"loss": loss, "gap": 3, "learning_rate": 1e-9, "blend": False}
    ns.Recommender(epochs=1, **settings).fit(log_file, tmp_path)
    # The first scores are all near 0, so each click falls short by the whole gap.
    assert ns.Recommender.load(tmp_path).metrics["history"][0]["loss"] == pytest.approx(9, rel=0.01)
