"""The options of each request for lists. Keywords, flags and HTTP fields derive from them."""
# ruff: noqa: RUF009 (`declare_option` returns a dataclass field)

import functools
import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from enum import Enum, auto
from typing import Any, Concatenate, NamedTuple

import numpy as np

from ns4ar_tf.errors import InputError

RELATIONS = ("similar", "complementary")


class OptionType(Enum):
    """What an option holds. `cli.serving` and `http.schemas` each map these to their own types."""

    BOOLEAN = auto()
    INTEGER = auto()
    CHOICE = auto()
    TEXT = auto()
    QUERY_IDS = auto()  # the users or items that each get a list
    SEQUENCE = auto()  # one ordered list, in which values may repeat
    EVENT_TYPES = auto()  # a SEQUENCE, or one for each user
    ITEM_FILTER = auto()  # item ids: one set for all queries, or one for each
    USER_FILTER = auto()  # user ids: one set for all queries
    HISTORIES = auto()  # a SEQUENCE for each user, or a log of events
    CANDIDATES = auto()  # an ITEM_FILTER, or a log of user and item pairs
    PAIRS = auto()  # a log of user and item pairs
    EXPRESSIONS = auto()  # strings that may contain commas
    ATTRIBUTES = auto()  # cells by column, those for each user, or a table
    ITEM_ROWS = auto()  # rows of the item table
    READ_SETTINGS = auto()


class NegatedFlag(NamedTuple):
    """A flag that stands for the opposite of a BOOLEAN option."""

    name: str
    description: str


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one option.

    Args:
        type: What it holds.
        description: Its help text in every interface.
        default: Its default value.
        minimum: The lowest value of an INTEGER.
        choices: The values of a CHOICE.
        negated_flag: The command's flag, in place of one with the option's own name.
        flag_name: The name of the command's flag, if it is not the option's own.
        in_http: Whether the HTTP service accepts it.
    """

    type: OptionType
    description: str
    default: Any = None
    minimum: int = 0
    choices: tuple[str, ...] = ()
    negated_flag: NegatedFlag | None = None
    flag_name: str | None = None
    in_http: bool = True


def declare_option(*arguments: Any, **keywords: Any) -> Any:
    """A dataclass field that carries `OptionSpec(*arguments, **keywords)`."""
    spec = OptionSpec(*arguments, **keywords)
    return field(default=spec.default, metadata={"spec": spec})


def get_option_specs(options_class: Any) -> Mapping[str, OptionSpec]:
    """The options of `options_class` by name, in the order of its signature."""
    return _collect_option_specs(options_class)  # mypy takes a dataclass's type as unhashable


@functools.cache
def _collect_option_specs(options_class: Any) -> Mapping[str, OptionSpec]:
    positional_first = sorted(fields(options_class), key=lambda option: bool(option.kw_only))
    return {option.name: option.metadata["spec"] for option in positional_first}


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """`value` as an int. Raises an `InputError` about `name` unless it is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} should be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class RequestOptions:
    """Validates the fields of a subclass, which each come from `declare_option`."""

    def __post_init__(self) -> None:
        for name, spec in get_option_specs(type(self)).items():
            if (value := getattr(self, name)) is spec.default:
                continue
            if spec.type is OptionType.INTEGER:
                validate_integer(name, value, spec.minimum)
            if spec.choices and value not in spec.choices:
                choices = " or ".join(spec.choices)
                raise InputError(f"{name} should be {choices}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ListOptions(RequestOptions):
    """The options that `recommend` and `similar` share."""

    allow: Any = declare_option(OptionType.ITEM_FILTER, "List only these items.")
    block: Any = declare_option(OptionType.ITEM_FILTER, "Never list these items.")
    where: str | list[str] | None = declare_option(
        OptionType.EXPRESSIONS,
        "Conditions on the item table that must all hold, such as genres=Comedy or 'price<5'.",
    )
    max_per: str | list[str] | Mapping[str, int] | None = declare_option(
        OptionType.EXPRESSIONS, "The most items with one value of a column, such as brand:2."
    )
    item_table: Any = declare_option(
        OptionType.ITEM_ROWS,
        "Changed rows of the item table, such as today's stock, for the rules of this call only.",
        in_http=False,
    )
    titles: bool = declare_option(
        OptionType.BOOLEAN, "Add each item's title from the item table.", False
    )


@dataclass(frozen=True)
class RecommendOptions(ListOptions):
    """The arguments of `Recommender.recommend`."""

    users: Any = declare_option(
        OptionType.QUERY_IDS,
        "User ids. By default those of histories, else of candidates, else of the attributes "
        "given, else all who have events (not over HTTP).",
    )
    k: int = declare_option(OptionType.INTEGER, "The most items in each list.", 10, minimum=1)
    _: KW_ONLY
    history: Any = declare_option(
        OptionType.SEQUENCE,
        "The items of one user's events, oldest first. They extend a known user's own history.",
    )
    histories: Any = declare_option(
        OptionType.HISTORIES, "A history for each user. A log's times and event types count."
    )
    history_events: Any = declare_option(
        OptionType.EVENT_TYPES,
        "The event type of each item of history or histories, such as view. By default, clicks.",
    )
    user_attributes: Any = declare_option(
        OptionType.ATTRIBUTES,
        "Users' attributes, in place of their rows in the run's user table.",
        flag_name="user_table",
    )
    candidates: Any = declare_option(
        OptionType.CANDIDATES, "The only items to rank for each user. A user without any gets none."
    )
    block_pairs: Any = declare_option(
        OptionType.PAIRS, "A log of users and the items that they never get.", in_http=False
    )
    boost: str | list[str] | Mapping[str, float] | None = declare_option(
        OptionType.EXPRESSIONS,
        "A condition on the item table and a factor, such as brand=acme:2 or 'stock<5:0.5'. "
        "It adds ln(factor) to the scores of the items that meet the condition.",
    )
    exclude_clicked: bool | None = declare_option(
        OptionType.BOOLEAN,
        "Leave out the items that the user clicked. The default, unless the run has repeats.",
        negated_flag=NegatedFlag(
            "include_clicked",
            "Also list the items that the user clicked, as a run with --repeats does by default. "
            "--noinclude_clicked lists only new items.",
        ),
    )
    max_repeats: int | None = declare_option(
        OptionType.INTEGER, "The most items in each list that the user clicked before."
    )
    exclude_shown: bool = declare_option(
        OptionType.BOOLEAN, "Leave out the items that the user was shown and did not click.", False
    )
    fallback: bool = declare_option(
        OptionType.BOOLEAN,
        "Give unknown users the trending list in place of an error, and add each list's source.",
        False,
    )
    approximate: bool | None = declare_option(
        OptionType.BOOLEAN,
        "Search an approximate index, which is faster for many users and items. By default, only "
        "if the run has stored one.",
        in_http=False,
    )
    ray_address: str | None = declare_option(
        OptionType.TEXT,
        "Rank on this Ray cluster: its head's HOST:PORT, or auto.",
        in_http=False,
    )
    reading: Mapping[str, Any] | None = declare_option(
        OptionType.READ_SETTINGS,
        "How to read the logs given here, where that differs from the run's own.",
        in_http=False,
    )


@dataclass(frozen=True)
class SimilarOptions(ListOptions):
    """The arguments of `Recommender.similar_items`."""

    items: Any = declare_option(
        OptionType.QUERY_IDS, "Item ids, which each get a list. By default, the whole catalogue."
    )
    k: int = declare_option(OptionType.INTEGER, "The most items in each list.", 10, minimum=1)
    _: KW_ONLY
    relation: str = declare_option(
        OptionType.CHOICE,
        "similar lists items of the same kind, and complementary items that are bought together.",
        "similar",
        choices=RELATIONS,
    )
    cart: Any = declare_option(
        OptionType.SEQUENCE, "Item ids that get one list together, in place of items."
    )


@dataclass(frozen=True)
class RecommendUsersOptions(RequestOptions):
    """The arguments of `Recommender.recommend_users`."""

    items: Any = declare_option(OptionType.QUERY_IDS, "Item ids, which each get a list of users.")
    k: int = declare_option(OptionType.INTEGER, "The most users in each list.", 100, minimum=1)
    _: KW_ONLY
    allow: Any = declare_option(OptionType.USER_FILTER, "List only these users.")
    block: Any = declare_option(OptionType.USER_FILTER, "Never list these users.")
    exclude_clicked: bool | None = declare_option(
        OptionType.BOOLEAN,
        "Leave out the users who clicked the item. The default, unless the run has repeats.",
        negated_flag=NegatedFlag(
            "include_clicked",
            "Also list the users who clicked the item, as a run with --repeats does by default. "
            "--noinclude_clicked lists only users to whom it is new.",
        ),
    )
    approximate: bool | None = declare_option(
        OptionType.BOOLEAN,
        "Score only a shortlist of users for each item, which is faster for a few items. By "
        "default, only among more than 200,000 users.",
        in_http=False,
    )


def expand_options[**Parameters, Options, Owner, Result](
    options_class: Callable[Parameters, Options],
) -> Callable[
    [Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, Parameters], Result]
]:
    """Decorates a method that takes an `options_class`, so that it takes that class's arguments.

    The method's signature and the "Args" of its docstring then list every option.
    """

    def decorate(method: Any) -> Any:
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            return method(self, options_class(*arguments, **keywords))

        signature = inspect.signature(method, annotation_format=Format.STRING)
        parameters = inspect.signature(options_class).parameters.values()
        argument_lines = [
            textwrap.fill(
                f"{name}: {spec.description}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
            for name, spec in get_option_specs(options_class).items()
        ]
        functools.update_wrapper(call, method, ("__module__", "__name__", "__qualname__"))
        call.__doc__ = "\n".join([inspect.getdoc(method) or "", "", "Args:", *argument_lines])
        vars(call)["__signature__"] = signature.replace(
            parameters=[signature.parameters["self"], *parameters]
        )
        return call

    return decorate
