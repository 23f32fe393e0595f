"""Lets several Ray nodes share this computer, on loopback alone.

`ray start` calls `configure` through RAY_START_HOOK, before it starts anything.
"""

import os
from typing import Any

LOOPBACK = "127.0.0.1"


def configure(params: Any, head: bool) -> None:
    from ray._private import ray_constants, services, utils

    # Ray keeps to loopback only in its one-node mode, in which it refuses to start a worker.
    # Every other process stays in that mode; this one is let past the refusal.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_args, **_kwargs: LOOPBACK
    params.node_ip_address = LOOPBACK

    directory = os.environ["RAYLIFT_RAY_DIR"]
    if head:
        params.temp_dir = params.temp_dir or directory

    # A job's driver looks for the address in the cluster's directory, and without it joins any Ray
    # on this computer. In /tmp/ray it would lead every bare `ray.init()` here.
    write, own = utils.write_ray_address, params.temp_dir
    utils.write_ray_address = lambda address, *_args: write(address, own) if head else None

    # Nodes that start together would otherwise race for the same free socket name.
    sockets = os.path.join(directory, "sockets", str(os.getpid()))
    os.makedirs(sockets, exist_ok=True)
    params.raylet_socket_name = os.path.join(sockets, "raylet")
    params.plasma_store_socket_name = os.path.join(sockets, "plasma")

    # Ray's fixed defaults would clash between nodes. Zero lets the system choose.
    params.min_worker_port = params.max_worker_port = 0
    params.dashboard_agent_listen_port = 0
    if params.ray_client_server_port == 10001:
        params.ray_client_server_port = None
