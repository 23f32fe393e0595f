"""The functions of `ray.autoscaler.sdk`, run by raylift."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from raylift import _commands, _ray_events
from raylift._errors import NotFoundError
from raylift._process import call, show_text
from raylift._progress import configure
from raylift._ray_events import Callback, CreateClusterEvent
from raylift._source import Config, Source, flags
from raylift._tunnel import import_ray

__all__ = [
    "CreateClusterEvent",
    "bootstrap_config",
    "configure_logging",
    "create_or_update_cluster",
    "fillout_defaults",
    "get_docker_host_mount_location",
    "get_head_node_ip",
    "get_worker_node_ips",
    "register_callback_handler",
    "request_resources",
    "rsync",
    "run_on_cluster",
    "teardown_cluster",
]


def _with_credentials(filled: Any, given: object) -> Any:
    """The binary never prints a credential, so those of a dict are put back."""
    if isinstance(filled, dict) and isinstance(given, Mapping):
        return {key: _with_credentials(value, given.get(key)) for key, value in filled.items()}
    is_handle = isinstance(filled, str) and filled.startswith("${credential:")
    return given if is_handle and given is not None else filled


def _filled(source: Source, given: Config, *options: str) -> dict[str, Any]:
    return dict(_with_credentials(call("config", source, *options), given))


def create_or_update_cluster(
    cluster_config: Config,
    *,
    no_restart: bool = False,
    restart_only: bool = False,
    no_config_cache: bool = False,
) -> dict[str, Any]:
    """Creates or updates a cluster, waits until Ray lists its nodes, and gives its config."""
    source = Source.of(cluster_config, no_config_cache=no_config_cache)
    launch = _ray_events.Launch(_filled(source, cluster_config))
    options = flags(yes=True, no_restart=no_restart, restart_only=restart_only)
    summary = call("up", source, *options, listener=launch)
    launch.finish(summary["status"])
    return _filled(Source.of(summary["name"]), cluster_config)


def teardown_cluster(
    cluster_config: Config, workers_only: bool = False, keep_min_workers: bool = False
) -> None:
    """Removes a cluster. With either option, the head stays."""
    options = flags(yes=True, workers_only=workers_only, keep_min_workers=keep_min_workers)
    call("down", Source.of(cluster_config), *options)


def run_on_cluster(
    cluster_config: Config,
    *,
    cmd: str | None = None,
    run_env: str = "auto",
    tmux: bool = False,
    stop: bool = False,
    no_config_cache: bool = False,
    port_forward: tuple[int, int] | list[tuple[int, int]] | None = None,
    with_output: bool = False,
) -> bytes | None:
    """Runs a command on the head. As in Ray, `with_output` gives its output as bytes."""
    forwards = [port_forward] if isinstance(port_forward, tuple) else port_forward or []
    options = [f"--port-forward={local}:{remote}" for local, remote in forwards]
    completed = _commands.execute(
        Source.of(cluster_config, no_config_cache=no_config_cache),
        # Ray gives it a terminal, which has one stream.
        f"exec 2>&1; {cmd}" if cmd else "",
        options + flags(run_env=run_env, tmux=tmux, stop=stop),
        None if with_output else show_text,
        check=True,
    )
    return completed.stdout.encode() if with_output else None


def rsync(
    cluster_config: Config,
    *,
    source: str | None,
    target: str | None,
    down: bool,
    ip_address: str | None = None,
    use_internal_ip: bool = False,
    no_config_cache: bool = False,
    should_bootstrap: bool = True,
) -> None:
    """Copies to or from the head, or the node with that address, whether inner or outer."""
    cluster = Source.of(cluster_config, no_config_cache=no_config_cache)
    _commands.copy(cluster, source or None, target or None, down, flags(node=ip_address))


def get_head_node_ip(cluster_config: Config) -> str:
    return str(call("get-head-ip", Source.of(cluster_config))["ip"])


def get_worker_node_ips(cluster_config: Config) -> list[str]:
    try:
        return list(call("get-worker-ips", Source.of(cluster_config))["ips"])
    except NotFoundError:
        return []


def request_resources(
    num_cpus: int | None = None,
    bundles: list[dict[str, float]] | None = None,
    bundle_label_selectors: list[dict[str, str]] | None = None,
) -> None:
    """Asks the cluster to which this process is connected for room, until the next request."""
    # The request is kept by Ray, where the controller reads it. An older Ray has no selectors.
    selectors = [] if bundle_label_selectors is None else [bundle_label_selectors]
    ray, request = import_ray(), import_ray("ray.autoscaler.sdk").request_resources
    if import_ray("ray.util.client").ray.is_connected():
        # Ray's client cannot make the request, but a task can.
        task = ray.remote(num_cpus=0)(lambda: request(num_cpus, bundles, *selectors))
        ray.get(task.remote())
    else:
        request(num_cpus, bundles, *selectors)


def configure_logging(
    log_style: str | None = None, color_mode: str | None = None, verbosity: int | None = None
) -> None:
    configure(style=log_style, color=color_mode, verbosity=verbosity)


def bootstrap_config(
    cluster_config: dict[str, Any], no_config_cache: bool = False
) -> dict[str, Any]:
    """`fillout_defaults`, after the provider has made what a launch needs, such as an SSH key."""
    source = Source.of(cluster_config, no_config_cache=no_config_cache)
    return _filled(source, cluster_config, "--prepare")


def fillout_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Checks a config offline, and gives it with every default filled in."""
    return _filled(Source.of(config), config)


def register_callback_handler(event_name: object, callback: Callback | list[Callback]) -> None:
    """`event_name` is a member of `CreateClusterEvent`, Ray's or this one, or its name."""
    name = str(getattr(event_name, "name", event_name))
    if name not in CreateClusterEvent.__members__:
        warnings.warn(f"there is no event `{name}`, so this will never be called", stacklevel=2)
    listed = callback if isinstance(callback, list) else [callback]
    _ray_events.callbacks.setdefault(name, []).extend((event_name, each) for each in listed)


def get_docker_host_mount_location(cluster_name: str) -> str:
    """The directory on a host that holds the mounts of its container."""
    return f"/tmp/ray_tmp_mount/{cluster_name}"
