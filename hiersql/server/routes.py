"""The routes of the serving macros: GET /recommenders/NAME/MACRO, with the macro's arguments in the query string."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, NamedTuple, get_origin
from urllib.parse import parse_qsl

import fastapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from hiersql.memory.follower import CopyFollower
from hiersql.memory.loaded_recommender import Row, UserRequest
from hiersql.memory.snapshot import Snapshot
from hiersql.server import schemas
from hiersql.server.batching import RequestBatcher
from hiersql.server.errors import RequestError, translate_call_error, translate_validation_error
from hiersql.server.middleware import RECOMMENDER_KEY
from hiersql.serving.macro_calls import MacroCall
from hiersql.utils.errors import HiersqlError, NotFoundError

type Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class MacroRoute(NamedTuple):
    macro: str
    query_schema: type[schemas.Query]
    row_schema: type[BaseModel]
    name_parameter: str = "recommender"  # the macro's parameter that receives the recommender's name


MACRO_ROUTES = (
    MacroRoute("recommend", schemas.RecommendQuery, schemas.RecommendRow),
    MacroRoute("recommend_for", schemas.RecommendForQuery, schemas.ScoredRow),
    MacroRoute("similar_to", schemas.SimilarToQuery, schemas.ScoredRow),
    MacroRoute("because", schemas.BecauseQuery, schemas.BecauseRow),
    MacroRoute("next_items", schemas.NextItemsQuery, schemas.ScoredRow, "target"),
    MacroRoute("continue_watching", schemas.ContinueWatchingQuery, schemas.ContinueWatchingRow, "target"),
    MacroRoute("home_page", schemas.HomePageQuery, schemas.HomePageRow, "title_recommender"),
    MacroRoute("audience", schemas.AudienceQuery, schemas.AudienceRow),
)


def add_macro_route(
    app: fastapi.FastAPI, route: MacroRoute, follower: CopyFollower, security: list[Any]
) -> None:
    handler = _create_handler(route, follower)

    # FastAPI's own parsing of the parameters takes longer than `recommend`, so they serve only the OpenAPI document.
    class DirectRoute(APIRoute):
        def get_route_handler(self) -> Handler:
            return handler

    def declare_parameters(
        name: Annotated[str, fastapi.Path(description="The recommender's name.")],
        query: Annotated[route.query_schema, fastapi.Query()],  # type: ignore[name-defined]
    ) -> None:
        raise NotImplementedError

    app.router.add_api_route(
        f"/recommenders/{{name:path}}/{route.macro}",
        declare_parameters,
        name=route.macro,
        operation_id=route.macro,
        description=route.query_schema.__doc__,
        response_model=schemas.Rows[route.row_schema],  # type: ignore[name-defined]
        responses={status: {"model": schemas.Error} for status in (404, 422)},
        dependencies=security,
        route_class_override=DirectRoute,
    )


def create_rows_response(snapshot: Snapshot, rows: list[Row]) -> Response:
    content = to_json({"published_at": snapshot.published_at, "rows": rows}, inf_nan_mode="null")
    return Response(content, media_type="application/json")


def _create_handler(route: MacroRoute, follower: CopyFollower) -> Handler:
    batcher = RequestBatcher()
    fields = route.query_schema.model_fields
    list_names = {name for name, field in fields.items() if get_origin(field.annotation) is tuple}

    async def handle_request(request: Request) -> Response:
        snapshot, name = follower.snapshot, request.scope["path_params"]["name"]
        try:
            recommender = snapshot.get_recommender(name[: schemas.MAX_ID_LENGTH])
        except NotFoundError as error:
            raise RequestError(404, str(error), "name") from None
        request.scope[RECOMMENDER_KEY] = name
        arguments = _parse_arguments(request.scope["query_string"], route.query_schema, list_names)
        try:
            if route.macro != "recommend":
                call = MacroCall.from_arguments(route.macro, **{route.name_parameter: name}, **arguments)
                rows = await run_in_threadpool(snapshot.call_macro, call)
            elif (user_request := UserRequest(**arguments)).may_run_sql:
                rows = await run_in_threadpool(recommender.recommend, user_request)
            else:
                rows = await batcher.recommend(recommender, user_request)
        except HiersqlError as error:
            raise translate_call_error(error, arguments) or error from None
        return create_rows_response(snapshot, rows)

    return handle_request


def _parse_arguments(
    query_string: bytes, schema: type[schemas.Query], list_names: set[str]
) -> dict[str, Any]:
    """Return the validated value of every parameter. A list is given by repeating its parameter."""
    raw_values: dict[str, Any] = {}
    # Validation rejects the surrogates that stand for invalid UTF-8.
    text = query_string.decode(errors="surrogateescape")
    for raw_name, value in parse_qsl(text, keep_blank_values=True, errors="surrogateescape"):
        name = raw_name if raw_name.isascii() else ascii(raw_name)[1:-1]
        if name in list_names:
            raw_values.setdefault(name, []).append(value)
        elif name in raw_values and name in schema.model_fields:
            raise RequestError(422, f"Pass the parameter {name} once.", name)
        else:
            raw_values[name] = value
    try:
        arguments = vars(schema.model_validate(raw_values))
    except ValidationError as error:
        raise translate_validation_error(error, list(schema.model_fields)) from None
    if (assignments := arguments.get("user_attributes")) is not None:
        arguments["user_attributes"] = (
            dict(text.split("=", 1) for text in assignments) if assignments else None
        )
    return arguments
