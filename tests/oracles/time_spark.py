"""Times a head and two workers in three ways. Usage: MASTER HOST_PID..."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import ray
import ray.util.spark
from pyspark.sql import SparkSession

import raylift.spark

ROUNDS = 5
STORE = 10**9
master, *hosts = sys.argv[1:]


def on(host):
    login = "setpriv --reuid rig --regid rig --clear-groups env HOME=/home/rig"
    return ["nsenter", "--all", "--target", host, *login.split()]


def until(done):
    while not done():
        time.sleep(0.02)


def alive(address):
    """Without connecting as a driver, which would take its share of the cores."""
    nodes = ray._raylet.GcsClient(address=address).get_all_node_info().values()
    return sum(node.state == 0 for node in nodes)


def is_quiet():
    return subprocess.run(
        ["pgrep", "-f", "raylet|gcs_server|start_ray_node"], capture_output=True
    ).returncode


def by(module):
    start = time.monotonic()
    address, _ = module.setup_ray_cluster(
        max_worker_nodes=2,
        num_cpus_worker_node=4,
        num_gpus_worker_node=0,
        object_store_memory_worker_node=STORE,
    )
    elapsed = time.monotonic() - start
    assert alive(address) == 3
    module.shutdown_ray_cluster()
    until(is_quiet)
    return elapsed


def by_script():
    """Each worker starts as soon as the head listens, and Spark has no part in it."""

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("10.88.0.1", 6379)) == 0

    start, store = time.monotonic(), f"--object-store-memory={STORE}"
    head = "ray start --head --node-ip-address=10.88.0.1 --num-cpus=0 --no-monitor"
    started = [subprocess.Popen([*head.split(), store])]
    until(listens)
    worker = ["ray", "start", "--address=10.88.0.1:6379", "--num-cpus=4", store]
    started += [subprocess.Popen([*on(host), *worker]) for host in hosts]
    assert not any(process.wait() for process in started)
    until(lambda: alive("10.88.0.1:6379") == 3)
    elapsed = time.monotonic() - start
    # These namespaces are the benchmark's own, and those of the hosts lie within them.
    subprocess.run(["ray", "stop", "--force"], check=True)
    until(is_quiet)
    return elapsed


builder = SparkSession.builder.master(master)
# `ray.util.spark` leaves it to the user to bring the token to the executors.
spark = builder.config(
    "spark.executorEnv.RAY_AUTH_TOKEN", os.environ["RAY_AUTH_TOKEN"]
).getOrCreate()
spark.sparkContext.parallelize(range(8), 8).barrier().mapPartitions(list).count()
times = [[by(raylift.spark), by_script(), by(ray.util.spark)] for _ in range(ROUNDS)]
Path("times.json").write_text(json.dumps(times))
