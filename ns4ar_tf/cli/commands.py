"""The commands. Each imports what it needs when it runs, so that help and usage errors are fast."""

import json
from typing import Any

import ns4ar_tf as ns
from ns4ar_tf.cli import serving, summary, update
from ns4ar_tf.cli.flags import (
    CACHE_DIRECTORY_FLAG,
    JSON_FLAG,
    OUTPUT_DIRECTORY_FLAG,
    OVERWRITE_FLAG,
    RUN_FLAG,
    USER_FLAG,
    Command,
    Flag,
)
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations, outputs, ownership, storage
from ns4ar_tf.regions.settings import RegionSettings
from ns4ar_tf.training.config import Config, get_built_in_settings

type SettingValues = dict[str, Any]


def run_inspect(data: str, settings: SettingValues, **options: bool) -> None:
    """Show what is read from a log, and what is dropped."""
    dataset = ns.load(data, warn=False, **settings)
    print(json.dumps(dataset.summary(), indent=2) if options["json"] else dataset.describe())


def run_train(
    data: str, out: str, resume: bool, overwrite: bool, settings: SettingValues, **options: Any
) -> None:
    """Train a model, test it, and save the run."""
    model = ns.Recommender(**options, **settings).fit(data, out, resume=resume, overwrite=overwrite)
    print(summary.format_run_summary(model.metrics, out))


def run_evaluate(
    run: str, cutoffs: list[str] | None, data: str | None, settings: SettingValues, **options: bool
) -> None:
    """Measure a saved run again, at any K, or on what happened after it."""
    model = ns.Recommender.load(run)
    metrics = model.evaluate(cutoffs, data=data, **settings)
    recorded = {} if data else migrations.get_unmeasurable_metrics(model.metrics, metrics)
    if options["json"]:
        print(json.dumps(recorded | metrics, indent=2))
    elif data:
        print(summary.format_evaluation_summary(metrics))
    else:
        rows = {f"{part} (as recorded)": values for part, values in recorded.items()}
        print(summary.format_metric_table(rows | metrics))


def run_regions(
    data: str, user: str, plot: str | None, preset: str, settings: SettingValues
) -> None:
    """Print and draw one user's regions."""
    reading = {name: settings.pop(name) for name in ReadSettings.model_fields if name in settings}
    sampler_settings = Config.of({"preset": preset} | settings).sampler
    from ns4ar_tf.regions.view import UserRegionView

    if plot:
        outputs.check_replaceable(storage.expand_path(plot), is_managed=ownership.is_plot_file)
    view = UserRegionView.from_dataset(ns.load(data, **reading), user, sampler_settings)
    if plot:
        view.save_plot(plot)
    print(view.describe())


def _parse_value_lists(flag: str, texts: list[str]) -> dict[str, list[str]]:
    """The values of each setting in `texts`, the occurrences of `flag`, such as "regions=1,10"."""
    lists: dict[str, list[str]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        if not values:
            raise InputError(f"--{flag}={text} should look like --{flag}=regions=1,10,100.")
        lists[name] = list(dict.fromkeys([*lists.get(name, []), *values.split(",")]))
    return lists


def run_compare(settings: SettingValues, **options: Any) -> None:
    """Compare samplers fairly, with tables, paired tests and a report."""
    arguments = {name: value for name, value in options.items() if value is not None}
    for flag in arguments.keys() & {"sweep", "grid"}:
        arguments[flag] = _parse_value_lists(flag, arguments[flag])
    results = ns.compare(**arguments, **settings)
    print((storage.expand_path(options["out"]) / "tables.md").read_text(encoding="utf-8"))
    if results.attrs["failed"]:
        raise InputError(
            f"{results.attrs['failed']} runs failed. The same command tries them again."
        )


def run_tune(settings: SettingValues, **options: Any) -> None:
    """Search settings on validation, and write the best for --config."""
    print(json.dumps(ns.tune(**options, **settings), indent=2))


_DATA_FLAG = Flag("A log's file or URL, a split directory, or a data set's name.", required=True)
_TRAINING_FLAGS = (
    OUTPUT_DIRECTORY_FLAG
    | {"config": Flag("A JSON file of settings; flags override it.")}
    | CACHE_DIRECTORY_FLAG
)
_JOBS_FLAG = {"jobs": Flag("Runs at once, each in its own process.", int, 1)}
_SETTINGS = get_built_in_settings()

COMMANDS = {
    "inspect": Command(run_inspect, {"data": _DATA_FLAG} | JSON_FLAG, {"input": ReadSettings}),
    "train": Command(
        run_train,
        {"data": _DATA_FLAG}
        | _TRAINING_FLAGS
        | {"resume": Flag("Continue the run in --out.", bool, False)}
        | OVERWRITE_FLAG,
        _SETTINGS,
        common_settings=(
            "item_table",
            "user_table",
            "repeats",
            "test_from",
            "cutoffs",
            "user_column",
            "item_column",
            "time_column",
            "min_rating",
            "serve",
            "sampler",
        ),
    ),
    "evaluate": Command(
        run_evaluate,
        RUN_FLAG
        | {
            "data": Flag("A log of what happened after the run's own, to score it on."),
            "cutoffs": Flag("The lengths of the lists to score, as in 10,20.", list),
        }
        | JSON_FLAG,
        {"input": ReadSettings},
        common_settings=(),
    ),
    **update.COMMANDS,
    **serving.COMMANDS,
    "regions": Command(
        run_regions,
        {"data": _DATA_FLAG}
        | USER_FLAG
        | {"plot": Flag("A picture to write, such as user.png.")}
        | {"preset": Flag("'paper' starts from the paper's settings.", default="default")},
        {"regions": RegionSettings, "input": ReadSettings},
    ),
    "compare": Command(
        run_compare,
        {
            "data": Flag("Data sets.", list),
            "samplers": Flag("Samplers or variants. By default, all samplers but full.", list),
            "encoders": Flag("Encoders. By default, lightgcn.", list),
            "seeds": Flag("Runs of each combination. By default, 3.", int),
            "sweep": Flag("A setting and its values, as in regions=1,10,100.", repeatable=True),
            "reference": Flag("The row to test the others against. By default, the best baseline."),
            "trials": Flag("First tune each combination with this many trials.", int),
            "grid": Flag("The values that trials try, as in l2=0.001,0.01.", repeatable=True),
            "cpu_limit": Flag("CPU seconds for each training, its precomputation included."),
        }
        | _TRAINING_FLAGS
        | {"cache_dir": Flag("Where regions are cached. By default, each run builds its own.")}
        | _JOBS_FLAG,
        _SETTINGS,
        common_settings=("loss", "epochs", "split", "cutoffs"),
    ),
    "tune": Command(
        run_tune,
        {
            "data": _DATA_FLAG,
            "trials": Flag("Settings to try, those tried before included.", int, 20),
        }
        | _TRAINING_FLAGS
        | _JOBS_FLAG
        | {"storage": Flag("An Optuna database URL, for workers on several machines.")},
        _SETTINGS,
        common_settings=("sampler", "encoder", "loss", "epochs"),
    ),
}
