"""A run's settings: one flat namespace for users, routed to the components that declare each name.

In order of precedence, a value comes from the user, from the defaults of the preset, the encoder
and the loss, from the hyperparameter preset that the data selects, or from its field's default.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import pydantic

from ns4ar_tf.data import Interactions, ReadSettings, SplitSettings
from ns4ar_tf.encoders import ENCODERS
from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.losses.settings import LossSettings
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.settings import Settings, setting
from ns4ar_tf.signals import ALL, EMBEDDINGS, POPULARITY, SIGNALS
from ns4ar_tf.training.presets import (
    HYPERPARAMETER_PRESETS,
    LIGHTGCN_SETTINGS,
    HyperparameterPreset,
    select_initial_preset,
)
from ns4ar_tf.training.settings import TrainSettings
from ns4ar_tf.utils.urls import conceal_credentials

PAPER_SETTINGS = {
    "similarity": "paper",
    "region_weight": "affinity",
    "candidates": 20,
    "core_share": 0.5,
    "shown_weight": 1 / 15,
    "pool": 0,
}
# A user who gives one of these studies the graph model, and expects it to be trained fully.
_GRAPH_MODEL_SETTINGS = ("encoder", "sampler", "loss", "epochs", "patience")
_SECTIONS = ("run", "training", "loss", "encoder", "sampler", "splitting", "reading")


class RunSettings(Settings):
    encoder: str = setting("lightgcn", f"{', '.join(ENCODERS.built_in)}, or a class's import path.")
    sampler: str = setting("ns4ar", f"{', '.join(SAMPLERS.built_in)}, or a class's import path.")
    preset: Literal["default", "paper"] = setting(
        "default", "'paper' starts from the paper's settings; other settings override it."
    )
    blend: bool = setting(True, "Add other signals to the embeddings, weighted on validation.")
    search: bool = setting(
        True,
        "With the softmax loss, let validation choose the temperature and what goes with it. "
        "Off if --epochs or --temperature is given; then the data's size sets them.",
    )
    signals: tuple[str, ...] = setting(
        (ALL,),
        "The signals that validation may add, separated by commas: 'all' for the built-in ones, "
        f"any of {', '.join(SIGNALS.built_in)}, or a class's import path.",
    )
    exclude_signals: tuple[str, ...] = setting(
        (),
        "Signals to leave out, separated by commas. Without 'embeddings', the graph model, and "
        "'next_click', a run is much faster.",
    )
    pipeline_stopping: bool = setting(
        True,
        "Train, search and refit the graph and next-click models only while the whole pipeline "
        f"gains on validation. Off if one of {', '.join(_GRAPH_MODEL_SETTINGS)} is given.",
    )
    time_limit: float | None = setting(
        None,
        "Seconds for the whole run. Stages that do not fit are shortened or skipped, so the result "
        "then depends on the machine.",
        gt=0,
        allow_inf_nan=False,
    )
    rerank: bool | None = setting(
        None,
        "Try a neural reranker, and keep it if held-out clicks favour it. By default, when "
        "the blend has all signals and the log has times, event types or item categories.",
    )
    item_table: str | None = setting(
        None, "A file or URL of the items' titles, categories, text and numbers."
    )
    user_table: str | None = setting(
        None, "A file or URL of the users' categories, tags, numbers and dates."
    )
    refit: bool | None = setting(
        None, "Learn the validation clicks too before testing. By default, after a split at dates."
    )
    serve: bool | None = setting(
        None,
        "What the saved model learns. By default, every click except a given test file's. "
        "--serve adds that file too, and --noserve saves the model that was tested.",
    )
    warm_start: bool = setting(
        True, "With times, retrain from the current weights, in fewer epochs."
    )
    train_users: int | None = setting(
        None,
        "The most users to train on, or 0 for all: a sample by --split_seed, after which every "
        "user is served from their history. By default, as many as make 15 million rows, where "
        "each user counts as 25 more.",
        ge=0,
    )
    test_users: int | None = setting(
        None,
        "The most users to test on: a fixed sample of more. By default 50,000, falling to 10,000 "
        "as the catalogue grows from 60,000 items to 300,000.",
        ge=1,
    )

    @pydantic.field_validator("signals", "exclude_signals", mode="before")
    @classmethod
    def _resolve_signal_names(cls, value: Any) -> list[str]:
        signals = value.split(",") if isinstance(value, str) else value
        if not isinstance(signals, list | tuple):
            signals = [signals]
        names = [SIGNALS.get_name(signal) for signal in signals]
        for name in set(names) - {ALL, *SIGNALS.built_in}:
            SIGNALS.load(name)
        return names

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> RunSettings:
        if self.train_users and self.serve is False:
            raise ValueError("train_users needs serve: the tested model knows only the sample.")
        for name in sorted({ALL, POPULARITY}.intersection(self.exclude_signals)):
            raise ValueError(f"exclude_signals cannot have {name!r}: every model has 'popularity'")
        if EMBEDDINGS in self.exclude_signals and not self.blend:
            raise ValueError(f"exclude_signals has {EMBEDDINGS!r}, the only signal without blend")
        return self

    @pydantic.field_validator("item_table", "user_table", mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else conceal_credentials(value)


def get_built_in_settings() -> dict[str, type[Settings]]:
    """Every settings class, by the name of the component that it configures."""
    common: dict[str, type[Settings]] = {
        "run": RunSettings,
        "training": TrainSettings,
        "loss": LossSettings,
        "split": SplitSettings,
        "input": ReadSettings,
    }
    plugins = ENCODERS.built_in | SAMPLERS.built_in
    return common | {name: settings for name, (_, settings) in plugins.items()}


@dataclass(frozen=True)
class Config:
    """Each component's validated settings. Make one with `Config.of`."""

    run: RunSettings
    training: TrainSettings
    loss: Any
    encoder: Any
    sampler: Any
    splitting: SplitSettings
    reading: ReadSettings
    given: frozenset[str]  # the settings that the user chose
    presets: tuple[HyperparameterPreset, ...]  # the candidate values of the unresolved settings

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        offered: Mapping[str, Any] | None = None,
        presets: Sequence[HyperparameterPreset] = HYPERPARAMETER_PRESETS,
    ) -> Config:
        """Resolves and validates settings.

        Args:
            given: The user's settings by name. Each must apply to the run; None is the default.
            offered: Settings that are used where they apply and are not given.
            presets: Candidate values for the settings that are neither given nor offered.
        """
        merged = {**(offered or {}), **given}
        explicit = {name: value for name, value in merged.items() if value is not None}
        components = _select_components(explicit)
        classes = _get_settings_classes(components)
        applicable = {
            name for settings_class in classes.values() for name in settings_class.model_fields
        }
        for name in given:
            if name not in applicable:
                raise _make_inapplicable_setting_error(name, components, applicable)

        values = _get_dependent_defaults(explicit, components, classes) | explicit | components
        sections = {
            section: _make_settings(settings_class, values)
            for section, settings_class in classes.items()
        }
        unresolved = applicable - values.keys() if sections["loss"].is_softmax else set()
        if components["encoder"] != "lightgcn":
            unresolved -= set(LIGHTGCN_SETTINGS)
        return cls(
            **sections,
            given=frozenset(given.keys() & explicit.keys()),
            presets=tuple(
                {n: v for n, v in preset.items() if n in unresolved} for preset in presets
            ),
        )

    @property
    def unresolved(self) -> frozenset[str]:
        """The names of the settings that `resolve_for_data` or the search has yet to set."""
        return frozenset(self.presets[0])

    def replace_values(self, values: Mapping[str, Any]) -> Config:
        """A copy with some settings fixed at `values`. The components stay the same."""
        sections = {}
        for section in _SECTIONS:
            settings = getattr(self, section)
            if values.keys() & type(settings).model_fields.keys():
                sections[section] = _make_settings(type(settings), {**dict(settings), **values})
        presets = tuple(
            {n: v for n, v in preset.items() if n not in values} for preset in self.presets
        )
        return replace(self, **sections, presets=presets)

    def resolve_for_data(self, data: Interactions) -> Config:
        """A copy whose unresolved settings have the values that suit the size of `data`."""
        return self.replace_values(self.presets[select_initial_preset(data)])

    def to_dict(self) -> dict[str, Any]:
        """Every setting by name, ready for JSON. An unresolved one is None."""
        values: dict[str, Any] = {}
        for section in _SECTIONS:
            values |= getattr(self, section).model_dump(mode="json")
        return values | dict.fromkeys(self.unresolved)


def _select_components(explicit: Mapping[str, Any]) -> dict[str, str]:
    """The names of the encoder, the sampler and the loss."""
    defaults = RunSettings()
    encoder = ENCODERS.get_name(explicit.get("encoder", defaults.encoder))
    sampler = SAMPLERS.get_name(explicit.get("sampler", defaults.sampler))
    # The softmax needs many negatives, which only a sampler with a pool has.
    has_pool = "pool" in SAMPLERS.get_settings_class(sampler).model_fields
    loss = "softmax" if has_pool and str(explicit.get("pool")) != "0" else "bpr"
    if explicit.get("preset") == "paper":
        loss = "hinge"
    return {
        "encoder": encoder,
        "sampler": sampler,
        "loss": LOSSES.get_name(explicit.get("loss", loss)),
    }


def _get_settings_classes(components: Mapping[str, str]) -> dict[str, Any]:
    return {
        "run": RunSettings,
        "training": TrainSettings,
        "loss": LOSSES.get_settings_class(components["loss"]),
        "encoder": ENCODERS.get_settings_class(components["encoder"]),
        "sampler": SAMPLERS.get_settings_class(components["sampler"]),
        "splitting": SplitSettings,
        "reading": ReadSettings,
    }


def _get_dependent_defaults(
    explicit: Mapping[str, Any], components: Mapping[str, str], classes: Mapping[str, Any]
) -> dict[str, Any]:
    """The defaults that depend on other settings."""
    values = classes["loss"].training_defaults | classes["encoder"].training_defaults
    values["search"] = "epochs" not in explicit
    values["pipeline_stopping"] = explicit.keys().isdisjoint(_GRAPH_MODEL_SETTINGS)
    if explicit.get("split") == "last":  # the next-click literature reports at 10
        values["cutoffs"] = (10, 20)
    if explicit.get("preset") == "paper":
        values["blend"] = False
        if components["sampler"] == "ns4ar":
            values |= PAPER_SETTINGS
    return values


def _make_settings(settings_class: Any, values: Mapping[str, Any]) -> Any:
    fields = settings_class.model_fields
    return settings_class(**{name: value for name, value in values.items() if name in fields})


def _make_inapplicable_setting_error(
    name: str, components: Mapping[str, str], applicable: set[str]
) -> InputError:
    classes = get_built_in_settings()
    if declared_by := [key for key, settings in classes.items() if name in settings.model_fields]:
        return InputError(
            f"Setting {name!r} belongs to {', '.join(declared_by)}, and this run uses "
            f"{components['encoder']} with {components['sampler']}."
        )
    return make_unknown_name_error("setting", name, applicable)
