"""Prints the node types that Ray's own autoscaler finds in each `RayCluster` of a JSON list."""

import json
import sys

from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)


def node_types(cluster):
    cluster["metadata"].setdefault("namespace", "default")
    # The API server's defaults.
    for group in cluster["spec"].get("workerGroupSpecs", []):
        group.setdefault("minReplicas", 0)
        group.setdefault("maxReplicas", 2**31 - 1)
    try:
        return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    except Exception as error:
        return repr(error)


with open(sys.argv[1]) as file:
    print(json.dumps([node_types(cluster) for cluster in json.load(file)]))
