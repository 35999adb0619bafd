"""Settings of the split."""

import re
from typing import Any, Literal

import pydantic

from ns4ar_tf.settings import Settings, setting

SPLIT_VERSION = 2
_SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(
    r"(\d*\.?\d+) ?(s(?:ec(?:ond)?s?)?|min(?:ute)?s?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)"
)


class SplitSettings(Settings):
    """How clicks are divided among training, validation and test."""

    split: Literal["auto", "global_time", "time", "last", "random", "given"] = setting(
        "auto",
        "How to hold out clicks. auto: a directory's own split, else at two dates, else each "
        "user's latest clicks, else at random.",
    )
    test_from: str | None = setting(None, "The date at which the test period begins.")
    horizon: str | None = setting(
        None,
        "How long a list is used, as in 30min, 12h, 14d or 2w: the length of the validation and "
        "test periods. By default, each holds a tenth of the clicks.",
    )
    valid_split: Literal["random", "cluster"] = setting(
        "random",
        "Which training clicks validate, in a directory without times or a valid file. 'cluster' "
        "takes similar items together, which suits a test file that was split by time.",
    )
    repeats: bool = setting(False, "Also predict and recommend items that a user clicked before.")
    keep_moments: bool = setting(
        True,
        "Keep clicks of one time, such as a basket, together. If not, auto splits for each user.",
    )
    min_count: int = setting(
        0, "Keep only users and items with at least this many clicks (the k-core).", ge=0
    )
    split_seed: int = setting(0, "The seed of the split, apart from the model's.", ge=0)
    split_version: int = setting(
        SPLIT_VERSION,
        "The version of the split and of its fingerprint. Stored work resumes with its own.",
        ge=1,
        le=SPLIT_VERSION,
    )

    @pydantic.field_validator("test_from", mode="before")
    @classmethod
    def _convert_date_to_text(cls, value: Any) -> Any:
        return value.isoformat() if hasattr(value, "isoformat") else value

    @pydantic.field_validator("horizon", mode="before")
    @classmethod
    def _validate_horizon(cls, value: Any) -> Any:
        if hasattr(value, "total_seconds"):
            value = f"{value.total_seconds():.0f}s"
        if value is not None and not _parse_duration(str(value)):
            raise ValueError("should be a positive number and a unit, as in 30min, 12h, 14d or 2w")
        return value

    @property
    def horizon_seconds(self) -> float | None:
        return _parse_duration(self.horizon) if self.horizon else None


def _parse_duration(text: str) -> float | None:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        return None
    unit = next(unit for unit in _SECONDS_BY_UNIT if match[2].startswith(unit))
    return float(match[1]) * _SECONDS_BY_UNIT[unit]
