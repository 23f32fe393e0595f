"""Ray's GCP bootstrap, and its provider's creates. Usage: launch.py COUNT JSON_FILE...

It makes COUNT machines of each node type, with the config and the tags that `ray up` would give.
"""

import copy
import json
import sys

from googleapiclient.errors import HttpError
from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider
from ray.autoscaler._private.util import prepare_config

for path in sys.argv[2:]:
    with open(path) as file:
        config = GCPNodeProvider.bootstrap_config(prepare_config(json.load(file)))
    provider = GCPNodeProvider(config["provider"], config["cluster_name"])
    for name, node_type in config["available_node_types"].items():
        kind = "head" if name == config["head_node_type"] else "worker"
        node = {**(config["head_node"] if kind == "head" else {}), **node_type["node_config"]}
        tags = {"ray-node-name": f"ray-{kind}", "ray-node-type": kind, "ray-user-node-type": name}
        try:
            provider.create_node(
                copy.deepcopy(node), tags, 1 if kind == "head" else int(sys.argv[1])
            )
        except HttpError as error:
            print(error, file=sys.stderr)
