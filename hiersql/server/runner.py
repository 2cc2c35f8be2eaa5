"""Running the application under uvicorn, in this process or in several workers."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hiersql.db import Store
from hiersql.db.copy_reader import check_published_copy
from hiersql.server.access import read_token
from hiersql.utils import parallel
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import set_interface
from hiersql.utils.logging import logger

if TYPE_CHECKING:
    from fastapi import FastAPI

_SETTINGS_VARIABLE = "HIERSQL_SERVER_SETTINGS"
_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LOG_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {name: {"handlers": ["stderr"], "level": "INFO"} for name in ("hiersql", "uvicorn")},
}
UVICORN_OPTIONS: dict[str, Any] = {
    "http": "hiersql.server.protocol:BoundedHttpProtocol",
    "ws": "none",
    "lifespan": "off",
    "log_config": _LOG_CONFIG,
    # URLs have user ids.
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    # In seconds. A worker that is loading on a busy machine may answer its supervisor late.
    "timeout_worker_healthcheck": 20,
    "timeout_graceful_shutdown": 10,
}


def run_server(
    copy: str | os.PathLike[str],
    host: str,
    port: int,
    workers: int,
    names: Sequence[str] | None,
    threads: int | None,
) -> None:
    """Serve until SIGINT or SIGTERM. Requests are accepted once the copy has been loaded."""
    if not all(map(find_spec, ("fastapi", "httptools", "prometheus_client", "uvicorn"))):
        raise HiersqlError("The HTTP server needs its extra: pip install 'hiersql[server]'")
    import uvicorn

    read_token(host)
    path = Store(copy).path
    check_published_copy(path)
    os.environ[_SETTINGS_VARIABLE] = json.dumps(
        {"path": str(path), "host": host, "names": names, "threads": threads}
    )
    os.environ.pop(_METRICS_VARIABLE, None)
    # uvicorn raises the signal again after its shutdown, which would skip the removal of temporary files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    # A response spells an argument as a parameter, not as an option.
    with ExitStack() as stack, set_interface(is_command_line=False):
        if workers > 1:
            os.environ[_METRICS_VARIABLE] = str(stack.enter_context(create_temporary_directory()))
        uvicorn.run(
            f"{__name__}:create_worker_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            **UVICORN_OPTIONS,
        )
        if workers > 1 and any(Path(os.environ[_METRICS_VARIABLE]).glob("*.failed")):
            raise HiersqlError("A worker failed to load the copy.")


def create_worker_app() -> FastAPI:
    """uvicorn calls this in each worker, which is a new interpreter if there are several."""
    settings: dict[str, Any] = json.loads(os.environ[_SETTINGS_VARIABLE])
    if settings["threads"] is not None:
        parallel.set_thread_limit(settings["threads"])
    from uvicorn.config import STARTUP_FAILURE

    from hiersql.server.app import create_app

    shared_directory = Path(os.environ[_METRICS_VARIABLE]) if _METRICS_VARIABLE in os.environ else None
    try:
        return create_app(
            Path(settings["path"]), settings["names"], read_token(settings["host"]), shared_directory
        )
    except HiersqlError as error:
        if shared_directory is None:
            raise
        # After any other exit status, uvicorn would start this worker again forever.
        logger.error(str(error))
        (shared_directory / f"{os.getpid()}.failed").touch()
        sys.exit(STARTUP_FAILURE)
