"""Runs one task on each node of the cluster, and prints where each ran."""

import os

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_cpus=0)
def report() -> str:
    node = ray.get_runtime_context().get_node_id()
    return f"{os.environ.get('RAY_NODE_TYPE_NAME', 'node')} {node[:8]}, process {os.getpid()}"


def main() -> None:
    ray.init(address="auto", logging_level="warning")
    pins = [
        NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for node in ray.nodes()
        if node["Alive"]
    ]
    reports = ray.get([report.options(scheduling_strategy=pin).remote() for pin in pins])
    for line in sorted(reports):
        print(f"a task ran on {line}")
    print(f"tasks reported from {len({line.split(',')[0] for line in reports})} nodes")


if __name__ == "__main__":
    main()
