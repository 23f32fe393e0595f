"""Copies the mount `project` of the running cluster `c` in each way that Python has."""

import time
from pathlib import Path

import raylift

cluster, file = raylift.Cluster("c"), Path("project/a")


def on_head(**options):
    return cluster.exec("cat project/a", quiet=True, **options).stdout


file.write_text("by exec")
assert on_head(sync=True) == "by exec"
file.write_text("by a call")
cluster.sync()
assert on_head() == "by a call"
cluster.sync(watch=True)
file.write_text("by watching")
deadline = time.monotonic() + 180
while on_head() != "by watching":
    assert time.monotonic() < deadline
cluster.close()
