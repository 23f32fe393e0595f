"""Work that makes a cluster scale. It prints the node types that it gets."""

import os
import sys
import time

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


def node_type():
    return os.environ["RAY_NODE_TYPE_NAME"]


@ray.remote(num_cpus=0)
class Holder:
    def where(self):
        return node_type()


def burst():
    """More tasks than fit, until there is a file `stop`."""
    tasks = [ray.remote(lambda: time.sleep(3600)).remote() for _ in range(20)]
    while not os.path.exists(os.path.expanduser("~/stop")):
        assert not ray.wait(tasks, timeout=0.1)[0], "a task has ended"
    return []


def spread():
    group = placement_group([{"CPU": 0.25}] * 2, strategy="STRICT_SPREAD")
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(2)]
    task = ray.remote(num_cpus=0.25)(node_type)
    return ray.get([task.options(scheduling_strategy=one).remote() for one in strategies])


def custom():
    holder = Holder.options(resources={"disk": 1}).remote()
    return [ray.get(holder.where.remote())]


def labelled():
    task = ray.remote(num_cpus=1, label_selector={"tier": "in(gold)"})(node_type)
    return [ray.get(task.remote())]


def impossible():
    return ray.get(ray.remote(resources={"unobtainium": 1})(node_type).remote())


ray.init()
print("types:", *globals()[sys.argv[1]]())
