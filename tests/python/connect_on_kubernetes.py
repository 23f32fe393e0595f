"""Connects to the cluster `c`, and has an actor there repeat each line of its input."""

import sys

import ray

import raylift

with raylift.Cluster("c.yaml").connect():

    @ray.remote
    class Echo:
        def say(self, line):
            return line

    echo = Echo.remote()
    for line in sys.stdin:
        print(ray.get(echo.say.remote(line)), end="", flush=True)
