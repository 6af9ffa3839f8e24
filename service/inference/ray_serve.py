"""A runtime whose network runs in Ray Serve replicas. HTTP stays in the API process."""

import asyncio
import copy
import hashlib
import logging
import re
import signal
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.handle import DeploymentHandle
from ray.util import placement_group, placement_group_table, remove_placement_group

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.artifact import SHIPPED_MODELS_DIRECTORY, ModelFiles
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.interface import Backend, Device, RawOutputs, Runtime
from hsgdet.service.inference.batcher import DEFAULT_MAX_BATCH
from hsgdet.service.inference.compression import CompressedSlice, compress_slice, decompress_slice
from hsgdet.service.inference.loading import open_batcher
from hsgdet.service.settings import Settings

_APPLICATION_NAME_PATTERN = re.compile(r"hsgdet(-[0-9a-f]{16})?")  # 0.4 has no suffix
_MAX_ATTEMPTS = 6
_HEALTH_CHECK_SECONDS = 2
_SLICE_TIMEOUT_SECONDS = 120
_DEFAULT_THREADS = 2
_REPLICA_FIELDS = {
    "runtime", "precision", "cache_dir", "max_batch", "max_wait_ms",
    "ray_min_replicas", "ray_max_replicas",
}  # fmt: skip
log = logging.getLogger(__name__)


class NetworkDeployment:
    """One batcher, which receives slices from every API process."""

    def __init__(self, replica_settings: dict[str, Any], fingerprint: str) -> None:
        settings = Settings.model_construct(**replica_settings)
        files = ModelFiles.find(settings.model)
        if files.fingerprint != fingerprint:
            raise ModelError(f"this node has different weights in {files.directory}")
        self._exit_stack = ExitStack()
        self._batcher = self._exit_stack.enter_context(open_batcher(settings, files))

    async def __call__(self, compressed: CompressedSlice, adapter: Adapter | None) -> RawOutputs:
        pixels = await asyncio.to_thread(decompress_slice, compressed)
        future = await asyncio.to_thread(self._batcher.submit, pixels, adapter)
        return await asyncio.wrap_future(future)


class _RemoteRuntime:
    """Sends each slice to the replica that Serve selects."""

    def __init__(self, handle: DeploymentHandle, settings: Settings) -> None:
        self.device = _get_replica_device(settings)
        self.backend: Backend = settings.runtime or ("torch" if self.device == "cuda" else "onnx")
        self.concurrency = settings.ray_max_replicas * _get_max_in_flight_slices(settings)
        self._handle = handle
        self._adapter_reference: object = None

    def run(self, batch: ImageArray) -> list[RawOutputs]:
        return [self._run_slice(pixels) for pixels in batch]

    def with_adapter(self, adapter: Adapter) -> "_RemoteRuntime":
        adapted = copy.copy(self)
        adapted._adapter_reference = ray.put(adapter)  # it crosses the network once for each node
        return adapted

    def _run_slice(self, pixels: ImageArray) -> RawOutputs:
        compressed = compress_slice(pixels)
        # Serve does not retry a call that a replica has accepted.
        for _ in range(_MAX_ATTEMPTS):
            response = self._handle.remote(compressed, self._adapter_reference)
            try:
                return response.result(timeout_s=_SLICE_TIMEOUT_SECONDS)
            except TimeoutError:
                response.cancel()
                break
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                log.warning("a replica was lost; retrying its slice: %s", type(error).__name__)
        raise ModelError("no network replica responds; check the Ray cluster")


def connect_cluster(address: str) -> None:
    """Connect to a running cluster. Until then, SIGINT and SIGTERM end the process at once.

    `ray.init` blocks in native code, which defers Python's signal handlers. On the main thread,
    it would also install one for SIGTERM.
    """
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(ray.init, address, log_to_driver=False, logging_level="error").result()
    signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def open_ray_runtime(settings: Settings) -> Iterator[Runtime]:
    """API processes with the same network settings share a Serve application.

    Each holds a lease on it, and the application is deleted when no lease remains.
    """
    files = ModelFiles.find(settings.model)
    replica_settings = _select_replica_settings(settings, files)
    identity = repr((version("hsgdet"), files.fingerprint, files.config, replica_settings))
    name = f"hsgdet-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    # A placement group is a lease that needs no process: Ray removes it if its creator dies.
    lease = placement_group([{"memory": 1}], name=f"{name}/{uuid.uuid4().hex}")
    try:
        _delete_unleased_applications()
        _start_serve_without_proxy()
        yield _RemoteRuntime(_ensure_deployed(name, settings, files), settings)
    finally:
        remove_placement_group(lease)
        _delete_unleased_applications()


def _select_replica_settings(settings: Settings, files: ModelFiles) -> dict[str, Any]:
    """Return only what the network needs, so that no key or URL is sent to the cluster."""
    is_shipped = files.directory.parent == SHIPPED_MODELS_DIRECTORY
    return settings.model_dump(include=_REPLICA_FIELDS) | {
        "model": files.directory.name if is_shipped else str(files.directory),
        "device": _get_replica_device(settings),
        "threads": settings.threads or _DEFAULT_THREADS,
    }


def _delete_unleased_applications() -> None:
    names = list(filter(_APPLICATION_NAME_PATTERN.fullmatch, serve.status().applications))
    for name in names:
        leases = (g for g in placement_group_table().values() if g["name"].startswith(f"{name}/"))
        if all(lease["state"] == "REMOVED" for lease in leases):
            serve.delete(name)


def _start_serve_without_proxy() -> None:
    """Stop a proxy that release 0.4 left listening, unless another application may need it."""
    status = serve.status()
    if status.proxies and not status.applications:
        serve.shutdown()
    serve.start(proxy_location="Disabled")


def _ensure_deployed(name: str, settings: Settings, files: ModelFiles) -> DeploymentHandle:
    if (existing := serve.status().applications.get(name)) and existing.status == "RUNNING":
        return serve.get_app_handle(name)
    replica_settings = _select_replica_settings(settings, files)
    max_in_flight = _get_max_in_flight_slices(settings)
    resources = {
        "num_cpus": replica_settings["threads"],
        "num_gpus": int(replica_settings["device"] == "cuda"),
    }
    deployment = serve.deployment(
        NetworkDeployment,
        name="Network",
        autoscaling_config={
            "min_replicas": settings.ray_min_replicas,
            "max_replicas": settings.ray_max_replicas,
            "target_ongoing_requests": max_in_flight / 2,
        },
        max_ongoing_requests=max_in_flight,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        ray_actor_options=resources,
    )
    log.info("waiting for %d replicas, each with %s", settings.ray_min_replicas, resources)
    try:
        application = deployment.bind(replica_settings, files.fingerprint)
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ModelError(f"the network replicas did not start: {cause}") from error


def _get_replica_device(settings: Settings) -> Device:
    """With "auto", a replica would use a GPU that Ray did not assign to it."""
    return "cuda" if settings.device == "cuda" else "cpu"


def _get_max_in_flight_slices(settings: Settings) -> int:
    """Return a network replica's request limit: one running batch and one queued batch."""
    return 2 * (settings.max_batch or DEFAULT_MAX_BATCH["cuda"]) if settings.device == "cuda" else 2
