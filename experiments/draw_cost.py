"""Times NS4AR's draw for one click against M, its number of candidates, and the dimension d."""

import time

from absl import app, flags

from experiments.measure import RESULTS_DIRECTORY, describe_machine, format_markdown_table
from ns4ar_tf.persistence import storage
from ns4ar_tf.runs.inputs import read_split
from ns4ar_tf.training.config import Config

RESULTS_FILE = RESULTS_DIRECTORY / "draw-cost.json"
CANDIDATE_COUNTS = (4, 16, 64, 256)
DIMENSIONS = (16, 64, 256)
_BATCH_SIZE = 2048
_REPEAT_COUNT = 5


def measure_cpu_seconds(function):
    """The lowest CPU time of several calls of `function`. The first may trace or compile."""
    durations = []
    for _ in range(_REPEAT_COUNT + 1):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def measure_draw(data, candidate_count, dim):
    """CPU microseconds for one click: to draw its candidates, and to score and select them."""
    from ns4ar_tf.backend import tf
    from ns4ar_tf.samplers.step import Step
    from ns4ar_tf.training.trainer import build

    settings = {"preset": "paper", "encoder": "mf", "batch_size": _BATCH_SIZE}
    model, pipeline = build(data, Config.of(settings | {"candidates": candidate_count, "dim": dim}))
    # As in training, one call draws for many batches.
    batch_count = min(pipeline.steps_per_epoch, 32)
    batches = pipeline.draw_batches(0, slice(0, batch_count))
    batch = {name: tf.constant(arrays[0]) for name, arrays in batches.items()}
    select = tf.function(
        lambda batch: model.sampler.select(Step(batch, model.encoder.embed())).scores,
        autograph=False,
    )
    result = {"candidates": candidate_count, "dim": dim}
    scale = 1e6 / len(batch["users"])
    result["select"] = scale * measure_cpu_seconds(lambda: select(batch).numpy())
    if dim == DIMENSIONS[0]:  # the draw reads no embeddings
        seconds = measure_cpu_seconds(lambda: pipeline.draw_batches(0, slice(0, batch_count)))
        result["draw"] = scale * seconds / batch_count
    return result


def format_table(results):
    rows = []
    for count in CANDIDATE_COUNTS:
        points = [point for point in results["points"] if point["candidates"] == count]
        microseconds = [points[0]["draw"], *(point["select"] for point in points)]
        rows.append([str(count), *(f"{value:.2f}" for value in microseconds)])
    header = ["M", "Draw", *(f"Select, d = {dim}" for dim in DIMENSIONS)]
    return format_markdown_table(header, rows, text_columns=())


def main(_):
    split, _ = read_split(flags.FLAGS.data, Config.of({}))
    points = [measure_draw(split.train, m, dim) for m in CANDIDATE_COUNTS for dim in DIMENSIONS]
    results = {"data": split.name, "machine": describe_machine(), "points": points}
    storage.write_json(RESULTS_FILE, results)
    print(format_table(results))


if __name__ == "__main__":
    flags.DEFINE_string("data", "zhihurec-split", "The data set.")
    app.run(main)
