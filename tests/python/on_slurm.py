"""Runs a task on the live cluster `c`, through Ray Client."""

import ray

import raylift

with raylift.Cluster("c.yaml").connect():
    print("sum", ray.get(ray.remote(num_cpus=0)(lambda: 1 + 1).remote()))
