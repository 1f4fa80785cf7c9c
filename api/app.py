"""Builds the FastAPI application from its routes and middleware, and serves it with uvicorn."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version

import tensorflow as tf
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    generate_latest,
)
from starlette.requests import ClientDisconnect

from pruner.api import openapi
from pruner.api.jobs.queue import JobQueue
from pruner.api.jobs.routes import JobRoutes
from pruner.api.middleware import (
    HEALTH_PATH,
    DiscardUnreadBody,
    LimitRequests,
    LimitTransfers,
    RecordMetrics,
    RequireToken,
)
from pruner.api.operations import OPERATIONS
from pruner.api.prune_route import PruneRoute
from pruner.api.replies import error_reply
from pruner.api.settings import Settings, TooLargeError
from pruner.api.tensor_route import TensorRoute
from pruner.errors import PrunerError, PruningWarning
from pruner.ops.dispatch import compilations, direct_calls

_DIRECT_GRAPHS = 128  # Graphs cached for single input shapes. Each takes about 0.3 MB.


def create_app(settings: Settings) -> FastAPI:
    """Return the application. Its jobs run from now until `app.state.resources` is closed."""
    app = FastAPIOffline(  # Serves the scripts of /docs itself, so the page needs no other host.
        title="pruner",
        summary="Block-sparse masks, volume patches, checkpoint pruning and jobs.",
        version=version("tile-pruner"),
        redoc_url=None,
        exception_handlers={
            PrunerError: _refuse,
            ClientDisconnect: _client_disconnected,
            MemoryError: _out_of_memory,
            tf.errors.ResourceExhaustedError: _out_of_memory,
        },
    )
    registry = CollectorRegistry()
    _add_computing_routes(app, settings)
    _add_job_routes(app, settings, registry)
    _add_monitoring_routes(app, registry)
    document = app.openapi()

    # A request passes through these in reverse order: the last one added runs first.
    app.add_middleware(LimitTransfers, settings.transfer_timeout)
    app.add_middleware(LimitRequests, settings.max_requests, registry)
    if settings.api_token:
        app.add_middleware(RequireToken, settings.api_token.get_secret_value())
        openapi.declare_token(document)
    app.add_middleware(RecordMetrics, registry, set(document["paths"]))
    app.add_middleware(DiscardUnreadBody, settings.transfer_timeout)
    return app


def run(app: FastAPI, settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, and then until the requests in progress are answered."""
    compilations.limit = settings.max_compilations
    direct_calls.left = _DIRECT_GRAPHS
    warnings.simplefilter("ignore", PruningWarning)  # They are the client's, and in its report.
    tf.zeros(1)  # Finds the devices now, so that a server that listens is ready.
    with app.state.resources:
        uvicorn.Server(uvicorn_config(app, settings)).run()


def uvicorn_config(app: FastAPI, settings: Settings) -> uvicorn.Config:
    # Without lifespan events and WebSockets, the middleware sees nothing but HTTP.
    return uvicorn.Config(
        app, settings.host, settings.port, access_log=settings.access_log, lifespan="off", ws="none"
    )


def _add_computing_routes(app: FastAPI, settings: Settings) -> None:
    pool = ThreadPoolExecutor(settings.workers, thread_name_prefix="compute")
    for operation in OPERATIONS:
        route = TensorRoute(operation, settings, pool)
        app.post(f"/v1{operation.path}", **openapi.describe_tensor_route(route))(route.answer)
    app.post("/v1/prune", **openapi.describe_prune_route())(PruneRoute(settings, pool).answer)


def _add_job_routes(app: FastAPI, settings: Settings, registry: CollectorRegistry) -> None:
    app.state.resources, queue = ExitStack(), None
    if settings.jobs_dir is not None:
        queue = JobQueue(settings.jobs_dir, settings, registry)
        app.state.resources.callback(queue.close)
    routes = JobRoutes(settings, queue)
    for name, description in openapi.describe_job_routes().items():
        app.add_api_route(endpoint=getattr(routes, name), operation_id=name, **description)


def _add_monitoring_routes(app: FastAPI, registry: CollectorRegistry) -> None:
    ProcessCollector(registry=registry)
    programs = Gauge("pruner_xla_compilations", "XLA programs held.", registry=registry)
    programs.set_function(lambda: len(compilations))

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def index() -> dict[str, str | None]:
        paths = {"docs": "/docs", "openapi": app.openapi_url, "health": HEALTH_PATH}
        return {"name": app.title, "version": app.version, **paths}

    @app.head(HEALTH_PATH, include_in_schema=False)
    @app.get(HEALTH_PATH, operation_id="health", summary="Answer 200 once ready, even when busy.")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.head("/metrics", include_in_schema=False)
    @app.get(
        "/metrics",
        operation_id="metrics",
        summary="Report metrics for Prometheus.",
        response_class=PlainTextResponse,
    )
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(_: Request, error: Exception) -> Response:
    return error_reply(413 if isinstance(error, TooLargeError) else 422, str(error))


async def _client_disconnected(*_: object) -> Response:
    return error_reply(499, "the client left before its body ended")  # Only the metrics see this.


async def _out_of_memory(*_: object) -> Response:
    return error_reply(503, "the server is out of memory; try again", {"Retry-After": "1"})
