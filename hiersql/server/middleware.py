"""What every request passes through: access control, the length limit, the handling of errors, and metrics."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hiersql.server.access import TOKEN_VARIABLE, has_token, is_loopback_header
from hiersql.server.errors import RequestError
from hiersql.server.metrics import Metrics
from hiersql.utils.logging import logger

HEALTH_PATH = "/health"
MAX_URL_BYTES = 32_768
# The key of the scope under which a route names its recommender, once that is known to exist.
RECOMMENDER_KEY = "hiersql.recommender"

# Lists are personal data.
_RESPONSE_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class RequestMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics) -> None:
        self._app = app
        self._token = None if token is None else token.encode()
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS]
            await send(message)

        try:
            self._check_request(scope)
            await self._app(scope, receive, send_with_headers)
        except RequestError as error:
            await error.response(scope, receive, send_with_headers)
        except Exception as error:
            if status:
                raise
            logger.exception(f"A request to {_get_route_name(scope)} failed: {error}")
            response = RequestError(500, "Internal error. The server's log has the cause.").response
            await response(scope, receive, send_with_headers)
        duration = time.perf_counter() - start_time
        self._metrics.record_request(_get_route_name(scope), scope.get(RECOMMENDER_KEY, ""), status, duration)

    def _check_request(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        if self._token is None:
            if not is_loopback_header(headers.get(b"host", b"")):
                raise RequestError(
                    403,
                    f"The header Host must be localhost or a loopback address, unless the server has {TOKEN_VARIABLE}.",
                    "Host",
                )
        # A load balancer's probe has no token.
        elif scope["path"] != HEALTH_PATH and not has_token(headers.get(b"authorization", b""), self._token):
            raise RequestError(
                401,
                "Send the server's token in the header `Authorization: Bearer TOKEN`.",
                "Authorization",
                {"WWW-Authenticate": "Bearer"},
            )
        if len(scope["path"]) + len(scope["query_string"]) > MAX_URL_BYTES:
            raise RequestError(414, f"The URL is longer than {MAX_URL_BYTES:,} bytes. Pass fewer ids.")


def _get_route_name(scope: Scope) -> str:
    return getattr(scope.get("route"), "name", "other")
