"""Ray on the Spark session of this process, in place of `ray.util.spark`.

from raylift.spark import setup_ray_cluster, shutdown_ray_cluster
"""

from __future__ import annotations

import inspect
import logging
import os
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from raylift import _progress, _tunnel
from raylift._errors import (
    ConflictError,
    Error,
    InvalidConfigError,
    LocalError,
    NodeFailedError,
    NotFoundError,
    QuotaError,
    UsageError,
)
from raylift._process import Event, Run, call
from raylift._source import Source
from raylift._spark_file import MAX_NUM_WORKER_NODES, cluster_file, rename
from raylift._spark_session import Session

__all__ = [
    "MAX_NUM_WORKER_NODES",
    "setup_global_ray_cluster",
    "setup_ray_cluster",
    "shutdown_ray_cluster",
]

_RAYS_MODULE = "ray.util.spark.cluster_init"
_INTERRUPTED = "interrupted; Ray is being shut down, and Spark gets its cores back"
_logger = logging.getLogger(__name__)
_lock = threading.RLock()
_active: _Cluster | None = None


def _spark_context() -> Any:
    sessions = sys.modules.get("pyspark.sql")
    session = sessions.SparkSession.getActiveSession() if sessions else None
    if session is None:
        raise NotFoundError(
            "there is no active Spark session", "make one with `SparkSession.builder`"
        )
    try:
        return session.sparkContext
    except Exception as error:
        hint = "run this on the driver: Spark Connect cannot start tasks for Ray"
        raise LocalError("the Spark session has no SparkContext", hint) from error


def _start_hook(is_global: bool) -> Any:
    if name := os.environ.get("RAY_ON_SPARK_START_HOOK"):
        module, _, attribute = name.rpartition(".")
        hook = getattr(_tunnel.import_ray(module), attribute)
        return hook(is_global) if "is_global" in inspect.signature(hook).parameters else hook()
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        hooks = _tunnel.import_ray("ray.util.spark.databricks_hook")
        return hooks.DefaultDatabricksRayOnSparkStartHook(is_global)
    return None


def _own_token() -> dict[str, str]:
    """For the head, where Ray would not take it from `~/.ray/auth_token`."""
    token, path = os.environ.get("RAY_AUTH_TOKEN"), os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        token = token or (path and Path(path).read_text())
    except OSError as error:
        raise LocalError(f"cannot read RAY_AUTH_TOKEN_PATH: {error}") from None
    return {"RAYLIFT_RAY_TOKEN": token} if token else {}


def _log_unshown(event: Event) -> None:
    if event["event"] == "warning" and not _progress.is_shown():
        _logger.warning("%s", event["message"])


class _Cluster:
    """With the methods and attributes that a start hook finds on Ray's own."""

    def __init__(self, arguments: dict[str, Any], is_global: bool) -> None:
        file = cluster_file(arguments, is_global)
        context, hook = _spark_context(), _start_hook(is_global)
        if hook and not is_global:
            file["provider"].setdefault("temp_root_dir", hook.get_default_temp_root_dir())
        # They may hold tokens, so they stand in no file.
        variables = hook.custom_environment_variables() if hook else {}
        token = _own_token()
        # A value that no file can hold must fail before anything is started.
        Source.of(file)
        self.session = Session(context, file, variables, hook and hook.on_spark_job_created)
        self._source = replace(Source.of(file), variables=tuple((variables | token).items()))
        self.cluster_unique_id: str = file["cluster_name"]
        self.start_hook, self.is_shutdown = hook, False
        self.address = self.client_address = ""
        self.max_worker_nodes: int = arguments["max_worker_nodes"]
        least = arguments["min_worker_nodes"]
        self.min_worker_nodes: int = self.max_worker_nodes if least is None else least
        self.ray_ctx: Any = None
        # Ray's own autoscaler and head process have no counterpart here.
        self.head_proc = self.spark_job_server = self.global_cluster_lock_fd = None

    @property
    def spark_job_is_canceled(self) -> bool:
        return self.is_shutdown

    @property
    def background_job_exception(self) -> BaseException | None:
        return self.session.error

    def wait_until_ready(self) -> None:
        """Waits until it has its minimum of workers."""
        if self.is_shutdown:
            raise RuntimeError("the Ray cluster has been shut down")
        call("wait", self._source, "--no-dashboard")

    def connect(self) -> None:
        ray = _tunnel.import_ray()
        if ray.is_initialized():
            raise ConflictError("this process is connected to Ray already", "call `ray.shutdown()`")
        self.ray_ctx = ray.init(address=self.address)

    def disconnect(self) -> None:
        _tunnel.import_ray().shutdown()
        self.ray_ctx = None

    def __enter__(self) -> _Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _tell_of_token(self, variables: dict[str, str]) -> None:
        if variables.get("RAY_AUTH_MODE") == "token" and _progress.is_shown():
            _progress.view().last_words(
                f"note: a client on another machine connects to {self.client_address} with "
                "RAY_AUTH_MODE=token, and with RAY_AUTH_TOKEN set to the text of "
                f"{variables['RAY_AUTH_TOKEN_PATH']} on this one"
            )

    def _up(self) -> dict[str, Any]:
        try:
            run = Run("up", self._source, ["--yes"], _log_unshown, on_interrupt=_INTERRUPTED)
            return dict(run.result()["status"])
        except QuotaError as error:
            raise UsageError(error.message, error.hint) from None
        except NodeFailedError as error:
            status = dict(call("status", self._source))
            alive = [node["kind"] for node in status["nodes"] if node["ray"] == "alive"]
            if not {"head", "worker"} <= set(alive):
                raise
            _logger.warning("only %d of the workers started: %s", len(alive) - 1, error.message)
            return status

    def start(self) -> None:
        status, variables = self._up(), call("env", self._source)
        self.address = status["address"]
        self.ray_client_server_port = int(variables["RAY_CLIENT_PORT"])
        self.client_address = (
            f"ray://{self.address.rpartition(':')[0]}:{self.ray_client_server_port}"
        )
        self.ray_dashboard_port = (
            int(variables["RAY_DASHBOARD_PORT"]) if status["dashboard"] else None
        )
        self.temp_dir = variables.get("RAYLIFT_RAY_DIR")
        self._tell_of_token(variables)
        os.environ["RAY_ADDRESS"] = self.address
        threading.Thread(target=self._forget_address, daemon=True).start()
        _tunnel.read_token_again()
        if self.max_worker_nodes == MAX_NUM_WORKER_NODES:
            self.min_worker_nodes = self.max_worker_nodes = len(status["nodes"]) - 1
        if self.start_hook:
            # Databricks' hook ends an idle cluster through this.
            vars(_tunnel.import_ray(_RAYS_MODULE))["_active_ray_cluster"] = self
            self.start_hook.on_cluster_created(self)
            if self.ray_dashboard_port:
                self.start_hook.on_ray_dashboard_created(self.ray_dashboard_port)

    def _forget_address(self) -> None:
        """The cluster may also end with its Spark session, or by `raylift down`."""
        self.session.ended.wait()
        if os.environ.get("RAY_ADDRESS") == self.address:
            os.environ.pop("RAY_ADDRESS", None)

    def shutdown(self) -> None:
        global _active
        with _lock:
            if self.is_shutdown:
                return
            self.is_shutdown, _active = True, None
            if getattr(sys.modules.get(_RAYS_MODULE), "_active_ray_cluster", None) is self:
                vars(sys.modules[_RAYS_MODULE])["_active_ray_cluster"] = None
            if self.address:
                os.environ.pop("RAY_ADDRESS", None)
                # Ray ends a process whose cluster has gone.
                if "ray" in sys.modules:
                    with suppress(Exception):
                        sys.modules["ray"].shutdown()
            is_removed = False
            try:
                with suppress(InvalidConfigError):
                    call("down", self._source, "--yes", listener=_log_unshown)
                is_removed = True
            finally:
                self.session.close(is_removed=is_removed)


def _set_up(arguments: dict[str, Any], is_global: bool) -> _Cluster:
    global _active
    with _lock:
        if _active and _active.session.ended.is_set():
            _active.shutdown()
        if _active or getattr(sys.modules.get(_RAYS_MODULE), "_active_ray_cluster", None):
            hint = "call `shutdown_ray_cluster()` first"
            raise ConflictError("this process has a Ray cluster on Spark already", hint)
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            raise ConflictError("this process is connected to Ray already", "call `ray.shutdown()`")
        _active = cluster = _Cluster(arguments, is_global)
        try:
            cluster.start()
        except BaseException as error:
            with suppress(Error):
                cluster.shutdown()
            if isinstance(error, Error):
                # Its advice on what is left running no longer holds.
                advice = [
                    line for line in (error.hint or "").splitlines() if "left running" not in line
                ]
                error.hint = "\n".join(advice) or None
                raise error from cluster.session.error
            raise
        return cluster


def setup_ray_cluster(
    *,
    max_worker_nodes: int,
    min_worker_nodes: int | None = None,
    num_cpus_worker_node: int | None = None,
    num_cpus_head_node: int | None = None,
    num_gpus_worker_node: int | None = None,
    num_gpus_head_node: int | None = None,
    memory_worker_node: int | None = None,
    memory_head_node: int | None = None,
    object_store_memory_worker_node: int | None = None,
    object_store_memory_head_node: int | None = None,
    head_node_options: dict[str, Any] | None = None,
    worker_node_options: dict[str, Any] | None = None,
    ray_temp_root_dir: str | None = None,
    strict_mode: bool = False,
    collect_log_to_path: str | None = None,
    autoscale_upscaling_speed: float | None = 1.0,
    autoscale_idle_timeout_minutes: float | None = 1.0,
    **kwargs: Any,
) -> tuple[str, str]:
    """Starts a head here and workers as Spark tasks, and sets RAY_ADDRESS.

    It gives the head's address, and the `ray://` address for a client elsewhere. The cluster lasts
    until `shutdown_ray_cluster`, or the end of this process or its Spark session.
    """
    arguments = dict(locals())
    rename(arguments, kwargs)
    cluster = _set_up(arguments, is_global=False)
    return cluster.address, cluster.client_address


def setup_global_ray_cluster(
    *,
    max_worker_nodes: int,
    is_blocking: bool = True,
    min_worker_nodes: int | None = None,
    num_cpus_worker_node: int | None = None,
    num_cpus_head_node: int | None = None,
    num_gpus_worker_node: int | None = None,
    num_gpus_head_node: int | None = None,
    memory_worker_node: int | None = None,
    memory_head_node: int | None = None,
    object_store_memory_worker_node: int | None = None,
    object_store_memory_head_node: int | None = None,
    head_node_options: dict[str, Any] | None = None,
    worker_node_options: dict[str, Any] | None = None,
    strict_mode: bool = False,
    collect_log_to_path: str | None = None,
    autoscale_upscaling_speed: float | None = 1.0,
    autoscale_idle_timeout_minutes: float | None = 1.0,
) -> tuple[str, str] | None:
    """Starts the one cluster that a plain `ray.init()` finds from any process on this computer.

    With `is_blocking` it serves until it is interrupted, and then shuts the cluster down.
    """
    cluster = _set_up(dict(locals()), is_global=True)
    if not is_blocking:
        return cluster.address, cluster.client_address
    try:
        cluster.session.ended.wait()
    finally:
        cluster.shutdown()
    return None


def shutdown_ray_cluster() -> None:
    """Ends this process's cluster, and returns once Spark has its slots again."""
    with _lock:
        if _active is None:
            raise NotFoundError("this process has no Ray cluster on Spark")
        _active.shutdown()
