"""The FastAPI application of one worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from hiersql.memory.follower import CopyFollower
from hiersql.memory.snapshot import Snapshot
from hiersql.server import schemas
from hiersql.server.errors import RequestError
from hiersql.server.metrics import Metrics
from hiersql.server.middleware import HEALTH_PATH, RequestMiddleware
from hiersql.server.routes import MACRO_ROUTES, add_macro_route, create_rows_response
from hiersql.utils.logging import logger
from hiersql.version import VERSION

_MESSAGE_BY_STATUS = {
    404: "Unknown route. /openapi.json lists them.",
    405: "The API is read-only. Use the method GET.",
}


def create_app(
    path: Path,
    names: Sequence[str] | None = None,
    token: str | None = None,
    metrics_directory: Path | None = None,
) -> FastAPI:
    """Load the recommenders `names` of the published copy at `path`, or all of them, and follow the copy."""
    metrics = Metrics(metrics_directory)

    def record_reload(snapshot: Snapshot | None) -> None:
        metrics.record_reload(snapshot is not None)
        if snapshot:
            metrics.set_publication_time(snapshot.published_at)
            logger.info(f"Serving the copy of {snapshot.published_at:%Y-%m-%d %H:%M:%S} UTC.")

    follower = CopyFollower(path, names, record_reload, expects_reload=True)
    metrics.set_publication_time(follower.snapshot.published_at)
    app = FastAPI(
        title="hiersql",
        version=VERSION,
        # The interactive pages load scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _format_http_error},
    )
    app.state.follower = follower
    app.add_middleware(RequestMiddleware, token=token, metrics=metrics)
    # The middleware checks the token. This declares it in the OpenAPI document.
    security = [Security(HTTPBearer(auto_error=False))] if token else []
    for route in MACRO_ROUTES:
        add_macro_route(app, route, follower, security)

    @app.get(
        "/recommenders",
        name="recommenders",
        operation_id="recommenders",
        response_model=schemas.Rows[schemas.RecommenderRow],
        dependencies=security,
    )
    async def list_recommenders() -> Response:
        """The recommenders that are being served."""
        snapshot = follower.snapshot
        rows = [
            {"recommender": name, "target": recommender.target, "model": recommender.model.name}
            for name, recommender in snapshot.recommenders.items()
        ]
        return create_rows_response(snapshot, rows)

    @app.get(HEALTH_PATH, name="health", operation_id="health")
    async def get_health() -> schemas.Health:
        """The status is 200 while any copy is being served. It needs no token."""
        status: Any = "outdated" if follower.has_failed else "ok"
        return schemas.Health(status=status, published_at=follower.snapshot.published_at)

    @app.get(
        "/metrics",
        name="metrics",
        operation_id="metrics",
        response_class=PlainTextResponse,
        dependencies=security,
    )
    def render_metrics() -> Response:
        """The Prometheus metrics of all workers."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _format_http_error(request: Request, error: HTTPException) -> Response:
    message = _MESSAGE_BY_STATUS.get(error.status_code, error.detail)
    return RequestError(error.status_code, message, headers=error.headers).response
