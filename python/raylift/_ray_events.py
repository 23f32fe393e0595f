"""Ray's cluster-creation events, which are all about the head, made from raylift's."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from raylift._process import Event

Callback = Callable[[dict[str, Any]], None]


class CreateClusterEvent(enum.Enum):
    up_started = enum.auto()
    ssh_keypair_downloaded = enum.auto()
    cluster_booting_started = enum.auto()
    acquiring_new_head_node = enum.auto()
    head_node_acquired = enum.auto()
    ssh_control_acquired = enum.auto()
    run_initialization_cmd = enum.auto()
    run_setup_cmd = enum.auto()
    start_ray_runtime = enum.auto()
    start_ray_runtime_completed = enum.auto()
    cluster_booting_completed = enum.auto()


# By the event's name: the object that the caller registered, and the callback.
callbacks: dict[str, list[tuple[object, Callback]]] = {}

_COMMANDS = {"initializing": "run_initialization_cmd", "setting_up": "run_setup_cmd"}
_ON_THE_HEAD = {"syncing_files", "container", "starting_ray", *_COMMANDS}


class Launch:
    """Follows one `up`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._fired: set[str] = set()
        self._fire("up_started", cluster_config=config)

    def _fire(self, name: str, **data: Any) -> None:
        self._fired.add(name)
        for event, callback in callbacks.get(name, []):
            callback({**data, "event_name": event})

    def _once(self, *names: str) -> None:
        for name in names:
            if name not in self._fired:
                self._fire(name)

    def __call__(self, event: Event) -> None:
        if event["event"] == "plan":
            self._once("cluster_booting_started")
            made = (line for line in event["plan"] if line["action"] in ("create", "replace"))
            if event["new"] or any("head" in line["nodes"] for line in made):
                self._once("acquiring_new_head_node")
        elif event["event"] == "node" and event["node"] == "head":
            self._on_head(event["phase"], event.get("command"))

    def _on_head(self, phase: str, command: str | None) -> None:
        if phase in _ON_THE_HEAD:
            self._once("cluster_booting_started", "head_node_acquired", "ssh_control_acquired")
        if phase in _COMMANDS and command is not None:
            self._once(_COMMANDS[phase])
            self._fire(_COMMANDS[phase], command=command)
        elif phase == "starting_ray":
            self._once("start_ray_runtime")
        elif phase == "ready" and "start_ray_runtime" in self._fired:
            self._once("start_ray_runtime_completed")

    def finish(self, status: dict[str, Any]) -> None:
        self._once("cluster_booting_started", "head_node_acquired")
        self._on_head("ready", None)
        heads = (node["id"] for node in status["nodes"] if node["kind"] == "head")
        self._fire("cluster_booting_completed", head_node_id=next(heads, None))
