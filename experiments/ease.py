"""Tests EASE alone on the catalogues that it solves in blocks."""

import time

from experiments.measure import format_markdown_table
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.runs.inputs import read_split
from ns4ar_tf.runs.protocol import make_test_queries, make_test_set
from ns4ar_tf.runs.signals import SignalTuner, refit_signals
from ns4ar_tf.training.config import Config


def evaluate_ease(data, refit):
    """A result for each source in `data`, and another with the validation clicks for `refit`."""
    config, results = Config.of({}), []
    for source in data:
        split, _ = read_split(source, config)
        start = time.process_time()
        scorers, options = SignalTuner(split, config).tune_signals(["ease"])
        result = {"data": split.name, "cpu_seconds": time.process_time() - start} | options["ease"]
        results.append(result | _test(scorers, split, split.train, config))
        if source in refit:
            scorers = refit_signals(options, split.before_test)
            metrics = _test(scorers, split, split.before_test, config)
            results.append(result | {"data": f"{split.name}, whole training file"} | metrics)
    return {"results": results}


def _test(scorers, split, training_data, config):
    test_set = make_test_set(split, make_test_queries(split, training_data), config)
    return test_set.evaluate(RankingPipeline.from_scorers(**scorers))


def format_table(results):
    rows = [
        [
            result["data"],
            *(f"{100 * result[name]:.2f}" for name in ("recall@20", "ndcg@20")),
            *(f"{result[name]:.0f}" for name in ("ridge", "cpu_seconds")),
        ]
        for result in results["results"]
    ]
    return format_markdown_table(["Data", "Recall@20", "NDCG@20", "Ridge", "CPU seconds"], rows)
