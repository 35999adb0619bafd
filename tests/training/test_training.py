import gc
import json
import weakref
from collections import Counter

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import ns4ar_tf as ns
from ns4ar_tf.backend import keras, tf
from ns4ar_tf.encoders import propagation
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.testing import make_clustered_interactions, make_interactions
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.model import LossModel
from ns4ar_tf.training.negatives import describe_negatives
from ns4ar_tf.training.optimizers import FusedAdam, LazyAdam
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.presets import search_presets
from ns4ar_tf.training.trainer import build, train
from ns4ar_tf.training.validation import Validation

DATA = make_clustered_interactions()[0]
GRAPH_ONLY = {"blend": False, "serve": False}


def build_model(data=DATA, **settings):
    return build(data, Config.of({"dim": 8, "batch_size": 100} | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 0},
        {"layers": 2, "skip_layer_0": True},
        {"layers": 1, "skip_layer_0": True, "loss": "bpr", "sampler": "uniform"},
        {"layers": 3, "loss": "bpr", "sampler": "mixgcf"},
    ],
)
def test_computing_only_the_batchs_rows_gives_the_whole_graphs_step(settings, monkeypatch):
    def run_step():
        model, pipeline = build_model(optimizer="sgd", learning_rate=1, batch_size=8, **settings)
        batch = next(iter(pipeline.dataset()))
        model.train_on_batch(batch)
        return model._select_scored_rows(batch), np.vstack(model.encoder.get_weights())

    monkeypatch.setattr("ns4ar_tf.training.model.MAX_SCORED_SHARE", np.inf)
    (users, items), actual = run_step()
    assert len(users.ids) <= 8
    assert (items is None) == ("sampler" not in settings)
    monkeypatch.setattr(LossModel, "reads_only_batch_rows", False)
    np.testing.assert_allclose(actual, run_step()[1], atol=1e-5)


@pytest.mark.parametrize("sampler", sorted(SAMPLERS.built_in.keys() - {"mcns", "srns"}))
def test_a_built_in_sampler_reads_only_the_rows_that_its_batch_names(sampler, monkeypatch):
    extra = {"weak_weight": 0.1, "shown_weight": 0.1} if sampler == "ns4ar" else {}
    loss = "softmax" if sampler in ("popularity_per_user", "in_batch", "full") else "bpr"
    model, pipeline = build_model(sampler=sampler, loss=loss, batch_size=2, **extra)
    arrays = pipeline.draw_batches(0, slice(0, 1))
    batch = {name: tf.constant(array[0]) for name, array in arrays.items()}
    losses = []
    for share in (0, np.inf):
        monkeypatch.setattr("ns4ar_tf.training.model.MAX_SCORED_SHARE", share)
        losses.append(float(model(batch)))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_plug_in_gets_every_users_vector():
    model, _ = build_model(loss="examples.squared_hinge.SquaredHinge", pool=8)
    assert not model.reads_only_batch_rows


def test_stock_fit_and_callbacks(tmp_path):
    model, pipeline = build_model()
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2, mode="min"),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "m.weights.h5"), save_weights_only=True),
    ]
    losses = model.fit(pipeline.dataset(), epochs=9, callbacks=callbacks, verbose=0).history["loss"]
    assert len(losses) == 3 and losses[0] > losses[-1] > 0
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert model.optimizer.iterations == 3 * pipeline.steps_per_epoch
    other = build_model(seed=1)[0]
    other.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(other.vectors()[0], model.vectors()[0])


@pytest.mark.parametrize("loss", ["bpr", "softmax"])
def test_an_epoch_has_every_click_in_a_new_order(loss):
    _, pipeline = build_model(loss=loss)
    pairs = [
        pair
        for batch in pipeline.dataset(epochs=2).as_numpy_iterator()
        for pair in zip(batch["users"], batch["items"], strict=True)
    ]
    first, second = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
    assert set(first) == set(second) == set(zip(*DATA.clicks.nonzero(), strict=True))
    assert first != second and len(first) - DATA.clicks.nnz < pipeline.steps_per_epoch


def test_batches_do_not_depend_on_the_pipelines_threads():
    def draw_candidates(threads):
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        batches = build_model(loss="bpr")[1].dataset(epochs=3).with_options(options)
        return np.array([batch["candidates"] for batch in batches])

    np.testing.assert_array_equal(draw_candidates(1), draw_candidates(4))


@pytest.mark.parametrize("loss", ["bpr", "softmax", "hinge", "pairwise_hinge"])
def test_duplicating_a_batch_changes_neither_the_loss_nor_the_step(loss):
    def run_step(copies):
        model, pipeline = build_model(loss=loss, pool=0, sampler="uniform", optimizer="sgd", l2=0.1)
        batch = next(iter(pipeline.dataset()))
        for name in ("users", "items", "candidates"):
            batch[name] = tf.concat([batch[name]] * copies, axis=0)
        return model.train_step(batch)["loss"], model.encoder.item_table.numpy()

    for once, twice in zip(run_step(1), run_step(2), strict=True):
        np.testing.assert_allclose(once, twice, atol=1e-6)


def test_one_step_by_hand():
    settings = {"encoder": "mf", "sampler": "uniform", "loss": "bpr", "optimizer": "sgd"}
    model, pipeline = build_model(
        make_interactions([[1, 0]]), dim=1, l2=0.5, learning_rate=0.1, **settings
    )
    model.encoder.set_weights([np.array([[2.0]]), np.array([[1.0], [1.0]])])
    assert float(model.train_step(next(iter(pipeline.dataset())))["loss"]) == pytest.approx(
        np.log(2)
    )
    # The slope of the loss is ½. The user has only the penalty; the items have ∓1 and ½.
    np.testing.assert_allclose(
        np.vstack(model.encoder.get_weights()), [[1.9], [1.05], [0.85]], 1e-6
    )


def test_weak_positives_share_a_clicks_loss():
    data = make_interactions([[1, 0, 0], [1, 1, 0]])
    model, _ = build_model(data, encoder="mf", loss="bpr", dim=1, weak_weight=0.25)
    model.encoder.set_weights([np.array([[1.0], [1.0]]), np.array([[2.0], [1.0], [0.0]])])
    batch = {"users": [0], "items": [0], "candidates": [[2]], "epoch": 0}
    drawn = model.sampler.draw(np.int32([0]), np.int32([0]), np.random.default_rng(0))
    loss = model.call({name: tf.constant(value) for name, value in (drawn | batch).items()})
    # Item 1 is the whole positive set. The click counts 1 and it a quarter.
    assert float(loss) == pytest.approx(0.8 * np.log1p(np.exp(-2)) + 0.2 * np.log1p(np.exp(-1)))


def test_the_result_is_a_moving_average_that_training_never_sees(log_file):
    def fit(averaging):
        tables = []

        class Recorder(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                tables.append(self.model.encoder.item_table.numpy())

        settings = {"encoder": "mf", "loss": "bpr", "epochs": 3, "dim": 8} | GRAPH_ONLY
        model = ns.Recommender(averaging=averaging, **settings).fit(
            log_file, callbacks=[Recorder()]
        )
        assert model.metrics["best_epoch"] == 3
        return model.serving_model.pipeline.retriever.embeddings.items, tables

    (averaged, tables), (_, unaveraged) = fit(0.2), fit(0)
    np.testing.assert_array_equal(tables, unaveraged)
    np.testing.assert_allclose(averaged, np.average(tables, 0, [0.04, 0.16, 0.8]), atol=1e-6)


def test_under_the_softmax_a_score_is_a_cosine_plus_the_log_of_the_items_draw_rate():
    settings = {"encoder": "mf", "sampler": "popularity", "loss": "softmax", "temperature": 0.5}
    model, _ = build_model(
        make_interactions([[1, 0, 0], [1, 1, 0]]), dim=2, popularity_power=2, **settings
    )
    model.encoder.set_weights([np.array([[3, 4], [1, 1]]), np.array([[5, 0], [0, 2], [0, -9]])])
    users, items = model.vectors()
    scores = items @ users[0]
    np.testing.assert_allclose(scores - scores[1] + 1.6, [1.2 + np.log(4), 1.6, -1.6], 1e-5)


def test_a_step_propagates_once():
    model, pipeline = build_model(layers=3, loss="bpr")
    batch = next(iter(pipeline.dataset()))
    graph = tf.function(model.call, autograph=False).get_concrete_function(batch).graph
    assert Counter(op.type for op in graph.get_operations())["SparseMatrixMatMul"] == 2 * 3


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.parametrize(
    "settings",
    [{"sampler": name} for name in SAMPLERS.built_in]
    + [{"encoder": "pinsage", "preset": "paper"}, {"encoder": "ngcf", "fanout": 3}],
    ids=str,
)
def test_every_op_of_the_train_step_has_a_gpu_kernel(settings, monkeypatch):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    monkeypatch.setattr(propagation, "uses_gpu", lambda: True)
    model, pipeline = build_model(**settings)
    step = tf.function(model.train_step, autograph=False)
    graph = step.get_concrete_function(pipeline.dataset().element_spec).graph.as_graph_def()
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    for op in {node.op for node in nodes}:
        devices = {kernel.device_type for kernel in get_registered_kernels_for_op(op).kernel}
        assert devices & {"GPU", "DEFAULT"}, op


@pytest.mark.parametrize("settings", [{"sampler": "recns"}, {"fanout": 3}], ids=str)
def test_the_gpus_canonical_matrices_give_the_same_step(settings, monkeypatch):
    def run_step(on_gpu):
        monkeypatch.setattr(propagation, "uses_gpu", lambda: on_gpu)
        model, pipeline = build_model(optimizer="sgd", learning_rate=10, **settings)
        model.train_on_batch(next(iter(pipeline.dataset())))
        return np.vstack(model.encoder.get_weights())

    np.testing.assert_allclose(run_step(True), run_step(False), atol=1e-4)


@pytest.mark.parametrize("encoder", ["lightgcn", "pinsage"])
@pytest.mark.parametrize("sampler", ["ns4ar", "recns", "mixgcf"])
def test_a_fanout_beyond_every_degree_equals_the_whole_graph(encoder, sampler):
    sparse_data = make_interactions(np.random.default_rng(0).random((200, 150)) < 0.01)

    settings = {"encoder": encoder, "sampler": sampler, "loss": "bpr", "optimizer": "sgd"}
    settings |= {"learning_rate": 1, "batch_size": 4, "layers": 2}
    whole, (sampled, pipeline) = (
        build_model(sparse_data, **settings)[0],
        build_model(sparse_data, fanout=999, **settings),
    )
    batch = next(iter(pipeline.dataset()))
    assert len(batch["user_nodes"]) < 200
    sampled.train_step(batch)
    whole.train_step({name: value for name, value in batch.items() if "_nodes" not in name})
    np.testing.assert_allclose(sampled.encoder.item_table, whole.encoder.item_table, atol=1e-4)


@pytest.mark.parametrize("optimizer_class", [FusedAdam, LazyAdam])
def test_our_adam_equals_keras_adam(optimizer_class):
    def optimize(optimizer, lazy):
        weights = keras.Variable(np.float32([[1], [2], [3]]))
        for step in range(1, 4):
            values = tf.constant([[0.5], [-1.0], [0.25]]) * step**2
            slices = tf.IndexedSlices(values, tf.constant([0, 2, 0]), tf.constant([3, 1]))
            optimizer.apply([slices if lazy else tf.convert_to_tensor(slices)], [weights])
        return weights.numpy()

    expected = optimize(keras.optimizers.Adam(0.1), False)
    np.testing.assert_allclose(
        optimize(optimizer_class(0.1), optimizer_class is LazyAdam), expected, 1e-5
    )


def test_stopping_restores_the_best_weights(log_file):
    model = ns.Recommender(blend=False, search=False, patience=2, dim=8, learning_rate=0.3).fit(
        log_file
    )
    history, best = model.metrics["history"], model.metrics["best_epoch"]
    assert len(history) == best + 2 < 100
    assert best == 1 + np.argmax([entry["valid/merit"] for entry in history])
    assert model.evaluate()["valid"]["ndcg@20"] == history[best - 1]["valid/ndcg@20"]
    assert history[best - 1]["valid/ndcg@20"] != history[-1]["valid/ndcg@20"]


@pytest.mark.parametrize(
    ("scores", "start", "visited", "best"),
    [
        ([1, 2, 3, 4], 1, [1, 2, 3], 3),
        ([3, 2, 1, 9], 1, [1, 2, 0], 0),
        ([1, 2, 2, 9], 1, [1, 2, 0], 1),
    ],
)
def test_the_search_continues_while_validation_improves(scores, start, visited, best):
    calls = []
    assert search_presets(start, lambda index: calls.append(index) or scores[index]) == best
    assert calls == visited


def test_the_search_keeps_its_best_model_and_does_not_change_given_settings(log_file):
    settings = {"dim": 8, "layers": 1, "patience": 1} | GRAPH_ONLY
    metrics = ns.Recommender(**settings).fit(log_file).metrics
    assert len(metrics["tried"]) > 1 and "layers" not in metrics["chosen"]
    assert (
        max(metrics["tried"], key=lambda entry: entry["score"]).items() > metrics["chosen"].items()
    )
    again = ns.Recommender(**settings, **metrics["chosen"]).fit(log_file).metrics
    assert len(again["tried"]) == 1 and again["test"] == metrics["test"]


def make_scripted_validation(scores, should_prune=None):
    """A validation that gives these scores, whatever the vectors."""
    metrics = ({"recall@20": score / 10, "merit": score} for score in scores)
    return Validation(DATA.clicks, lambda users, items: next(metrics), should_prune)


def test_a_trial_is_pruned_and_the_stage_logs_one_summary_line(caplog):
    caplog.set_level("INFO", "ns4ar_tf")
    config = Config.of({"sampler": "uniform", "encoder": "mf", "dim": 4})
    validation = make_scripted_validation(
        [1, 3, 2, 9], should_prune=lambda scores: scores == [1, 3, 2]
    )
    trained = train(DATA, config, "train-2", TrainingOptions(), validation, label="Second try")
    assert (len(trained.history), trained.best_epoch, trained.best_score) == (3, 2, 3)
    (line,) = (line for line in caplog.messages if "epoch" in line)
    assert line.startswith("Second try: 3 epochs in ")
    assert line.endswith(" s, validation Recall@20 0.3000 at epoch 2")


def test_training_returns_its_best_weights_and_can_start_from_them():
    config = Config.of({"sampler": "uniform", "encoder": "ngcf", "dim": 4, "patience": 1})
    first = train(DATA, config, "train", TrainingOptions(), make_scripted_validation([2, 1]))
    assert [len(table) for table in first.weights[:2]] == [DATA.n_users, DATA.n_items]
    frozen = config.replace_values({"learning_rate": 1e-12, "seed": 1})
    again = train(DATA, frozen, "update", TrainingOptions(), epochs=1, start_from=first.weights)
    np.testing.assert_allclose(again.item_vectors, first.item_vectors, atol=1e-6)


def test_no_svd_is_computed_for_tables_that_are_overwritten(monkeypatch, tmp_path):
    config = Config.of({"sampler": "uniform", "dim": 4, "initializer": "svd", "epochs": 1})
    first = train(DATA, config, "train", TrainingOptions(tmp_path))
    monkeypatch.delattr("sklearn.utils.extmath.randomized_svd")
    resumed = train(DATA, config, "train", TrainingOptions(tmp_path))
    started = build(DATA, config, start_from=first.weights)[0]
    np.testing.assert_array_equal(resumed.item_vectors, started.vectors()[1])


def test_a_finished_model_is_freed(log_file):
    class Recorder(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            references.extend(map(weakref.ref, (self.model.encoder.graph, self.model.sampler)))

    references = []
    ns.Recommender(epochs=1, dim=4, **GRAPH_ONLY).fit(log_file, callbacks=[Recorder()])
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_non_finite_loss_names_the_epoch_and_keeps_the_checkpoint(log_file, tmp_path):
    class NanInjector(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                self.model.encoder.item_table.assign(self.model.encoder.item_table * np.nan)

    with pytest.raises(ns.InputError, match="finite in epoch 3"):
        ns.Recommender(epochs=4, dim=8, **GRAPH_ONLY).fit(
            log_file, tmp_path, callbacks=[NanInjector()]
        )
    resumed = ns.Recommender(epochs=4, dim=8, **GRAPH_ONLY).fit(log_file, tmp_path, resume=True)
    assert (
        resumed.metrics["test"]
        == ns.Recommender(epochs=4, dim=8, **GRAPH_ONLY).fit(log_file).metrics["test"]
    )


def test_nothing_depends_on_the_test_clicks(tmp_path):
    clicks = DATA.clicks.toarray()

    def fit(name, shift):
        (tmp_path / name).mkdir()
        train = [f"{u} {' '.join(map(str, row.nonzero()[0]))}" for u, row in enumerate(clicks)]
        test = [
            f"{u} {' '.join(map(str, (row == 0).nonzero()[0][shift::9]))}"
            for u, row in enumerate(clicks)
        ]
        (tmp_path / name / "train.txt").write_text("\n".join(train))
        (tmp_path / name / "test.txt").write_text("\n".join(test))
        return ns.Recommender(epochs=4, dim=8, refit=True, serve=False).fit(tmp_path / name)

    first, second = fit("a", 0), fit("b", 1)
    assert first.metrics["valid"] == second.metrics["valid"]
    assert first.metrics["test"] != second.metrics["test"]
    assert first.recommend().equals(second.recommend())
    assert first.serving_model.queries.learned_clicks.nnz == DATA.clicks.nnz


def test_a_user_who_clicked_everything_is_counted():
    clicks = DATA.clicks.toarray()
    clicks[0] = 1
    model = ns.Recommender(epochs=1, dim=4, serve=True).fit(make_interactions(clicks).clicks)
    assert model.metrics["left_out"] == {"users who clicked every item": 1}
    assert model.recommend([0]).empty


def test_negatives_are_described_by_region():
    data = make_interactions([[1, 0, 0, 0, 0], [1, 1, 1, 0, 0]], [[0, 0, 0, 0, 1], [0] * 5])
    sample = {
        "users": [0],
        "items": [[1, 2, 3, 4]],
        "margins": [[1, -1, 1, -1]],
        "weights": [[1.0, 2, 3, 4]],
    }
    valid = make_interactions([[0, 0, 1, 0, 0], [0] * 5]).clicks
    metrics = describe_negatives(
        {name: tf.constant(value) for name, value in sample.items()},
        build_model(data, regions=2)[0].sampler,
        valid,
    )
    shares = {"1-1": (0.1, 1), "2-2": (0.2, 0), "distant": (0.3, 1), "shown": (0.4, 0)}
    assert metrics == pytest.approx(
        {"negatives/hardness": 0.4, "negatives/valid_clicks": 0.2}
        | {f"region_share/{name}": share for name, (share, _) in shares.items()}
        | {f"region_hardness/{name}": hard for name, (_, hard) in shares.items()}
    )


def test_tensorboard_has_each_epochs_metrics_and_the_settings(run):
    (events,) = (run / "tensorboard" / "train").iterdir()
    values = [(e.step, v) for e in EventFileLoader(str(events)).Load() for v in e.summary.value]
    tags = {value.tag for _, value in values}
    assert tags > {"clicks_per_second", "region_share/001-010", "region_hardness/001-010", "loss"}
    assert any(b"half_rank" in value.metadata.plugin_data.content for _, value in values)
    logged = {step: tf.make_ndarray(v.tensor) for step, v in values if v.tag == "valid/recall@20"}
    history = json.loads((run / "metrics.json").read_text())["history"]
    assert logged == pytest.approx({i: e["valid/recall@20"] for i, e in enumerate(history, 1)})
