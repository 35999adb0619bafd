"""The cases that `bench.py` times. Each `prepare_*` returns a function that runs one round.

A round returns the seconds of one unit: a step, an epoch, or one ranking of all users.
"""

import tempfile
import timeit
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import sparse

from experiments.measure import run_in_subprocess, time_call
from experiments.scaling import write_simulated_log
from ns4ar_tf.data import load
from ns4ar_tf.data import split as split_dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.encoders.settings import LightGCNSettings

DIM, LAYERS, BATCH_SIZE, K = LightGCNSettings().dim, 3, 2048, 20
_CACHE_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def load_training_data(name):
    """The training and validation interactions of the data set `name`."""
    return split_dataset(load(name)).before_test


def make_random_vectors(shape):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((rows, DIM), np.float32) for rows in shape]


def make_timer(function, repeat_count):
    """Calls `function` once to warm up. A round returns the mean time of `repeat_count` calls."""
    function()
    return lambda: timeit.timeit(function, number=repeat_count) / repeat_count


def prepare_pyg_step(name):
    """PyTorch Geometric's fastest setup: prenormalised CSR with 32-bit indices, and fused Adam.

    Its negatives are not checked against the clicks.
    """
    import warnings

    import torch
    from torch_geometric.nn import LightGCN

    warnings.simplefilter("ignore")
    data = load_training_data(name)
    adjacency = sparse.block_array([[None, data.clicks], [data.clickers, None]], format="csr")
    scale = sparse.diags_array(np.maximum(adjacency.sum(axis=1), 1) ** -0.5)
    adjacency = (scale @ adjacency @ scale).astype(np.float32).sorted_indices()
    arrays = (adjacency.indptr.astype(np.int32), adjacency.indices.astype(np.int32), adjacency.data)
    matrix = torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), adjacency.shape)
    model = LightGCN(adjacency.shape[0], DIM, LAYERS, normalize=False)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    users, items = (torch.from_numpy(side).long() for side in data.clicks.nonzero())

    def run_step():
        batch = torch.randint(len(users), (BATCH_SIZE,))
        negatives = torch.randint(data.n_items, (BATCH_SIZE,))
        pairs = torch.stack([users[batch].repeat(2), torch.cat([items[batch], negatives])])
        pairs[1] += data.n_users
        optimizer.zero_grad()
        positive, negative = model(matrix, pairs).chunk(2)
        model.recommendation_loss(positive, negative, node_id=pairs.unique()).backward()
        optimizer.step()

    return make_timer(run_step, 15)


def time_implicit_ranking(clicks, k):
    """The seconds of implicit's top `k` for each row of `clicks`, on random vectors.

    It is the faster of one BLAS thread, which implicit recommends, and all threads.
    """
    import warnings

    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    model, clicks = AlternatingLeastSquares(DIM), sparse.csr_matrix(clicks)
    model.user_factors, model.item_factors = make_random_vectors(clicks.shape)

    def time_ranking(threads):
        with threadpool_limits(threads, "blas"):
            return time_call(lambda: model.recommend(np.arange(clicks.shape[0]), clicks, N=k))[0]

    return min(time_ranking(1), time_ranking(None))


def prepare_implicit_ranking(name):
    return partial(time_implicit_ranking, load_training_data(name).clicks, K)


def _build_model(name, **settings):
    from ns4ar_tf.training.config import Config
    from ns4ar_tf.training.trainer import build

    config = Config.of({"loss": "bpr", "batch_size": BATCH_SIZE} | settings)
    return build(load_training_data(name), config, _CACHE_DIRECTORY.name)


def prepare_step(name, steps=None, **settings):
    """A round is one `fit` on a new input stream, so no batch is sampled before timing starts."""
    model, pipeline = _build_model(name, **settings)
    steps, batches = steps or pipeline.steps_per_epoch, pipeline.dataset()
    model.fit(batches.take(2), verbose=0)
    return lambda: time_call(lambda: model.fit(batches.take(steps), verbose=0))[0] / steps


def prepare_epoch(name, epochs, **settings):
    model, pipeline = _build_model(name, **settings)
    model.fit(pipeline.dataset(), verbose=0)
    batches = pipeline.dataset(epochs)
    return lambda: time_call(lambda: model.fit(batches, verbose=0))[0] / epochs


def prepare_matrix_products(name, **settings):
    """The lower bound of a step: its sparse and dense matrix products, forwards and backwards."""
    from ns4ar_tf.backend import tf
    from ns4ar_tf.encoders.propagation import multiply_csr

    encoder = _build_model(name, sampler="uniform", **settings)[0].encoder
    tables = [tf.convert_to_tensor(table) for table in (encoder.user_table, encoder.item_table)]
    dense = tf.eye(encoder.settings.dim) if settings.get("encoder") == "pinsage" else None

    @tf.function(autograph=False)
    def compute_layer(tables):
        results = []
        for side, operator in enumerate([encoder.graph.to_users, encoder.graph.to_items]):
            own_vectors, pooled = tables[side], multiply_csr(operator.matrix, tables[1 - side])
            results.append(multiply_csr(operator.transpose, pooled))
            for x in [] if dense is None else [own_vectors, pooled]:
                y = x @ dense
                results += [
                    tf.matmul(y, dense, transpose_b=True),
                    tf.matmul(x, y, transpose_a=True),
                ]
        return results

    time_layer = make_timer(lambda: compute_layer(tables), 30 if dense is None else 6)
    return lambda: time_layer() * encoder.settings.layers


def replicate_graph(data, copies, rewired_fraction=0.1):
    """Copies of a graph. `rewired_fraction` of the clicks go to the same item in a random copy."""
    rng, (users, items) = np.random.default_rng(0), data.clicks.nonzero()
    user_copy = np.repeat(np.arange(copies), len(users))
    item_copy = np.where(
        rng.random(len(user_copy)) < rewired_fraction,
        rng.integers(copies, size=len(user_copy)),
        user_copy,
    )
    pairs = (
        np.tile(users, copies) + user_copy * data.n_users,
        np.tile(items, copies) + item_copy * data.n_items,
    )
    shape = (copies * data.n_users, copies * data.n_items)
    return Interactions.from_matrices(make_binary_matrix(*pairs, shape))


def prepare_regions(name, copies=1):
    from ns4ar_tf.regions.build import build_regions
    from ns4ar_tf.regions.settings import RegionSettings

    def build_uncached(data):
        with tempfile.TemporaryDirectory() as empty_cache:
            build_regions(data, RegionSettings(), empty_cache)

    build_uncached(load_training_data("simulated"))  # loads the compiled kernels
    graph = replicate_graph(load_training_data(name), copies)
    return lambda: time_call(lambda: build_uncached(graph))[0]


def prepare_ranking(name):
    from ns4ar_tf.ranking.constraints import CandidateConstraints
    from ns4ar_tf.ranking.pipeline import RankingPipeline
    from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
    from ns4ar_tf.scorers.queries import QueryBatch

    data = load_training_data(name)
    vectors = [
        np.pad(side, ((0, 0), (0, 1)), constant_values=1)
        for side in make_random_vectors(data.shape)
    ]
    pipeline = RankingPipeline(WeightedSumScorer.from_embeddings(*vectors))
    constraints = CandidateConstraints.from_excluded_items(data.clicks)
    queries = QueryBatch.from_interactions(data)
    return make_timer(lambda: pipeline.rank(queries, K, constraints), 2)


def prepare_dense_product(name):
    """The lower bound of exact ranking without pruning."""
    users, items = make_random_vectors(load_training_data(name).shape)
    out = np.empty((512, len(items)), np.float32)
    batches = [users[start : start + 512] for start in range(0, len(users), 512)]
    return make_timer(
        lambda: [np.matmul(rows, items.T, out=out[: len(rows)]) for rows in batches], 2
    )


def _write_simulated_file(size):
    path = Path(_CACHE_DIRECTORY.name, "simulated.csv")
    run_in_subprocess(write_simulated_log, size, path)
    return path


def prepare_pyarrow_read(size):
    from pyarrow import csv

    return make_timer(partial(csv.read_csv, _write_simulated_file(size)), 1)


def prepare_load(size):
    return make_timer(partial(load, _write_simulated_file(size)), 1)


def prepare_time_to_recall(name, target_recall=0.183, max_epochs=30):
    """Default settings without the blend, regions and tracing included.

    The test clicks only decide when to stop, and the time to score them is not counted.
    """
    from ns4ar_tf.backend import keras
    from ns4ar_tf.evaluation.metrics import EvaluationSet
    from ns4ar_tf.ranking.pipeline import RankingPipeline
    from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
    from ns4ar_tf.scorers.queries import QueryBatch
    from ns4ar_tf.training.config import Config
    from ns4ar_tf.training.options import TrainingOptions
    from ns4ar_tf.training.trainer import train
    from ns4ar_tf.training.validation import Validation

    split = split_dataset(load(name))
    data = split.before_test
    test_set = EvaluationSet.from_held_out(split.test, QueryBatch.from_interactions(data))

    def evaluate_vectors(users, items):
        pipeline = RankingPipeline(WeightedSumScorer.from_embeddings(users, items))
        metrics = test_set.evaluate(pipeline)
        return {"merit": metrics[f"recall@{K}"]}

    class StopAtTarget(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = logs["valid/merit"] >= target_recall

    def train_to_target():
        with tempfile.TemporaryDirectory() as empty_cache:
            options = TrainingOptions(cache_dir=empty_cache, callbacks=[StopAtTarget()])
            config = Config.of({"epochs": max_epochs})
            result = train(
                data, config, "benchmark", options, Validation(split.test, evaluate_vectors)
            )
        seconds = result.seconds["regions"] + result.seconds["train"]
        return seconds if result.best_score >= target_recall else float("inf")

    return train_to_target
