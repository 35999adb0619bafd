"""Settings for reading a log. By default, whatever is unambiguous in the data is inferred."""

from typing import Any, Literal

import pydantic

from ns4ar_tf.settings import Settings, setting
from ns4ar_tf.utils.urls import conceal_credentials


class ReadSettings(Settings):
    """What the columns and values of a log mean."""

    user_column: str | None = setting(None, "The column of users: a name, or a position from 1.")
    item_column: str | None = setting(None, "The column of items: a name, or a position from 1.")
    label_column: str | None = setting(
        None, "The column that tells clicks from impressions; 'none' makes every row a click."
    )
    rating_column: str | None = setting(None, "The column of ratings or counts; 'none' ignores it.")
    time_column: str | None = setting(None, "The column of times; 'none' ignores it.")
    weight_column: str | None = setting(
        None, "A column of each event's strength, such as a quantity, spend or watch time."
    )
    basket_column: str | None = setting(
        None, "The column of order ids. Default: a basket is a user's events at one time."
    )
    title_column: str | None = setting(None, "The item table's column of titles.")
    item_table_id_column: str | None = setting(None, "The item table's column of ids.")
    user_table_id_column: str | None = setting(None, "The user table's column of ids.")
    min_rating: float | None = setting(
        None, "The lowest rating that is a click; lower ones are impressions. Default: any above 0."
    )
    click_events: str | None = setting(
        None, "The labels to predict, separated by commas. Other labels become event types."
    )
    impression_events: str | None = setting(
        None, "Further labels that are impressions, separated by commas; 'all' for every non-click."
    )
    missing_ids: str | None = setting(
        None, "Ids that mean no id, separated by commas: their rows are dropped. 'none' keeps all."
    )
    impressions: str | None = setting(None, "A second file, of items that were shown.")
    query: str | None = setting(None, "The SQL that selects the log from a database's URL.")
    date_order: Literal["auto", "day_first", "month_first"] = setting(
        "auto", "How to read a date such as 01/02/2024."
    )
    layout: Literal["auto", "table", "lists"] = setting(
        "auto", "What a line of text holds: one event (table), or a user, then their items (lists)."
    )
    header: Literal["auto", "yes", "no"] = setting("auto", "Whether a row names the columns.")
    encoding: str = setting("utf-8", "The encoding of text files, such as cp1252 or utf-16.")

    @pydantic.field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("is not a text encoding") from None
        return name

    @pydantic.field_validator("impressions")
    @classmethod
    def _conceal_credentials(cls, value: str | None) -> str | None:
        return conceal_credentials(value)

    @pydantic.field_validator("header", mode="before")
    @classmethod
    def _convert_boolean(cls, value: Any) -> Any:
        return {"true": "yes", "false": "no"}.get(str(value).lower(), value)

    @pydantic.field_validator(
        "click_events", "impression_events", "missing_ids", "impressions", mode="before"
    )
    @classmethod
    def _convert_to_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(value) if hasattr(value, "__fspath__") else value
