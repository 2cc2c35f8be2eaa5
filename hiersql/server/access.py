"""Who may call the API: clients with the token or, if there is none, clients that address loopback."""

import hmac
import os
import re
from functools import lru_cache
from ipaddress import ip_address

from hiersql.utils.errors import InvalidArgumentError

TOKEN_VARIABLE = "HIERSQL_TOKEN"
MIN_TOKEN_LENGTH = 16

_TOKEN_HINT = (
    f"Set the environment variable {TOKEN_VARIABLE} to at least {MIN_TOKEN_LENGTH} random ASCII characters "
    "without spaces, as from `openssl rand -hex 32`."
)
_HOST_HEADER = re.compile(rb"(?:\[([0-9a-fA-F:.]{2,45})\]|([\w.]{1,15}))(?::\d{0,5})?")


def read_token(host: str) -> str | None:
    """Return the token, which is optional only if the server binds to the loopback address `host`."""
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None and not is_loopback(host):
        raise InvalidArgumentError(f"{host!r} is not a loopback address, so it needs a token. {_TOKEN_HINT}")
    # An empty value is refused too: it is a secret that failed to load, and a proxy may forward to loopback.
    if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
        raise InvalidArgumentError(f"The token is too short or has invalid characters. {_TOKEN_HINT}")
    return token


def is_loopback(host: str) -> bool:
    """No other name than localhost is resolved, since its address could change."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=16)
def is_loopback_header(host_header: bytes) -> bool:
    """A web page whose own name resolves to loopback (DNS rebinding) still sends that name in the header Host."""
    match = _HOST_HEADER.fullmatch(host_header)
    return match is not None and is_loopback((match[1] or match[2]).decode())


def has_token(authorization_header: bytes, token: bytes) -> bool:
    scheme, _, credentials = authorization_header.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), token)
