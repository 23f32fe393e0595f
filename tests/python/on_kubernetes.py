"""A managed cluster that waits in a queue."""

import json
import sys
import unittest

import raylift

check = unittest.TestCase()
cluster = raylift.Cluster(json.loads(sys.argv[2]))
if sys.argv[1] == "queued":
    cluster.up(wait=False)
    check.assertRaisesRegex(raylift.TimedOutError, "queueing", cluster.wait_ready, timeout=2)
    (found,) = raylift.list_clusters("kubernetes", "lab", queued=True)
    check.assertEqual((found.name, found.location["namespace"]), ("c", "lab"))
    check.assertRaises(raylift.DeniedError, raylift.list_clusters, "kubernetes", "other")
else:
    check.assertTrue(cluster.wait_ready().ready)
    check.assertEqual(raylift.list_clusters("kubernetes", queued=True), [])
    # These pods run no Ray.
    check.assertRaisesRegex(raylift.NotFoundError, "is not listening", cluster.client_address)
    with raylift.Cluster.find("c", "kubernetes", namespace="lab") as found:
        check.assertIn("TorchX", str(found.details()))
    moved = json.loads(sys.argv[2])
    moved["provider"]["namespace"] = "other"
    with check.assertRaises(raylift.ConflictError), raylift.Cluster(moved, name="c"):
        check.fail()
    cluster.stop()
    check.assertEqual(cluster.status().state, "stopped")
    check.assertTrue(cluster.start().ready)
    cluster.down()
    with cluster:
        check.assertEqual(len(cluster.status().nodes), 2)
    check.assertEqual(cluster.status().state, "absent")
