"""Times every command, and the Python calls, on data that the code was not tuned to."""

import tempfile
from pathlib import Path

from absl import app, flags

import ns4ar_tf as ns
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table, run_command, time_call
from ns4ar_tf.persistence import storage

DATA = flags.DEFINE_list("data", ["lastfm", "alibaba-sample", "zhihu-sample"], "The data sets.")


def time_operations(name, directory):
    data, run, one_epoch = (
        f"--data={name}",
        directory / "run",
        ["--epochs=1", f"--cache_dir={directory}"],
    )
    seconds = {}

    def time_command(label, *arguments):
        seconds[f"`{label}`"] = run_command(label.split()[0], *arguments)["seconds"]

    def time_python(label, function):
        seconds[f"Python `{label}`"], result = time_call(function)
        return result

    time_command("inspect", data)
    time_command("train --epochs=1", data, f"--out={run}", *one_epoch)
    model = time_python("Recommender.load", lambda: ns.Recommender.load(run))
    user, item = model.serving_model.users.ids[1], model.serving_model.items.ids[1]
    time_command("evaluate", f"--run={run}")
    time_command("recommend --users", f"--run={run}", f"--users={user}")
    time_command("recommend", f"--run={run}")
    time_command("explain", f"--run={run}", f"--user={user}", f"--item={item}")
    time_command("regions", data, f"--user={user}")
    time_command("export", f"--run={run}", f"--out={directory / 'export'}")
    study = ["--samplers=ns4ar", "--seeds=1", f"--out={directory / 'study'}"]
    time_command("compare --epochs=1 --seeds=1", data, *study, *one_epoch)
    time_command(
        "tune --epochs=1 --trials=1", data, "--trials=1", f"--out={directory / 'tune'}", *one_epoch
    )
    model.recommend(history=[item])  # loads the kernels, as a server does once
    time_python("load", lambda: ns.load(name))
    time_python("recommend(user)", lambda: model.recommend([user]))
    time_python("recommend(history)", lambda: model.recommend(history=[item]))
    time_python("similar_items", lambda: model.similar_items([item]))
    time_python("save", lambda: model.save(directory / "copy"))
    return seconds


def format_table(results):
    rows = []
    for label in sorted(next(iter(results.values())), key=lambda label: label.startswith("Python")):
        rows.append([label, *(f"{seconds[label]:.2g}" for seconds in results.values())])
    return format_markdown_table(["Seconds", *results], rows)


def main(_):
    results = {}
    for name in DATA.value:
        with tempfile.TemporaryDirectory() as directory:
            results[name] = time_operations(name, Path(directory))
        storage.write_json(RESULTS_DIRECTORY / "untuned.json", results)
    print(format_table(results))


if __name__ == "__main__":
    app.run(main)
