"""The commands that query a trained run."""

from pathlib import Path
from typing import Any

import ns4ar_tf as ns
from ns4ar_tf.cli.flags import (
    OUTPUT_DIRECTORY_FLAG,
    OVERWRITE_FLAG,
    RUN_FLAG,
    USER_FLAG,
    Command,
    Flag,
)
from ns4ar_tf.data.readers.id_files import read_id_file
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.serving.options import (
    OptionSpec,
    OptionType,
    RecommendOptions,
    RecommendUsersOptions,
    SimilarOptions,
    get_option_specs,
)
from ns4ar_tf.serving.output import find_inputs, write_table
from ns4ar_tf.utils.urls import Url, parse_location

_FLAG_KEYWORDS: dict[OptionType, dict[str, Any]] = {
    OptionType.BOOLEAN: {"type": bool},
    OptionType.INTEGER: {"type": int},
    OptionType.CHOICE: {},
    OptionType.TEXT: {},
    OptionType.QUERY_IDS: {"type": list},
    OptionType.ITEM_FILTER: {"type": list},
    OptionType.USER_FILTER: {"type": list},
    OptionType.SEQUENCE: {"type": list, "ordered": True},
    OptionType.EVENT_TYPES: {"type": list, "ordered": True},
    OptionType.EXPRESSIONS: {"repeatable": True},
}
_PATH_TYPES = (
    OptionType.HISTORIES,
    OptionType.CANDIDATES,
    OptionType.PAIRS,
    OptionType.ATTRIBUTES,
    OptionType.ITEM_ROWS,
)
# These also have a `_file` flag.
_ID_FILE_TYPES = (OptionType.QUERY_IDS, OptionType.ITEM_FILTER, OptionType.USER_FILTER)
_LISTS_OUTPUT_FLAG = Flag(
    "A .csv or .parquet file or a directory for Parquet parts, local or on s3://, or a "
    "postgresql:// or sqlite:// URL with ?table=NAME. By default, CSV on standard output."
)


def run_recommend(run: str, out: str | None, **values: Any) -> None:
    """Write the best items for some users, for all, or for histories."""
    options, inputs = _parse_options(RecommendOptions, values)
    write_table(lambda: ns.Recommender.load(run).handler.recommend(options), out, inputs)


def run_recommend_users(run: str, out: str | None, **values: Any) -> None:
    """Write the users who are most likely to want some items."""
    options, inputs = _parse_options(RecommendUsersOptions, values)
    write_table(lambda: ns.Recommender.load(run).handler.recommend_users(options), out, inputs)


def run_similar(run: str, out: str | None, **values: Any) -> None:
    """Write similar or complementary items: for some items, a cart, or all."""
    options, inputs = _parse_options(SimilarOptions, values)
    write_table(lambda: ns.Recommender.load(run).handler.find_similar(options), out, inputs)


def run_explain(run: str, user: str, item: str) -> None:
    """Show which of a user's clicks led to an item."""
    print(ns.Recommender.load(run).explain(user, item).describe())


def run_export(run: str, out: str, k: int, overwrite: bool) -> None:
    """Write a SavedModel for serving, and the embeddings with their ids."""
    ns.Recommender.load(run).export(out, k=k, overwrite=overwrite)
    print(f"Exported to {out}")


def run_serve(run: str, **values: Any) -> None:
    """Answer requests over HTTP, and reload the run when it is replaced."""
    from ns4ar_tf.persistence import run_directory
    from ns4ar_tf.runs.updates import history
    from ns4ar_tf.utils.extras import require_extra

    with require_extra("serve", "ns4ar serve"):
        from ns4ar_tf.serving.http.reloader import ServedRun
        from ns4ar_tf.serving.http.server import ServerOptions, run_server

    def load_run() -> ServedRun:
        recommender = ns.Recommender.load(run, memory_map=False)  # `cp` may overwrite its files
        return ServedRun(recommender.handler, history.get_version(recommender.metrics))

    run_server(load_run, lambda: run_directory.get_run_version(run), ServerOptions(**values))


def _make_flags(options_class: type) -> dict[str, Flag]:
    """The flags of a command that takes `options_class` and writes a table."""
    flags = dict(RUN_FLAG)
    for name, spec in get_option_specs(options_class).items():
        flags |= _make_option_flags(name, spec)
    return flags | {"out": _LISTS_OUTPUT_FLAG}


def _make_option_flags(name: str, spec: OptionSpec) -> dict[str, Flag]:
    if spec.type is OptionType.READ_SETTINGS:  # the command has a flag for each setting
        return {}
    if spec.negated_flag:
        return {spec.negated_flag.name: Flag(spec.negated_flag.description, bool)}
    if spec.type in _PATH_TYPES:
        return {spec.flag_name or name: Flag(f"{spec.description} Takes a file or a URL.")}
    flags = {name: Flag(spec.description, default=spec.default, **_FLAG_KEYWORDS[spec.type])}
    if spec.type in _ID_FILE_TYPES:
        flags[f"{name}_file"] = Flag("The same from a file, one id a line.", repeatable=True)
    return flags


def _parse_options[Options](
    options_class: type[Options], values: dict[str, Any]
) -> tuple[Options, list[str | Path | Url]]:
    """The options that the `values` of `_make_flags` stand for, and the files that they name."""
    arguments: dict[str, Any] = {}
    paths: list[str] = []
    for name, spec in get_option_specs(options_class).items():
        value = values.get(spec.flag_name or name)
        if spec.type is OptionType.READ_SETTINGS:
            value = values["settings"]
        elif spec.negated_flag and (negated := values[spec.negated_flag.name]) is not None:
            value = not negated
        elif spec.type in _PATH_TYPES and value is not None:
            value = parse_location(value)
        elif id_files := values.get(f"{name}_file"):
            file_ids = [text for path in id_files for text in read_id_file(path)]
            value = list(dict.fromkeys([*(value or []), *file_ids]))
            paths += id_files
        arguments[name] = value
    options = options_class(**arguments)
    return options, [*find_inputs(options), *paths]


COMMANDS = {
    "recommend": Command(
        run_recommend, _make_flags(RecommendOptions), {"input": ReadSettings}, common_settings=()
    ),
    "recommend-users": Command(run_recommend_users, _make_flags(RecommendUsersOptions)),
    "similar": Command(run_similar, _make_flags(SimilarOptions)),
    "serve": Command(
        run_serve,
        RUN_FLAG
        | {
            "port": Flag("The port to listen on; 0 takes a free one.", int, 8000),
            "host": Flag(
                "The address to listen on. Any but loopback needs a bearer token in the "
                "environment variable NS4AR_API_TOKEN.",
                default="127.0.0.1",
            ),
            "allow_unauthenticated": Flag(
                "Accept any --host without a token, as behind a proxy that checks callers.",
                bool,
                False,
            ),
            "workers": Flag("Processes that answer, and share one copy of the model.", int, 1),
            "request_log": Flag(
                "Write a JSON line for each request, without ids, to standard output.", bool, True
            ),
        },
    ),
    "explain": Command(
        run_explain, RUN_FLAG | USER_FLAG | {"item": Flag("An item's id.", required=True)}
    ),
    "export": Command(
        run_export,
        RUN_FLAG
        | OUTPUT_DIRECTORY_FLAG
        | {"k": Flag("The length of each list, unless a call gives k.", int, 10)}
        | OVERWRITE_FLAG,
    ),
}
