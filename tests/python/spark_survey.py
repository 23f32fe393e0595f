"""Runs a task on each worker, and prints what they say."""

import json
import os
import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def survey():
    @ray.remote(num_cpus=1)
    def look():
        with open(f"/proc/{os.getppid()}/environ") as file:
            raylets = dict(pair.split("=", 1) for pair in file.read().split("\0") if pair)
        return {
            "host": socket.gethostname(),
            "gpus": raylets["CUDA_VISIBLE_DEVICES"],
            "directory": ray._private.worker._global_node.get_session_dir_path(),
            "word": os.environ.get("WORD"),
        }

    workers = [node for node in ray.nodes() if node["Alive"]]
    workers = [node for node in workers if "node:__internal_head__" not in node["Resources"]]
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in workers]
    found = ray.get(
        [look.options(scheduling_strategy=place).remote() for place in places], timeout=120
    )
    return [
        said | {"resources": node["Resources"]} for said, node in zip(found, workers, strict=True)
    ]


if __name__ == "__main__":
    ray.init()
    print(json.dumps(survey()))
