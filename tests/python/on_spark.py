"""`raylift.spark`. The arguments are the master, and the function here to run."""

import contextlib
import glob
import inspect
import io
import os
import re
import signal
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path
from unittest.mock import patch

import ray
import ray.util.spark
from py4j.protocol import Py4JError
from pyspark.sql import SparkSession
from ray.util.spark.start_hook_base import RayOnSparkStartHook
from spark_survey import survey

import raylift
from raylift import spark as ours
from raylift.spark import setup_global_ray_cluster, setup_ray_cluster, shutdown_ray_cluster

# Tests that a shell has started with `&` ignore it.
signal.signal(signal.SIGINT, signal.default_int_handler)
check = unittest.TestCase()
NO_DASHBOARD = {"include_dashboard": False}
TWO_CPUS = {"num_cpus_worker_node": 2, "num_gpus_worker_node": 0}


def session(master=sys.argv[1]):
    builder = SparkSession.builder.master(master).config("spark.executor.memory", "512m")
    return builder.getOrCreate()


def until(done):
    deadline = time.monotonic() + 180
    while not done():
        assert time.monotonic() < deadline, inspect.getsource(done)
        time.sleep(0.1)


def workers():
    return sum(node["Alive"] for node in ray.nodes()) - 1


def on_gcs(action):
    """Waits until a head is halfway through its start."""
    until(lambda: subprocess.run(["pgrep", "-x", "gcs_server"], capture_output=True).stdout)
    action()


def is_free(spark):
    """No job is left, and a barrier stage gets every slot at once."""
    context = spark.sparkContext
    check.assertEqual(list(context.statusTracker().getActiveJobsIds()), [])
    check.assertEqual(context.parallelize(range(8), 8).barrier().mapPartitions(list).sum(), 28)
    check.assertIsNone(context.getLocalProperty("spark.jobGroup.id"))
    check.assertNotIn("RAY_ADDRESS", os.environ)


def mark():
    print("=== mark", file=sys.stderr, flush=True)


def life():
    spark = session()
    mark()
    address, client = setup_ray_cluster(
        min_worker_nodes=1,
        max_worker_nodes=3,
        autoscale_idle_timeout_minutes=0.02,
        memory_worker_node=2e9,
        object_store_memory_worker_node=10**8,
        worker_node_options={"resources": {"it's $(x) ${env:Y}": 1}},
        **TWO_CPUS,
    )
    check.assertEqual(os.environ["RAY_ADDRESS"], address)
    check.assertRegex(f"{address} {client}", r"^10.88.0.1:\d+ ray://10.88.0.1:\d+$")
    ray.init()
    check.assertEqual(workers(), 1)
    cluster = raylift.Cluster(raylift.list_clusters()[0].name)
    worker = cluster.status().nodes[1].name
    until(
        lambda: re.search("(?s)Ray runtime started.*==> raylet.out", cluster.logs(worker)[worker])
    )
    ray.autoscaler.sdk.request_resources(num_cpus=6)
    until(lambda: workers() == 3)
    found = survey()
    check.assertEqual({worker["host"] for worker in found}, {"host1", "host2"})
    wanted = {"CPU": 2, "memory": 2e9, "object_store_memory": 1e8, "it's $(x) ${env:Y}": 1}
    for worker in found:
        check.assertEqual(
            (worker["gpus"], {key: worker["resources"][key] for key in wanted}), ("", wanted)
        )
    mark()
    # Ctrl-C ends the user's own job, and no worker.
    jobs = spark.sparkContext.statusTracker().getActiveJobsIds
    of_workers = set(jobs())

    def has_only_workers():
        with contextlib.suppress(Py4JError):
            return set(jobs()) == of_workers

    for _ in range(2):
        threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]).start()
        # Py4J then cuts every connection, which may include this thread's next.
        with check.assertRaises((KeyboardInterrupt, Py4JError)):
            spark.sparkContext.parallelize([300], 1).map(time.sleep).collect()
        until(has_only_workers)
    executors = spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos
    until(lambda: sum(executor.numRunningTasks() for executor in executors()) == 3)
    check.assertCountEqual(survey(), found)
    mark()
    ray.autoscaler.sdk.request_resources(num_cpus=0)
    until(lambda: workers() == 1)
    check.assertEqual(spark.range(10).count(), 10)
    shutdown_ray_cluster()
    mark()
    check.assertFalse(ray.is_initialized())
    is_free(spark)
    spark.stop()


def arguments():
    for name in ours.__all__[1:]:
        theirs, own = (
            inspect.signature(getattr(module, name)) for module in (ray.util.spark, ours)
        )
        outline = [
            [(p.name, p.kind, p.default) for p in s.parameters.values()] for s in (theirs, own)
        ]
        check.assertEqual(*outline)
    check.assertEqual(ours.MAX_NUM_WORKER_NODES, ray.util.spark.MAX_NUM_WORKER_NODES)
    check.assertRaisesRegex(RuntimeError, "no active Spark", setup_ray_cluster, max_worker_nodes=1)
    check.assertRaisesRegex(RuntimeError, "no Ray cluster", shutdown_ray_cluster)

    spark = session()
    refused = [
        ({"max_worker_nodes": 0}, "MAX_NUM_WORKER_NODES"),
        ({"max_worker_nodes": -1, "min_worker_nodes": 1}, "fixed size"),
        ({"min_worker_nodes": 2}, "from 0 to"),
        ({"num_worker_nodes": 1}, "removed"),
        ({"autoscale": True}, "removed"),
        ({"num_cpus_worker_node": 1}, "or neither"),
        ({"num_cpus_per_node": 1, **TWO_CPUS}, "same argument"),
        ({**TWO_CPUS, "num_cpus_worker_node": 0}, "num_cpus_worker_node"),
        ({**TWO_CPUS, "num_gpus_worker_node": -1}, "num_gpus_worker_node"),
        ({"num_cpus_head_node": -1}, "num_cpus_head_node"),
        ({"strict_mode": True, **TWO_CPUS}, "under 4 CPUs"),
        ({"head_node_options": {"--verbose": None}}, "foo_bar"),
    ]
    init = ray.util.spark.cluster_init
    for node in ("head", "worker"):
        for key in getattr(init, f"_{node}_node_option_block_keys").keys() - {"dashboard_host"}:
            refused.append(({f"{node}_node_options": {key: 1}}, f"raylift sets the option `{key}`"))
    for given, words in refused:
        given = {"max_worker_nodes": 1} | given
        check.assertRaises(ValueError, ray.util.spark.setup_ray_cluster, **given)
        check.assertRaisesRegex(ValueError, words, setup_ray_cluster, **given)

    with check.assertRaisesRegex(RuntimeError, "--no-such") as caught:
        setup_ray_cluster(max_worker_nodes=1, worker_node_options={"no_such": None})
    check.assertNotIn("left running", str(caught.exception))
    with (
        patch("raylift._spark_file.SLOT_TIMEOUT_SECONDS", 10),
        check.assertLogs("raylift.spark") as logs,
    ):
        with check.assertWarnsRegex(DeprecationWarning, "num_cpus_worker_node"):
            _, client = setup_ray_cluster(
                max_worker_nodes=3, num_cpus_per_node=4, num_gpus_per_node=0
            )
    check.assertIn("2 of 3 workers fit", logs.output[0])
    check.assertRaisesRegex(RuntimeError, "already", setup_ray_cluster, max_worker_nodes=1)
    shutdown_ray_cluster()

    threading.Thread(target=on_gcs, args=[lambda: os.kill(os.getpid(), signal.SIGINT)]).start()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        check.assertRaises(KeyboardInterrupt, setup_ray_cluster, max_worker_nodes=1)
    check.assertIn("interrupted; Ray is being shut down", said.getvalue())
    check.assertNotIn("left running", said.getvalue())
    check.assertEqual(raylift.list_clusters(), [])

    setup_ray_cluster(max_worker_nodes=ours.MAX_NUM_WORKER_NODES, **TWO_CPUS)
    ray.init()
    check.assertEqual(len(survey()), 4)
    shutdown_ray_cluster()
    is_free(spark)
    spark.stop()


class Hook(RayOnSparkStartHook):
    calls = []

    def get_default_temp_root_dir(self):
        return "/var/tmp/it's here"

    def custom_environment_variables(self):
        return {"WORD": "sesame"}

    def on_spark_job_created(self, group):
        self.calls.append("job")

    def on_cluster_created(self, handler):
        self.calls.append(handler)

    def on_ray_dashboard_created(self, port):
        self.calls.append(port)


def elsewhere(code):
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def modes():
    spark = session()
    with patch.dict(
        os.environ, RAY_ON_SPARK_START_HOOK="__main__.Hook", RAY_AUTH_TOKEN="of-my-own"
    ):
        address, _ = setup_ray_cluster(
            max_worker_nodes=1,
            num_cpus_head_node=1,
            head_node_options={"dashboard_port": 8300, "disable_usage_stats": None},
            object_store_memory_worker_node=10**8,
            collect_log_to_path="/var/tmp/logs",
        )
        job, handler, port = Hook.calls
        check.assertEqual((job, handler.address, port), ("job", address, 8300))
        rays = ray.util.spark.cluster_init.RayClusterOnSpark(*[None] * 11)
        check.assertEqual([name for name in dir(rays) if not hasattr(handler, name)], [])
        check.assertEqual((handler.min_worker_nodes, handler.max_worker_nodes), (1, 1))
        handler.wait_until_ready()
        handler.connect()
        handler.disconnect()
        check.assertFalse(ray.is_initialized())
        handler.connect()
        [worker] = survey()
        check.assertEqual(
            (worker["word"], worker["directory"][:19]), ("sesame", "/var/tmp/it's here/")
        )

        @ray.remote(num_cpus=4)
        def spill(directory):
            held = [ray.put(bytes(60 * 10**6)) for _ in range(3)]
            return len(held), glob.glob(f"{directory}/*spilled*/*")

        check.assertTrue(ray.get(spill.remote(worker["directory"]))[1])
        on_head = ray.remote(resources={"node:__internal_head__": 0.1})(lambda: os.environ["WORD"])
        check.assertEqual(ray.get(on_head.remote()), "sesame")
        check.assertEqual(
            subprocess.run(
                ["grep", "-rq", "sesame", "raylift", *glob.glob("/tmp/raylift-spark-*/*.yaml")]
            ).returncode,
            1,
        )
        # As Databricks' hook ends an idle cluster.
        ray.util.spark.shutdown_ray_cluster()
        check.assertTrue(handler.is_shutdown)
        check.assertFalse(Path(".ray/auth_token").exists())
    check.assertEqual(os.listdir("/var/tmp/it's here"), [])
    check.assertEqual(len(glob.glob("/var/tmp/logs/ray-*-logs/laptop/*/gcs_server.out")), 1)

    _, client = setup_global_ray_cluster(max_worker_nodes=1, is_blocking=False)
    check.assertEqual(client, "ray://10.88.0.1:10001")
    count = "print('CPUs', ray.cluster_resources()['CPU'])"
    check.assertIn(
        f"CPUs {4 + os.cpu_count()}.0", elsewhere(f"import ray; ray.init(); {count}").stdout
    )
    by_client = f"import raylift._tunnel, ray; raylift._tunnel._init('{client}', {{}}); {count}"
    check.assertIn("CPUs", elsewhere(by_client).stdout)
    second = elsewhere(
        "import pyspark.sql, raylift.spark\n"
        "pyspark.sql.SparkSession.builder.master('local').getOrCreate()\n"
        "try: raylift.spark.setup_global_ray_cluster(max_worker_nodes=1)\n"
        "except ValueError as error: print(error)"
    )
    check.assertIn("has a global Ray cluster already", second.stdout)
    shutdown_ray_cluster()

    def interrupt():
        until(lambda: "RAY_ADDRESS" in os.environ)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    check.assertRaises(KeyboardInterrupt, setup_global_ray_cluster, max_worker_nodes=1)
    check.assertFalse(Path("/tmp/ray/ray_current_cluster").exists())
    is_free(spark)
    spark.stop()


def local():
    spark = session("local[2]")
    check.assertRaisesRegex(
        ValueError, "local mode", setup_ray_cluster, max_worker_nodes=1, **TWO_CPUS
    )
    setup_ray_cluster(max_worker_nodes=-1, head_node_options={"dashboard_port": 8300})
    # With no token, the dashboard is only for this machine.
    listening = subprocess.check_output(["ss", "-Hltn", "sport = 8300"], text=True)
    check.assertEqual([line.split()[3] for line in listening.splitlines()], ["127.0.0.1:8300"])
    ray.init()
    check.assertEqual([worker["resources"]["CPU"] for worker in survey()], [1, 1])
    shutdown_ray_cluster()
    check.assertEqual(spark.range(3).count(), 3)
    check.assertFalse(Path(".ray/auth_token").exists())

    # A cluster that has ended with its session is in the way of no other.
    for _ in range(2):
        setup_ray_cluster(min_worker_nodes=0, max_worker_nodes=1, head_node_options=NO_DASHBOARD)
        spark.stop()
        until(lambda: "RAY_ADDRESS" not in os.environ)
        spark = session("local[2]")
    shutdown_ray_cluster()
    spark.stop()


def slow_head():
    def pause():
        head = ["-f", "bin/ray start.* --head"]
        subprocess.run(["pkill", "-STOP", *head], check=True)
        time.sleep(50)
        subprocess.run(["pkill", "-CONT", *head], check=True)

    spark = session()
    pausing = threading.Thread(target=on_gcs, args=[pause])
    pausing.start()
    setup_ray_cluster(max_worker_nodes=2, **TWO_CPUS)
    pausing.join()
    ray.init()
    check.assertEqual(workers(), 2)
    shutdown_ray_cluster()
    spark.stop()


def linger():
    spark = session()
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    signal.signal(signal.SIGUSR2, lambda *_: spark.stop())
    setup_ray_cluster(max_worker_nodes=1)
    Path("up").touch()
    time.sleep(600)


def notebook():
    os.environ["PYTHONPATH"] += ":" + os.environ["JUPYTER_PACKAGES"]
    sys.path.append(os.environ["JUPYTER_PACKAGES"])
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell(
        "from pyspark.sql import SparkSession\nfrom raylift.spark import setup_ray_cluster\n"
        f"SparkSession.builder.master('{sys.argv[1]}').getOrCreate()\n"
        "setup_ray_cluster(max_worker_nodes=1)\n"
        "import ray\nray.init()\nassert ray.cluster_resources()['CPU'] == 4"
    )
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), timeout=300)


globals()[sys.argv[2]]()
print("all is well")
