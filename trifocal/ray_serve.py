"""Replicas on Ray Serve: several engines behind one address. Ray places, watches and scales them.

serve run trifocal.ray_serve:build_app model_id=Qwen/Qwen2-VL-7B-Instruct num_replicas=2
"""

import asyncio
import hashlib
import logging
import math
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

import ray
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import Message, Scope

from trifocal.cli.serve import GRACE
from trifocal.runtime.launcher import launch, resolve
from trifocal.runtime.processes import count_gpus
from trifocal.runtime.replica_metrics import REPORT_SECONDS, ReplicaMetrics
from trifocal.vllm_arguments.translation import translate
from trifocal_router.api.app import create_app, dialect_of, error_response
from trifocal_router.api.bodies import read_body
from trifocal_router.api.transport import event_bytes
from trifocal_router.engine import Engine
from trifocal_router.errors import OverloadedError, RequestError, UnavailableError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.options import Options
from trifocal_router.telemetry import metrics
from trifocal_telemetry.cores import THREADS_VARIABLE, usable_cores

__all__ = ["build_app"]

logger = logging.getLogger(__name__)

_REMEMBERED_IMAGES = 256  # for each replica
_ATTEMPTS = 3
_AUTOSCALED_CPUS = 4  # for each replica on a CPU, whose share cannot be known at its start
# An image's base64 data or its URL, in the body of either dialect.
_IMAGE = re.compile(rb'(?:;base64,|"url": ?"(?=http)|!\[\]\((?=http))(?P<source>[^")]*)')
_SCOPE_KEYS = "type", "method", "path", "query_string", "headers"


def build_app(arguments: Mapping[str, Any]) -> serve.Application:
    """Return the application, given `num_replicas`, `num_cpus` and the server's flags with underscores."""
    settings = dict(arguments)
    replicas = settings.pop("num_replicas", 1)
    cpus = settings.pop("num_cpus", None)
    translation = translate(settings, spell=lambda name: f"`{name}`")
    for note in translation.notes:
        logger.info("%s", note)
    grace_seconds = float(translation.settings.pop(GRACE.name, GRACE.default))
    options = Options.from_text(translation.settings)
    on_gpu = options.device == "cuda" or (options.device == "auto" and _sees_gpus())
    options = replace(options, device="cuda" if on_gpu else "cpu")
    gpus_per_replica = options.num_shard or 1
    requests_per_replica = options.max_concurrent_requests or options.row_limit(options.device)
    autoscaling_config = None
    if replicas == "auto":
        # Ray's own target is two requests a replica, which would leave no batch to speak of.
        autoscaling_config = {"target_ongoing_requests": requests_per_replica / 2}
        if cpus is None and not on_gpu:
            cpus = min(_AUTOSCALED_CPUS, usable_cores())
    else:
        replicas = int(replicas)

    engine = serve.deployment(
        Replica,
        name="engine",
        num_replicas=replicas,
        autoscaling_config=autoscaling_config,
        max_ongoing_requests=requests_per_replica,
        max_queued_requests=options.queue_limit,
        graceful_shutdown_timeout_s=grace_seconds,
        ray_actor_options={"num_gpus": gpus_per_replica if on_gpu else 0, "num_cpus": float(cpus or 1)},
    )
    gateway = serve.deployment(
        Gateway,
        name="gateway",
        max_ongoing_requests=100_000,
        graceful_shutdown_timeout_s=grace_seconds,
        ray_actor_options={"num_cpus": 0},
    )
    shares_cores = cpus is None and THREADS_VARIABLE not in os.environ
    return gateway.bind(engine.bind(options, shares_cores), options)


def _sees_gpus() -> bool:
    """Ask the cluster or else this machine, since `serve run` builds the application before it connects."""
    if ray.is_initialized():
        return bool(ray.cluster_resources().get("GPU"))
    return count_gpus() > 0


def _set_threads(ranks: int, shares_cores: bool) -> None:
    """Divide a CPU replica's cores among its ranks. Ray has set the variable to the CPUs that it reserved."""
    cores = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    if os.environ.get(THREADS_VARIABLE) != str(cores):
        return  # the user has set it
    if shares_cores and cores == 1:
        nodes = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        node_cpus = nodes[ray.get_runtime_context().get_node_id()]
        replicas_here = math.ceil(serve.get_replica_context().world_size / sum(cpus > 0 for cpus in nodes.values()))
        cores = min(int(node_cpus), usable_cores()) // max(1, replicas_here)
    os.environ[THREADS_VARIABLE] = str(max(1, cores // ranks))


class Replica:
    """An engine with its HTTP application, called through Ray instead of a port."""

    async def __init__(self, options: Options, shares_cores: bool) -> None:  # type: ignore[misc]
        self._app = create_app(options)
        self._stack = AsyncExitStack()  # holds the engine until Ray stops the replica
        self._starting = asyncio.create_task(self._start(options, shares_cores))
        await self._starting

    async def __del__(self) -> None:
        """Stop the engine and its shards. Ray awaits this once the requests have drained, or during the start.

        Afterwards Ray kills the process's children, which a running supervisor would take for a crash.
        """
        self._starting.cancel()
        await asyncio.wait([self._starting])
        await self._stack.aclose()

    async def _start(self, options: Options, shares_cores: bool) -> None:
        options, checkpoint = await asyncio.to_thread(resolve, options)
        if options.device == "cpu":
            _set_threads(options.num_shard or 1, shares_cores)
        launched = await self._stack.enter_async_context(launch(options, checkpoint))
        self._app.state.engine = launched.engine
        # A health check would take seconds to notice. Ray stops sending requests to a dead process at once.
        launched.failure.add_done_callback(_exit_replica)
        self._stack.callback(launched.failure.remove_done_callback, _exit_replica)
        reporting = asyncio.create_task(_report_metrics(launched.engine))
        self._stack.callback(reporting.cancel)

    @serve.multiplexed(max_num_models_per_replica=_REMEMBERED_IMAGES)
    async def remember(self, image_key: str) -> str:
        """Pass an image off as a model that this replica has loaded, so that Ray prefers it while it has room."""
        return image_key

    async def __call__(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Run one request through the application, and yield the ASGI messages of its response."""
        image_key = serve.get_multiplexed_model_id()
        if image_key:
            await self.remember(image_key)
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        handling = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        handling.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while True:
                message = await outbox.get()
                if message is None:
                    break
                yield message
            await handling
        finally:
            inbox.put_nowait({"type": "http.disconnect"})


class Gateway:
    """Picks a replica by the request's first image, and relays its answer."""

    def __init__(self, engine: Any, options: Options) -> None:
        self._engine = engine  # Ray's handle on the replicas
        self._options = options
        self._bodies = Budget(options.intake_bytes(options.device))
        self._metrics = ReplicaMetrics()
        # Ray logs each call, and this one comes every second.
        logging.getLogger("ray.serve").addFilter(lambda record: "CALL add_metrics OK" not in record.getMessage())

    async def add_metrics(self, replica: str, families: list[Metric]) -> None:
        self._metrics.add(replica, families)

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        scope = {key: request.scope[key] for key in _SCOPE_KEYS} | {"path": path}
        try:
            if (request.method, path) == ("GET", "/metrics"):
                return Response(await self._metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
            with self._bodies.account(Ticket()) as memory:
                body, _ = await read_body(request, self._options, memory)
                start, messages = await self._send_to_replica(scope, body)
        except RequestError as error:
            return error_response(path, error)
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        headers.pop("x-request-id", None)  # which Ray's proxy adds too
        return StreamingResponse(self._relay(messages, path), start["status"], headers)

    async def _send_to_replica(self, scope: Scope, body: bytes) -> tuple[Message, Any]:
        """Return a response's first message, and a stream of the rest.

        If a replica dies before it has sent anything, another is asked.
        """
        image_key = await asyncio.to_thread(_image_key, body)
        handle = self._engine.options(stream=True, multiplexed_model_id=image_key)
        for attempts_left in reversed(range(_ATTEMPTS)):
            messages = handle.remote(scope, body)
            try:
                start = await anext(messages)
                if start["status"] != 503 or not attempts_left:  # another may be ready while this one restarts
                    return start, messages
            except RayActorError:
                continue
            except BackPressureError as error:
                raise OverloadedError("every replica is full, and so is the queue") from error
            except asyncio.CancelledError:
                messages.cancel()
                raise
        raise UnavailableError(f"{_ATTEMPTS} replicas were asked, and the last died while it had this request")

    async def _relay(self, messages: Any, path: str) -> AsyncIterator[bytes]:
        try:
            async for message in messages:
                yield message["body"]
        except RayActorError:
            _, reply = dialect_of(path).error_reply(UnavailableError("the replica died"))
            yield event_bytes(reply)
        finally:
            messages.cancel()


async def _report_metrics(engine: Engine) -> None:
    """Send this replica's metrics to every gateway, for as long as it lives."""
    context = serve.get_replica_context()
    gateways = serve.get_deployment_handle("gateway", context.app_name)
    while True:
        await asyncio.sleep(REPORT_SECONDS)
        await engine.update_gauges()
        families = await asyncio.to_thread(lambda: list(metrics.REGISTRY.collect()))
        with suppress(RayError, RayServeException, TimeoutError):  # a gateway that starts or stops gets the next
            sent = gateways.broadcast("add_metrics", context.replica_tag, families)
            await sent.results_async(timeout_s=REPORT_SECONDS)


def _exit_replica(failure: asyncio.Future[None]) -> None:
    logger.error("The replica exits: %s", failure.exception())
    os._exit(1)


def _image_key(body: bytes) -> str:
    """Return a digest of the first image in a request's body, or an empty string if it has none."""
    image = _IMAGE.search(body)
    return hashlib.sha256(image["source"]).hexdigest() if image else ""
