"""The routes of the HTTP service."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.routing import Route
from starlette.types import ASGIApp

from ns4ar_tf.data.vocabulary import UnknownIdError
from ns4ar_tf.errors import InputError
from ns4ar_tf.serving.batch import RecommendationStream
from ns4ar_tf.serving.explain import explain_score
from ns4ar_tf.serving.http import middleware, schemas
from ns4ar_tf.serving.http.metrics import ServiceMetrics
from ns4ar_tf.serving.http.reloader import RunReloader, ServedRun
from ns4ar_tf.serving.options import RecommendOptions, RecommendUsersOptions, SimilarOptions

type Content = dict[str, Any]
# A request within these limits takes a few milliseconds, and runs on the event loop.
_MAX_INLINE_ITEMS, _MAX_INLINE_HISTORY = 100_000, 100
_INLINE_OPTIONS = {
    *["users", "k", "history", "history_events"],
    *["exclude_clicked", "exclude_shown", "fallback", "titles"],
}
_FLAG_HINT = re.compile(r" \(--\w+\)")  # how a message adds the command's flag to an option's name


def create_app(reloader: RunReloader, metrics: ServiceMetrics, token: str | None) -> ASGIApp:
    """The ASGI application.

    Args:
        reloader: Has the current run.
        metrics: Receives the counts, and is the response of /metrics.
        token: The bearer token that every path but /health needs, if any.
    """
    app = FastAPI(
        title="ns4ar", redoc_url=None, responses={"4XX": {"model": schemas.ErrorResponse}}
    )
    app.add_middleware(middleware.BodyLimitMiddleware)
    app.add_exception_handler(InputError, _make_error_response)
    app.add_exception_handler(RequestValidationError, _make_error_response)
    user_ranking_lock = asyncio.Lock()  # each such request scores every user, on all cores

    async def recommend(run: ServedRun, fields: BaseModel) -> Content:
        """The best items for known users, for histories, or for users with session events."""
        content = await _dispatch_recommend(run, fields)
        for ranked_list in content["lists"]:
            metrics.lists.labels(ranked_list["source"]).inc()
        return content

    async def find_similar(run: ServedRun, fields: BaseModel) -> Content:
        """Similar or complementary items, for some items or for a cart."""
        return await run_in_threadpool(_find_similar, run, SimilarOptions(**dict(fields)))

    async def recommend_users(run: ServedRun, fields: BaseModel) -> Content:
        """The users most likely to want each item. It scores every user, so it takes seconds."""
        stream = run.handler.recommend_users(RecommendUsersOptions(**dict(fields)))
        async with user_ranking_lock:
            return await run_in_threadpool(_collect_lists, stream)

    async def explain(run: ServedRun, fields: BaseModel) -> Content:
        """What each signal, and each item of the user's history, adds to one item's score."""
        return await run_in_threadpool(_explain, run, **dict(fields))

    _add_routes(app, "/recommend", recommend, schemas.RECOMMEND)
    _add_routes(app, "/similar", find_similar, schemas.SIMILAR)
    _add_routes(app, "/recommend-users", recommend_users, schemas.RECOMMEND_USERS)
    _add_routes(app, "/explain", explain, schemas.EXPLAIN)

    @app.get(middleware.HEALTH_PATH)
    async def report_health(request: Request) -> Content:
        """The status is "stale" while a replaced run cannot be loaded. Details need the token."""
        run, message = request.scope["run"], reloader.error_message
        health = {"status": "stale" if message else "ok", "version": run.version}
        if not request.scope["is_authorized"]:
            return health
        health |= {"users": len(run.handler.model.users), "items": len(run.handler.model.items)}
        health["loaded"] = run.load_time.isoformat(timespec="milliseconds")
        return health | {"problem": message} if message else health

    @app.get("/metrics", response_class=Response)
    def report_metrics() -> Response:
        """The metrics of all workers, in Prometheus's text format."""
        return Response(metrics.format_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    paths = {route.path for route in app.routes if isinstance(route, Route)}
    guarded_app = middleware.BearerTokenMiddleware(app, token)
    return middleware.MonitoringMiddleware(guarded_app, reloader, metrics, paths)


def _add_routes(
    app: FastAPI,
    path: str,
    endpoint: Callable[[ServedRun, BaseModel], Awaitable[Content]],
    models: schemas.EndpointModels,
) -> None:
    """Adds POST and GET at `path`. Both call `endpoint` with the fields that `models` declare."""

    async def respond(request: Request, fields: BaseModel) -> Response:
        run = request.scope["run"]
        return _make_json_response({"version": run.version, **await endpoint(run, fields)})

    async def post(request: Request, body: models.body) -> Response:  # type: ignore[name-defined]
        await _check_post(request)
        return await respond(request, body)

    async def get(request: Request, query: Annotated[models.query, Query()]) -> Response:  # type: ignore[name-defined]
        _check_query(query, request)
        return await respond(request, query)

    options: Any = {"name": endpoint.__name__, "response_model": models.response}
    app.post(path, description=endpoint.__doc__, **options)(post)
    app.get(path, description=f"As POST {path}. Repeat a name to give a list.", **options)(get)


def _check_query(query: BaseModel, request: Request) -> None:
    """Rejects a repeated scalar parameter, of which `query` holds only the last value."""
    for name, value in query:
        if not isinstance(value, list) and len(request.query_params.getlist(name)) > 1:
            raise InputError(f"{name} is given more than once, and takes one value.")


async def _check_post(request: Request) -> None:
    """Rejects what FastAPI would ignore: query parameters, and repeated keys in the body."""
    if request.query_params:
        raise InputError(f"{min(request.query_params)} belongs in the body of a POST request.")
    with suppress(json.JSONDecodeError, UnicodeError, RecursionError):  # FastAPI reports these
        json.loads(await request.body(), object_pairs_hook=_check_unique_keys)


def _check_unique_keys(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"The key {key!r} occurs {count} times in one JSON object.")


async def _dispatch_recommend(run: ServedRun, fields: BaseModel) -> Content:
    """Runs a small request inline, which costs less than a thread, and any other in a thread."""
    arguments = fields.model_dump(exclude_defaults=True)
    options = RecommendOptions(**arguments)
    if (
        arguments.keys() <= _INLINE_OPTIONS
        and len(options.users or ()) <= 1
        and len(options.history or ()) <= _MAX_INLINE_HISTORY
        and len(run.handler.model.items) <= _MAX_INLINE_ITEMS
    ):
        return _recommend(run, options)
    return await run_in_threadpool(_recommend, run, options)


def _recommend(run: ServedRun, options: RecommendOptions) -> Content:
    if options.users is None and options.history is None:  # Python's default is every user
        lists = options.histories
        if lists is None and isinstance(options.candidates, dict):
            lists = options.candidates
        if not lists and options.user_attributes is None:
            raise InputError(
                "Give users (user, in a query string), a history, histories, user_attributes, "
                "or candidates by user."
            )
        if lists and len(lists) > schemas.MAX_LISTS:
            raise InputError(
                f"A request may ask for {schemas.MAX_LISTS} lists, not {len(lists):,}."
            )
    return _collect_lists(run.handler.recommend(options))


def _find_similar(run: ServedRun, options: SimilarOptions) -> Content:
    if options.items is None and options.cart is None:  # Python's default is every item
        raise InputError("Give items (item, in a query string) or a cart.")
    if len(options.cart or ()) > schemas.MAX_LISTS:  # each item costs as much as a list
        raise InputError(f"A cart may have {schemas.MAX_LISTS} items, not {len(options.cart):,}.")
    return _collect_lists(run.handler.find_similar(options))


def _explain(run: ServedRun, user: Any, item: Any, k: int) -> Content:
    return explain_score(run.handler.model, run.handler.schema, user, item).to_record(k)


def _collect_lists(stream: RecommendationStream) -> Content:
    content: Content = {"lists": list(stream.iter_records())}
    return content | {"unmatched": stream.unmatched} if stream.unmatched else content


def _make_json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _make_error_response(_: Request, error: Exception) -> Response:
    if not isinstance(error, RequestValidationError):
        status = 404 if isinstance(error, UnknownIdError) else 422
        return _make_json_response({"detail": _FLAG_HINT.sub("", str(error))}, status)
    first = error.errors()[0]
    field_name = first["loc"][0] if first["type"] == "json_invalid" else first["loc"][:2][-1]
    return _make_json_response({"detail": f"{field_name}: {first['msg']}."}, 422)
