"""Jobs and clients, on the cluster that the first argument describes."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import unittest
import urllib.error
import urllib.request
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import DEFAULT, patch

# First, as in most programs, so that it has read its settings before raylift knows them.
import ray

import raylift
from raylift import sdk

check = unittest.TestCase()
config = json.loads(sys.argv[1])
cluster = raylift.Cluster(config)


def jobs():
    Path("work").mkdir()
    Path("work/job.py").write_text("import os, sys; print(os.environ['A'], sys.prefix)")
    with redirect_stdout(StringIO()) as shown:
        job = cluster.jobs.submit(
            ["python", "job.py"],
            working_dir=Path("work"),
            runtime_env={"env_vars": {"A": "no"}},
            metadata={"by": "me"},
        )
    check.assertEqual((job.status, job.metadata), ("SUCCEEDED", {"by": "me"}))
    check.assertIn(f"no {sys.prefix}\n", shown.getvalue())
    check.assertIn(f"no {sys.prefix}\n", cluster.jobs.logs(job.id))
    with check.assertRaisesRegex(raylift.UsageError, "label-selector` is not a JSON object"):
        cluster.jobs.submit("true", label_selector="gpu")
    with check.assertRaises(raylift.JobError) as caught:
        cluster.jobs.submit("exit 3")
    check.assertEqual(caught.exception.job.driver_exit_code, 3)
    with check.assertRaisesRegex(raylift.UsageError, "share_directory"):
        cluster.jobs.submit("true", download="out", share_directory=True)
    cluster.jobs.submit("sleep 600", submission_id="long", wait=False)
    for handler in [signal.SIG_IGN, signal.default_int_handler]:
        signal.signal(signal.SIGINT, handler)
        with check.assertRaisesRegex(raylift.TimedOutError, "`long`"):
            cluster.jobs.wait("long", timeout=1)
    cluster.jobs.stop("long")
    check.assertEqual(
        [job.status for job in cluster.jobs.list()], ["SUCCEEDED", "FAILED", "STOPPED"]
    )
    check.assertRaises(raylift.NotFoundError, cluster.jobs.status, "other")


def clients():
    with patch.dict(os.environ, RAY_ADDRESS="http://127.0.0.1:1"):
        client = cluster.job_client()
    name = client.submit_job(entrypoint="cat job.py", runtime_env={"working_dir": "work"})
    check.assertEqual(cluster.jobs.wait(name).status, "SUCCEEDED")
    check.assertIn("sys.prefix", client.get_job_logs(name))
    with check.assertRaisesRegex(urllib.error.HTTPError, "403"):
        urllib.request.urlopen(client.get_address().rsplit("/", 1)[0] + "/api/jobs/")
    check.assertIn(b"<html", urllib.request.urlopen(cluster.dashboard_url()).read())

    torchx = cluster.torchx_config("work", requirements="r.txt")
    address = torchx.pop("dashboard_address")
    check.assertEqual(torchx, {"cluster_name": "c", "working_dir": "work", "requirements": "r.txt"})
    check.assertEqual(len(json.load(urllib.request.urlopen(f"http://{address}/api/jobs/"))), 4)

    code = "import os, raylift; print(raylift.Cluster('c').torchx_config()['dashboard_address'], flush=True); os.abort()"  # noqa: E501
    orphaned = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    with check.assertRaisesRegex(OSError, "refused|reset|closed"):
        for _ in range(600):
            urllib.request.urlopen(f"http://{orphaned.strip()}/api/version")
            time.sleep(0.1)


def connection():
    with patch.object(ray, "__version__", "2.0.0"), patch.object(sys, "version_info", (3, 1, 4)):
        named = r"has Ray 2\.\d+\.\d+ and this has 2.0.0; it has Python 3\..* and this has 3.1.4"
        check.assertRaisesRegex(raylift.VersionMismatchError, named, cluster.connect)
    race = ConnectionAbortedError("Starting Ray client server failed.")
    with (
        patch.object(ray, "init", wraps=ray.init, side_effect=[race, DEFAULT, DEFAULT]),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        cluster.connect(namespace="mine")
    check.assertIn("client server did not start; trying again", said.getvalue())
    check.assertEqual(ray.get(ray.remote(lambda: sys.prefix).remote()), sys.prefix)
    check.assertEqual(ray.get_runtime_context().namespace, "mine")
    check.assertRaises(raylift.ConflictError, cluster.connect)
    cluster.connect(ignore_reinit_error=True)
    sdk.request_resources(bundles=[{"CPU": 1}] * 2)
    check.assertEqual([pending["kind"] for pending in cluster.status().ray["pending"]], ["request"])
    check.assertEqual(cluster.client_address().startswith("ray://"), "auth" in config)


def daily():
    cluster.jobs.submit("mkdir out; echo 1 >out/a; echo 2 >b", working_dir="work", download="out")
    check.assertEqual((Path("work/out/a").read_text(), Path("work/b").exists()), ("1\n", False))
    check.assertEqual(len(cluster.jobs.download(to="all").copied), 2)
    check.assertIn("@", cluster.jobs.status().submitted_by)
    check.assertIn("Ray runtime started", cluster.logs("head")["head"])
    cluster.request_resources(num_cpus=1)
    check.assertEqual([pending["kind"] for pending in cluster.status().ray["pending"]], ["request"])
    cluster.request_resources()
    check.assertEqual(cluster.status().ray["pending"], [])
    port = cluster.forward(int(cluster.status().address.rpartition(":")[2]))
    with socket.create_connection(("127.0.0.1", port)) as gcs:
        check.assertTrue(gcs.recv(1))
    check.assertRaisesRegex(raylift.UsageError, "no `file_mounts`", cluster.sync, watch=True)


before = dict(os.environ)
with cluster:
    jobs()
    clients()
    connection()
    daily()
check.assertFalse(ray.is_initialized())
check.assertEqual(raylift.list_clusters(), [])
for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
    check.assertEqual(os.environ.get(name), before.get(name))
