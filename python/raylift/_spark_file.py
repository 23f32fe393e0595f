"""From the arguments of `ray.util.spark` to a cluster file. The plugin checks the rest."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

from raylift._errors import UsageError
from raylift._tunnel import import_ray

MAX_NUM_WORKER_NODES = -1
# As `provider.slot_timeout_s`.
SLOT_TIMEOUT_SECONDS = 120

_RESOURCES = {
    "CPU": "num_cpus",
    "GPU": "num_gpus",
    "memory": "memory",
    "object_store_memory": "object_store_memory",
}
_REMOVED = {
    "num_worker_nodes": "set `max_worker_nodes` and `min_worker_nodes`",
    "autoscale": "a `min_worker_nodes` under `max_worker_nodes` turns autoscaling on",
}


def rename(arguments: dict[str, Any], others: Mapping[str, Any]) -> None:
    """Takes in the arguments that have had other names."""
    for old, value in others.items():
        new = old.removesuffix("_per_node") + "_worker_node"
        if old in _REMOVED:
            raise UsageError(f"the argument `{old}` has been removed", _REMOVED[old])
        if old not in ("num_cpus_per_node", "num_gpus_per_node", "object_store_memory_per_node"):
            warnings.warn(f"there is no argument `{old}`, so it has no effect", stacklevel=3)
        elif arguments[new] is not None:
            raise UsageError(f"`{old}` and `{new}` are the same argument", f"give only `{new}`")
        else:
            warnings.warn(f"`{old}` is deprecated: use `{new}`", DeprecationWarning, stacklevel=3)
            arguments[new] = value


def _number(arguments: Mapping[str, Any], name: str) -> int | float | None:
    """NumPy's numbers too, and `1e9` as the whole number that it is."""
    value = arguments[name]
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise UsageError(f"`{name}` must be a number, not {value!r}")
    return int(value) if float(value).is_integer() or "memory" in name else float(value)


def _limits(arguments: Mapping[str, Any]) -> dict[str, int]:
    most, least = _number(arguments, "max_worker_nodes"), _number(arguments, "min_worker_nodes")
    if most == MAX_NUM_WORKER_NODES:
        if least is not None:
            message = "a cluster of MAX_NUM_WORKER_NODES has a fixed size"
            raise UsageError(message, "leave out `min_worker_nodes`")
        return {"max_workers": MAX_NUM_WORKER_NODES}
    if not isinstance(most, int) or most <= 0:
        raise UsageError(
            "`max_worker_nodes` must be a whole number from 1, or MAX_NUM_WORKER_NODES"
        )
    least = most if least is None else least
    if not isinstance(least, int) or not 0 <= least <= most:
        raise UsageError("`min_worker_nodes` must be a whole number from 0 to `max_worker_nodes`")
    return {"min_workers": least, "max_workers": most}


def _node_type(arguments: Mapping[str, Any], node: str) -> dict[str, Any]:
    given = {name: _number(arguments, f"{word}_{node}_node") for name, word in _RESOURCES.items()}
    return {
        "resources": {name: amount for name, amount in given.items() if amount is not None},
        "node_config": {"options": arguments[f"{node}_node_options"] or {}},
    }


def _without_none(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _literal(value: Any) -> Any:
    """An argument is never a reference to a variable or a secret."""
    if isinstance(value, Mapping):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if isinstance(value, str):
        return value.replace("${env:", "$${env:").replace("${secret:", "$${secret:")
    return value


def _has_tokens_on() -> bool:
    """The cluster does as this process's Ray does, whose default depends on its version."""
    native = import_ray("ray._raylet")
    mode = getattr(native, "get_authentication_mode", None)
    return bool(mode and mode() == native.AuthenticationMode.TOKEN)


def cluster_file(arguments: Mapping[str, Any], is_global: bool) -> dict[str, Any]:
    cpus, gpus = arguments["num_cpus_worker_node"], arguments["num_gpus_worker_node"]
    if (cpus is None) != (gpus is None):
        raise UsageError("give both `num_cpus_worker_node` and `num_gpus_worker_node`, or neither")
    root, logs = arguments.get("ray_temp_root_dir"), arguments["collect_log_to_path"]
    provider = {
        "type": "spark",
        "temp_root_dir": os.path.abspath(root) if root else None,
        "collect_log_to_path": os.path.abspath(logs) if logs else None,
        "global": is_global,
        "strict_mode": bool(arguments["strict_mode"]),
        "slot_timeout_s": SLOT_TIMEOUT_SECONDS,
    }
    file = {
        "cluster_name": f"spark-{os.urandom(4).hex()}",
        "provider": _without_none(provider),
        "auth_mode": None if _has_tokens_on() else "disabled",
        "upscaling_speed": _number(arguments, "autoscale_upscaling_speed"),
        "idle_timeout_minutes": _number(arguments, "autoscale_idle_timeout_minutes"),
        "available_node_types": {
            "head": _node_type(arguments, "head"),
            "worker": _node_type(arguments, "worker") | _limits(arguments),
        },
        "head_node_type": "head",
    }
    return dict(_literal(_without_none(file)))
