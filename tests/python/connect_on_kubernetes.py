"""Connects to the cluster `c`, and has an actor there repeat each line of its input."""

import sys

import ray

import raylift

cluster = raylift.Cluster("c.yaml")
with cluster.connect():
    assert cluster.client_address().startswith("ray://127.0.0.1:")

    @ray.remote
    class Echo:
        def say(self, line):
            return line

    echo = Echo.remote()
    for line in sys.stdin:
        print(ray.get(echo.say.remote(line)), end="", flush=True)
