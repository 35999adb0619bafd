"""The JSON bodies and query strings of the service. Requests are derived from `serving.options`."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictBool,
    StrictInt,
    StringConstraints,
    create_model,
)

from ns4ar_tf.serving.options import (
    OptionSpec,
    OptionType,
    RecommendOptions,
    RecommendUsersOptions,
    SimilarOptions,
    get_option_specs,
)

MAX_INTEGER, MAX_LISTS, MAX_EXPRESSIONS, MAX_TEXT_LENGTH = 1000, 256, 16, 1000

Text = Annotated[str, StringConstraints(max_length=MAX_TEXT_LENGTH)]
Id = Text | StrictInt
_ListsByUser = dict[Text, list[Id]] | list[list[Id]]
_Cells = dict[Text, Id | StrictBool | FiniteFloat | list[Id] | None]
_Expressions = Annotated[list[Text], Field(max_length=MAX_EXPRESSIONS)]

_BODY_TYPES: dict[OptionType, Any] = {
    OptionType.BOOLEAN: bool,
    OptionType.INTEGER: int,
    OptionType.CHOICE: str,
    OptionType.QUERY_IDS: Annotated[list[Id], Field(max_length=MAX_LISTS)],
    OptionType.SEQUENCE: list[Id],
    OptionType.EVENT_TYPES: list[Id] | _ListsByUser,
    OptionType.USER_FILTER: list[Id],
    OptionType.ITEM_FILTER: list[Id] | dict[Text, list[Id]],
    OptionType.HISTORIES: _ListsByUser,
    OptionType.ATTRIBUTES: _Cells | Annotated[dict[Text, _Cells], Field(max_length=MAX_LISTS)],
    OptionType.CANDIDATES: list[Id] | _ListsByUser,
    OptionType.EXPRESSIONS: _Expressions,
}
# A query string gives a list by repeating its name, and has no list for each user.
_QUERY_TYPES: dict[OptionType, Any] = {
    OptionType.BOOLEAN: bool,
    OptionType.INTEGER: int,
    OptionType.CHOICE: str,
    OptionType.QUERY_IDS: Annotated[list[Text], Field(max_length=MAX_LISTS)],
    OptionType.SEQUENCE: list[Text],
    OptionType.EVENT_TYPES: list[Text],
    OptionType.USER_FILTER: list[Text],
    OptionType.ITEM_FILTER: list[Text],
    OptionType.CANDIDATES: list[Text],
    OptionType.EXPRESSIONS: _Expressions,
}


def _make_request_model(name: str, options_class: type, is_query: bool) -> Any:
    """The pydantic model of a query string or a body, with the fields of `options_class`."""
    types = _QUERY_TYPES if is_query else _BODY_TYPES
    fields: dict[str, Any] = {}
    for option, spec in get_option_specs(options_class).items():
        if spec.in_http and spec.type in types:
            is_singular = is_query and spec.type is OptionType.QUERY_IDS  # as in ?user=a&user=b
            alias = option.removesuffix("s") if is_singular else None
            fields[option] = _make_field(spec, types[spec.type], alias)
    examples: Any = [{next(iter(fields)): ["id"], "k": 10}]  # for the /docs page
    config = ConfigDict(extra="forbid", json_schema_extra={"examples": examples})
    return create_model(name, __config__=config, **fields)


def _make_field(spec: OptionSpec, annotation: Any, alias: str | None) -> tuple[Any, Any]:
    if spec.type is OptionType.INTEGER:
        annotation = Annotated[annotation, Field(ge=spec.minimum, le=MAX_INTEGER)]
    if spec.choices:
        annotation = Literal[spec.choices]
    field = Field(spec.default, description=spec.description, alias=alias)
    return annotation | None if spec.default is None else annotation, field


class ExplainFields(BaseModel, extra="forbid"):
    user: Id = Field(description="A known user's id.")
    item: Id = Field(description="An item's id.")
    k: int = Field(10, ge=0, le=MAX_INTEGER, description="The most entries of history.")


class ScoredItem(BaseModel):
    item: Id
    score: float
    title: str | None = None


class UserList(BaseModel):
    user: Id
    source: str = Field(description="user, history, attributes, trending or popular.")
    items: list[ScoredItem]


class ItemList(BaseModel):
    query: Id
    items: list[ScoredItem]


class ScoredUser(BaseModel):
    user: Id
    score: float


class UsersForItem(BaseModel):
    item: Id
    users: list[ScoredUser]


class ListsResponse[RankedList](BaseModel):
    version: int
    lists: list[RankedList]
    unmatched: dict[str, list[str]] = Field(
        {}, description="By field: the ids and conditions that matched nothing, if there are any."
    )


class HistoryEntry(BaseModel):
    item: Id
    title: str | None = None
    events: str | None = Field(None, description="Its event types, if the run has several.")
    paths: int = Field(description="How many other users clicked both items.")
    signals: dict[str, float] = Field(description="What it adds to each signal that reads events.")


class ExplainResponse(BaseModel):
    version: int
    user: Id
    item: Id
    title: str
    score: float
    rank: int | None = Field(description="null if the item is left out of the user's list.")
    facts: list[str] = Field(description="The user's events on the item.")
    signals: dict[str, float] = Field(description="They add up to score.")
    history: list[HistoryEntry] = Field(description="The largest contribution first.")


class ErrorResponse(BaseModel):
    detail: str


class EndpointModels(NamedTuple):
    """The pydantic models of one path."""

    body: Any
    query: Any
    response: Any


def _make_list_models(options_class: type, list_model: Any) -> EndpointModels:
    name = options_class.__name__.removesuffix("Options")
    return EndpointModels(
        _make_request_model(f"{name}Body", options_class, is_query=False),
        _make_request_model(f"{name}Query", options_class, is_query=True),
        ListsResponse[list_model],
    )


RECOMMEND = _make_list_models(RecommendOptions, UserList)
SIMILAR = _make_list_models(SimilarOptions, ItemList)
RECOMMEND_USERS = _make_list_models(RecommendUsersOptions, UsersForItem)
EXPLAIN = EndpointModels(ExplainFields, ExplainFields, ExplainResponse)
