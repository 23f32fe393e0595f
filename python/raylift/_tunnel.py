"""Tunnels, and Ray's own clients at this end of them."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from raylift import _progress
from raylift._errors import ConflictError, LocalError, NotFoundError, VersionMismatchError
from raylift._process import Run
from raylift._source import Source

_NOT_SET = ("PATH", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_DASHBOARD_ADDRESS")

# A client outlives the `Cluster` that made it, so its tunnel must too.
_open: set[Tunnel] = set()
# What the variables were before the last connection changed them.
_replaced: dict[str, str | None] = {}
# The tunnel of the last connection, if there is one.
_connected: set[Tunnel] = set()


class Tunnel:
    """A `raylift tunnel`. It ends with `close`, or with this process."""

    def __init__(self, source: Source, *options: str) -> None:
        self._run = Run("tunnel", source, options)
        document = self._run.result(goes_on=True)
        self.cluster: str = document["name"]
        self.dashboard: str = document["dashboard"]
        self.variables: dict[str, str] = document["variables"]
        self.versions: dict[str, str | None] = document["versions"] or {}
        self.ports = {int(remote): int(local) for remote, local in document["ports"].items()}
        _open.add(self)

    def is_open(self) -> bool:
        return self._run.process.poll() is None

    def close(self) -> None:
        # Ray ends a process whose cluster has gone.
        if self in _connected:
            import_ray().shutdown()
            _use({})
        self._run.leash.close()
        self._run.process.terminate()
        self._run.process.wait()
        _open.discard(self)


def close_all(cluster: str) -> None:
    for tunnel in [tunnel for tunnel in _open if tunnel.cluster == cluster]:
        tunnel.close()


def import_ray(module: str = "ray") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = "install it: pip install 'raylift[ray]'"
        raise LocalError(f"this needs Ray in {sys.executable}: {error}", hint) from None


def _set_variables(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    """None removes one. It gives the values from before."""
    before = {name: os.environ.pop(name, None) for name in variables}
    os.environ.update({name: value for name, value in variables.items() if value is not None})
    return before


def job_client(tunnel: Tunnel) -> Any:
    client = import_ray("ray.job_submission").JobSubmissionClient
    # Either would beat the address, and lead to another cluster.
    before = _set_variables({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None})
    try:
        # The tunnel has the token. Without this header, Ray would look for one here.
        return client(tunnel.dashboard, headers={"Authorization": ""})
    finally:
        _set_variables(before)


def check_versions(there: Mapping[str, str | None], strict: bool) -> None:
    here = {"ray": import_ray().__version__, "python": ".".join(map(str, sys.version_info[:3]))}
    differing = {
        name: theirs for name in here if (theirs := there.get(name)) and theirs != here[name]
    }
    if not differing:
        return
    pairs = (f"{name.title()} {differing[name]} and this has {here[name]}" for name in differing)
    message = "the cluster has " + "; it has ".join(pairs)
    # Ray's client bears with another patch release of Python.
    minor = differing.get("python", here["python"]).split(".")[:2]
    if strict and ("ray" in differing or minor != here["python"].split(".")[:2]):
        hint = f"use Python {'.'.join(minor)} with ray=={there.get('ray')}, or submit a job"
        raise VersionMismatchError(message, hint)
    warnings.warn(message, stacklevel=4)


def _check_reach(address: str) -> None:
    """Ray would try for a long time, and not say why."""
    import socket
    from urllib.parse import urlsplit

    url = urlsplit(address)
    try:
        if url.scheme == "ray":
            socket.getaddrinfo(url.hostname, url.port)
    except OSError:
        raise NotFoundError(
            f"this machine cannot look up `{url.hostname}`, where the cluster takes clients",
            "run this on the cluster's network, expose the client, or submit a job",
        ) from None


def _use(variables: Mapping[str, str]) -> None:
    """Puts these in place of the last connection's, and has Ray read them again."""
    _set_variables(_replaced)
    _replaced.clear()
    _connected.clear()
    # A token in the variable would beat the one in the file.
    wanted: dict[str, str | None] = {"RAY_AUTH_TOKEN": None} if "RAY_AUTH_MODE" in variables else {}
    wanted |= {name: value for name, value in variables.items() if name not in _NOT_SET}
    _replaced.update(_set_variables(wanted))
    constants = import_ray("ray._private.ray_constants")
    switch = constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(switch, sys.platform == "linux")
    read_token_again()


def read_token_again() -> None:
    native = import_ray("ray._raylet")
    if hasattr(native, "AuthenticationTokenLoader"):
        native.Config.initialize("")
        native.AuthenticationTokenLoader.instance().reset_cache()


def _init(address: str, options: dict[str, Any], tries: int = 3) -> Any:
    """Ray forks a server for each client, and now and then that dies of a race in gRPC."""
    try:
        return import_ray().init(address, **options)
    except ConnectionAbortedError as error:
        # The message depends on when Ray notices that the process has died.
        signs = (
            "Starting Ray client server failed",
            "Proxy failed to Connect to backend",
            "psutil.ZombieProcess",
            "psutil.NoSuchProcess",
        )
        if tries == 1 or not any(sign in str(error) for sign in signs):
            raise
    _progress.view().last_words(
        f"Ray's client server did not start; trying again ({tries - 1} more at most)"
    )
    import_ray().shutdown()
    return _init(address, options, tries - 1)


def connect(tunnel: Tunnel, options: dict[str, Any]) -> Any:
    ray, address = import_ray(), tunnel.variables["RAY_ADDRESS"]
    strict = not options.get("ignore_version")
    if "://" not in address:
        # Only Ray's client knows that option.
        options.pop("ignore_version", None)
    if ray.is_initialized():
        same = [last for last in _connected if last.cluster == tunnel.cluster]
        if not (same and options.get("ignore_reinit_error")):
            raise ConflictError("this process is connected to Ray already", "call `ray.shutdown()`")
        return ray.init(same[0].variables["RAY_ADDRESS"], **options)
    check_versions(tunnel.versions, strict)
    _check_reach(address)
    _use(tunnel.variables)
    try:
        context = _init(address, options)
    except BaseException:
        _use({})
        raise
    _connected.add(tunnel)
    return context
