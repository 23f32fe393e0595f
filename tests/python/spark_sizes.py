"""The sizes that raylift and `ray.util.spark` work out on the same executors. No Ray starts."""

import json
import os
import sqlite3
import sys
from contextlib import closing
from unittest.mock import patch

import ray.util.spark.cluster_init as theirs
from pyspark.sql import SparkSession

import raylift
from raylift import spark as ours

GIB = 1 << 30
KEYS = ["CPU", "GPU", "memory", "object_store_memory"]


def worker(cpus, gpus, **more):
    return {"num_cpus_worker_node": cpus, "num_gpus_worker_node": gpus, **more}


# A computer's cores, GPUs, memory and /dev/shm, and the arguments. Executors have 4 and 2.
TABLE = [
    ((4, 2, 16 * GIB, 8 * GIB), {}),
    ((4, 0, 64 * GIB, 64 * GIB), {}),
    ((3, 1, 10**10 + 7, 10**9 + 3), {}),
    ((1, 0, GIB, 64 << 20), {}),
    ((4, 2, 16 * GIB, 8 * GIB), {"max_worker_nodes": -1, **worker(1, 0)}),
    ((4, 2, 16 * GIB, 8 * GIB), {"max_worker_nodes": -1, **worker(1, 1)}),
    ((4, 2, 16 * GIB, 8 * GIB), {"max_worker_nodes": -1, **worker(3, 2)}),
    ((96, 8, 1360 * GIB, 680 * GIB), worker(4, 1)),
    ((96, 8, 1360 * GIB, 680 * GIB), worker(3, 0)),
    ((64, 4, 257 * GIB, 31 * GIB), worker(4, 2)),
    ((7, 0, 33 * GIB, 16 * GIB), worker(2, 0, memory_worker_node=5 * GIB)),
    ((8, 0, 32 * GIB, 32 * GIB), worker(4, 0, object_store_memory_worker_node=3 * GIB)),
    ((8, 0, 32 * GIB, 32 * GIB), worker(4, 0, object_store_memory_worker_node=100 * GIB)),
    ((8, 0, 32 * GIB, 2 * GIB), worker(4, 0, object_store_memory_worker_node=3 * GIB)),
    ((8, 0, 32 * GIB, 32 * GIB), worker(4, 0, object_store_memory_worker_node=1000)),
    ((8, 0, 32 * GIB, GIB, "slow"), worker(4, 0, num_cpus_head_node=1)),
    ((4, 0, 61 * GIB, 5 * GIB), {"num_cpus_head_node": 2, "memory_head_node": 3 * GIB}),
    ((4, 0, 61 * GIB, 50 * GIB), {"num_gpus_head_node": 1}),
    ((4, 0, 61 * GIB, 50 * GIB), {"object_store_memory_head_node": 2 * GIB, "strict_mode": True}),
    ((4, 2, 61 * GIB, 50 * GIB), {"is_global": True}),
    ((2, 0, 16 * GIB, 8 * GIB), worker(3, 0)),
    ((4, 1, 16 * GIB, 8 * GIB), worker(1, 2)),
    ((4, 0, 8 * GIB, 8 * GIB), {"strict_mode": True}),
]


class Sized(BaseException):
    pass


def by_ray(**found):
    words = ["num_cpus", "num_gpus", "heap_memory", "object_store_memory"]
    sizes = [[found[f"{word}_{node}_node"] for word in words] for node in ("head", "worker")]
    raise Sized(sizes, found["max_worker_nodes"])


def without_ray(*arguments, make=ours.cluster_file):
    nothing = {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    return make(*arguments) | nothing | {"raylift": {"wait_for_ray": False}}


def by_raylift(cluster):
    nodes = ours.call("up", cluster._source, "--yes")["status"]["nodes"]
    with closing(sqlite3.connect("raylift/state/raylift.db")) as database:
        query = "SELECT spec FROM clusters WHERE name = ?"
        [spec] = database.execute(query, [cluster.cluster_unique_id]).fetchone()
    data = json.loads(spec)["prepared"]["data"]
    sizes = [[size[key] for key in KEYS] for size in (data["head"], data["workers"]["worker"])]
    raise Sized(sizes, len(nodes) - 1)


def outcome(module, is_global=False, **arguments):
    try:
        setup = module.setup_global_ray_cluster if is_global else module.setup_ray_cluster
        setup(**{"max_worker_nodes": 1} | arguments)
    except Sized as sized:
        return sized.args
    except (ValueError, RuntimeError):
        return None


raylift.configure(progress=False)
builder = SparkSession.builder.master(sys.argv[1]).config("spark.executor.resource.gpu.amount", 2)
spark = builder.getOrCreate()
spark.sparkContext.parallelize(range(8), 8).barrier().mapPartitions(list).count()
outcomes = []
for (cores, gpus, memory, shared, *slow), arguments in TABLE:
    told = {"WORKER_CPU_CORES": cores, "WORKER_GPU_NUM": gpus}
    for role in ("WORKER", "DRIVER"):
        told |= {f"{role}_PHYSICAL_MEMORY_BYTES": memory, f"{role}_SHARED_MEMORY_BYTES": shared}
    variables = {f"RAY_ON_SPARK_{name}": str(value) for name, value in told.items()}
    variables["RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE"] = "1" if slow else ""
    # Spark gives these to the Python of each later task.
    spark.sparkContext.environment.update(variables)
    with (
        patch.dict(os.environ, variables),
        patch.object(theirs, "_setup_ray_cluster", by_ray),
        patch.object(ours, "cluster_file", without_ray),
        patch.object(ours._Cluster, "start", by_raylift),
    ):
        expected, found = outcome(theirs, **arguments), outcome(ours, **arguments)
    assert found == expected, (variables, arguments, found, expected)
    outcomes.append(found)
print(f"{sum(map(bool, outcomes))} agree, and both refuse {outcomes.count(None)}")
spark.stop()
