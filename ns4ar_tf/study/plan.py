"""Expands the settings of a comparison into its rows, and computes the key of each run."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from ns4ar_tf.data import Split, SplitSettings
from ns4ar_tf.encoders import ENCODERS
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations
from ns4ar_tf.persistence.run_config import get_settings
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.settings import Settings, setting
from ns4ar_tf.signals import ALL, POPULARITY
from ns4ar_tf.study.search_space import get_search_space
from ns4ar_tf.training.config import Config

BUILT_IN_VARIANTS = {"ns4ar-paper": {"sampler": "ns4ar", "preset": "paper"}}
TEST_SET_SETTINGS = ("cutoffs", "test_users", *SplitSettings.model_fields)  # equal in every row
# The full softmax fits in memory only for small catalogues.
_DEFAULT_SAMPLERS = [name for name in SAMPLERS.built_in if name != "full"]
_SEARCH_KEYS = {"trials", "grid"}  # they choose a run's settings, and do not affect its result
_SAME_TEST_SET = "all rows must use the same test set."


class PlanSettings(Settings):
    data: list[Any] = setting(..., "Data sets.", min_length=1)
    samplers: list[Any] = setting(_DEFAULT_SAMPLERS, "Samplers or variants.", min_length=1)
    encoders: list[Any] = setting(["lightgcn"], "Encoders.", min_length=1)
    seeds: int = setting(3, "Runs of each combination.", ge=1)
    trials: int = setting(0, "Tuning trials for each combination.", ge=0)
    grid: dict[str, list[float]] = setting({}, "Settings, each with the values that trials try.")
    cpu_limit: float | None = setting(None, "CPU seconds for each training.", gt=0)
    reference: str | None = setting(None, "The row that the others are tested against.")
    sweep: dict[str, list[Any]] = setting({}, "Settings, each with the values to try.")
    variants: dict[str, dict[str, Any]] = setting({}, "Named rows, each a sampler and settings.")

    @pydantic.field_validator("data", "samplers", "encoders", mode="before")
    @classmethod
    def _convert_to_list(cls, value: Any) -> list[Any]:
        elements = value if isinstance(value, list | tuple) else [value]
        return [element.strip() if isinstance(element, str) else element for element in elements]


@dataclass(frozen=True)
class Trial:
    """One point of a grid search."""

    point: dict[str, float]  # the value of each searched setting
    score: float  # on validation; −∞ if the training failed


@dataclass(frozen=True)
class Row:
    """One row of a results table: a configuration that runs on each data set with each seed."""

    encoder: str
    label: str  # the sampler or variant, with any swept values
    config: Config
    seed_count: int
    stored_config: Mapping[str, Any] | None = None  # its entry in plan.json, not migrated
    trials: Sequence[Trial] = ()  # of its finished grid search
    edge_settings: Sequence[str] = ()  # those whose chosen value is at the edge of these trials

    @property
    def axes(self) -> dict[str, list[float]]:
        """The values of each setting in its grid search; empty if it has none."""
        return (self.stored_config or {}).get("grid", {})

    @property
    def cpu_limit(self) -> float | None:
        """The CPU seconds for each of its trainings."""
        return (self.stored_config or {}).get("cpu_limit")


def make_rows(
    plan: PlanSettings,
    shared_settings: Mapping[str, Any],
    protocol: Mapping[str, Any] | None = None,
) -> list[Row]:
    """The rows of a comparison.

    Args:
        plan: The encoders, samplers, variants and sweeps to compare.
        shared_settings: Applied to every row that has the setting. At least one row must have it.
        protocol: The split, scoring and test settings of the rows that are already stored.
    """
    _validate_plan(plan, shared_settings)
    defaults = {
        # Only the sampler may differ within a table, so a variant's preset does not set the loss.
        "loss": "hinge" if shared_settings.get("preset") == "paper" else "bpr",
        # Every row gets a popularity term, and no other signal unless `blend` is given.
        "blend": True,
        "signals": [ALL if "blend" in shared_settings else POPULARITY],
        "warm_start": False,
        "rerank": False,
        "search": False,
        **(protocol or {}),
    }
    variants = BUILT_IN_VARIANTS | plan.variants
    rows: dict[tuple[str, str], Row] = {}
    for encoder, sampler in itertools.product(plan.encoders, plan.samplers):
        encoder, sampler = ENCODERS.get_name(encoder), SAMPLERS.get_name(sampler)
        overrides: dict[str, Any] = {"encoder": encoder, "sampler": sampler}
        overrides |= variants.get(sampler, {})
        seed_count = PlanSettings(data=plan.data, seeds=overrides.pop("seeds", plan.seeds)).seeds
        applicable = Config.of(overrides, defaults | dict(shared_settings)).to_dict()
        settings = {name: value for name, value in shared_settings.items() if name in applicable}
        sweep = {name: values for name, values in plan.sweep.items() if name in applicable}
        for values in itertools.product(*sweep.values()):
            point = dict(zip(sweep, values, strict=True))
            label = " ".join([sampler, *(f"{name}={value}" for name, value in point.items())])
            config = Config.of(settings | overrides | point, defaults)
            rows[encoder, label] = Row(encoder, label, config, seed_count)

    used_names = {name for row in rows.values() for name in row.config.to_dict()}
    for name in {*shared_settings, *plan.sweep, *plan.grid} - used_names:
        # Raises InputError, with a suggestion for the unused name.
        Config.of(next(iter(rows.values())).config.to_dict() | {name: None})
    searchable = {name for row in rows.values() for name in get_search_space(row.config)}
    if names := plan.grid.keys() - searchable:
        raise InputError(
            f"No row can search {min(names)}. --grid takes {', '.join(sorted(searchable))}."
        )
    if plan.cpu_limit and any(row.config.run.search for row in rows.values()):
        raise InputError("--cpu_limit is for one training a run, and --search makes several.")
    return list(rows.values())


def _validate_plan(plan: PlanSettings, shared_settings: Mapping[str, Any]) -> None:
    if conflicts := {"encoder", "sampler"} & {*shared_settings, *plan.sweep}:
        raise InputError(f"A comparison takes --{min(conflicts)}s, a list.")
    if conflicts := {*TEST_SET_SETTINGS, "seed", "serve"} & set(plan.sweep):
        raise InputError(f"{min(conflicts)} cannot be swept: {_SAME_TEST_SET}")
    if plan.grid and not plan.trials:
        raise InputError("--grid needs --trials: the number of its points that each row tries.")
    if conflicts := plan.grid.keys() & plan.sweep.keys():
        raise InputError(f"{min(conflicts)} cannot be in both --grid and --sweep.")
    for label, variant in plan.variants.items():
        if conflicts := variant.keys() & TEST_SET_SETTINGS:
            raise InputError(f"{label} cannot set {min(conflicts)}: {_SAME_TEST_SET}")


def compute_run_key(split: Split, row: Row, config: Config) -> str:
    """Hashes only the settings that `row` was stored with, so a new setting changes no key."""
    current = config.to_dict()
    stored = get_settings(row.stored_config or current)
    settings = {name: current.get(name, stored[name]) for name in stored.keys() - _SEARCH_KEYS}
    return compute_key(split.fingerprint, migrations.get_hashed_settings(settings))


def compute_key(*values: Any) -> str:
    """A hash of the JSON-serializable `values`, for use as a file name."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
