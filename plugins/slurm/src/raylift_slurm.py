"""Lets Ray nodes share a computer. `ray start` calls `configure` through RAY_START_HOOK."""

import os
from typing import Any


def configure(params: Any, head: bool) -> None:
    # A worker would use the head's path, where two that start together pick the same sockets.
    params.temp_dir = params.temp_dir or os.path.join(os.environ["RAYLIFT_SCRATCH"], "ray")

    # Zero lets the system choose, in place of a default that every Ray has.
    if (params.min_worker_port, params.max_worker_port) == (10002, 19999):
        params.min_worker_port = params.max_worker_port = 0
    if params.dashboard_agent_listen_port == 52365:
        params.dashboard_agent_listen_port = 0
    if head and params.ray_client_server_port == 10001:
        params.ray_client_server_port = int(os.environ["RAYLIFT_CLIENT_PORT"])
