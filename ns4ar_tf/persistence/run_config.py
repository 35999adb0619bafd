"""Stored run configurations: `config.json`, `best.json` and the rows of a comparison.

Each holds the value of every setting, so stored work never depends on a release's defaults. A
setting that validation has yet to choose is None, and "recipes" lists its candidate values.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ns4ar_tf.data import Split
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations, storage
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.presets import HYPERPARAMETER_PRESETS

FORMAT = 4
type RunConfig = dict[str, Any]
_METADATA_KEYS = {
    *("format", "data", "fingerprint", "given", "recipes"),
    *("tuning", "searched", "updated", "run_id", "log_schema", "cache_dirs"),
}


def make_run_config(split: Split, config: Config) -> RunConfig:
    """Return the run configuration of work on `split` with `config`."""
    run_config = {"format": FORMAT, "data": split.name, "fingerprint": split.fingerprint}
    run_config |= config.to_dict() | {"given": sorted(config.given)}
    return run_config | ({"recipes": list(config.presets)} if config.unresolved else {})


def migrate_config(stored: Mapping[str, Any], source: storage.Source) -> RunConfig:
    """Validate `stored` and return it in the current format. `source` names it in errors."""
    if "fingerprint" not in stored:
        raise InputError(f"{source} is damaged or not from ns4ar_tf: it has no fingerprint.")
    run_config = migrations.migrate_run_config(stored)
    storage.check_version(source, run_config["format"], FORMAT)
    return run_config


def read_run_config(source: storage.Source) -> RunConfig:
    """Return the run configuration in the file `source`, in the current format."""
    return migrate_config(storage.read_json(source), source)


def get_settings(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `run_config` that are settings."""
    return {name: value for name, value in run_config.items() if name not in _METADATA_KEYS}


def restore_config(run_config: Mapping[str, Any]) -> Config:
    """Return the settings of `run_config`, which is in the current format."""
    presets = run_config.get("recipes", HYPERPARAMETER_PRESETS)
    config = Config.of({}, get_settings(run_config), presets)
    return replace(config, given=frozenset(run_config["given"]))


def resolve_resumed_config(
    requested: Config, run_config: Mapping[str, Any], directory: Path
) -> Config:
    """Return the stored settings, or raise InputError if one that the user gave has changed.

    `time_limit` is the exception: it applies to one command.

    Args:
        requested: The settings of the command that resumes the work.
        run_config: The work's run configuration, in the current format.
        directory: Names the work in the error.
    """
    stored = restore_config(run_config).replace_values({"time_limit": requested.run.time_limit})
    old, new = stored.to_dict(), requested.to_dict()
    differences = [
        f"{name} was {old.get(name)!r} and is now {new[name]!r}"
        for name in new
        if (name in requested.given or name in stored.given) and old.get(name) != new[name]
    ]
    if differences:
        raise InputError(f"Cannot resume {directory}: {'; '.join(differences)}.")
    return stored


def check_same_data(split: Split, run_config: Mapping[str, Any], directory: Path) -> None:
    """Raise InputError unless the work in `directory`, with `run_config`, was done on `split`."""
    if run_config.get("fingerprint") != split.fingerprint:
        raise InputError(
            f"Cannot resume {directory}: the data or its split differs from "
            f"{run_config.get('data')!r} as it was."
        )


def read_settings(path: str | Path) -> dict[str, Any]:
    """Return the settings at `path`: a user's JSON file, a `config.json` or a `best.json`."""
    return _read_settings_and_presets(path)[0]


def load_config(given: Mapping[str, Any], path: str | Path | None) -> Config:
    """Return the settings in the file at `path`, if any, overridden by `given`.

    If `given` names another component than the file does, the file's settings of it are ignored.
    """
    if not path:
        return Config.of(given)
    stored, presets = _read_settings_and_presets(path)
    stored.pop("data", None)
    if any(kind in stored and kind in given for kind in ("encoder", "sampler", "loss")):
        Config.of(stored)  # an invalid setting in the file is still an error
        config = Config.of(given, stored, presets)
        return replace(config, given=config.given | (stored.keys() & config.to_dict().keys()))
    return Config.of({**stored, **given}, None, presets)


def _read_settings_and_presets(path: str | Path) -> tuple[dict[str, Any], Any]:
    path = storage.expand_path(path)
    content = storage.read_json(path)
    if "fingerprint" in content:  # a run configuration, whose "data" is only informative
        config = restore_config(migrate_config(content, path))
        return migrations.drop_resume_only_settings(config.to_dict()), config.presets
    storage.check_version(path, content.pop("format", FORMAT), FORMAT)
    return content, HYPERPARAMETER_PRESETS
