"""Ray's AWS bootstrap, and its provider's creates. Usage: launch.py COUNT JSON_FILE

It asks for one head and COUNT workers of each type, as `ray up` and Ray's autoscaler would, and
prints the resources that Ray fills in.
"""

import json
import sys

from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config

with open(sys.argv[2]) as file:
    config = prepare_config(json.load(file))
config = AWSNodeProvider.fillout_available_node_types_resources(config)
config = AWSNodeProvider.bootstrap_config(config)
provider = AWSNodeProvider(config["provider"], config["cluster_name"])
node_types = config["available_node_types"]
for name, node_type in node_types.items():
    kind = "head" if name == config["head_node_type"] else "worker"
    node = {**(config["head_node"] if kind == "head" else {}), **node_type["node_config"]}
    tags = {
        "ray-node-name": f"ray-{kind}",
        "ray-node-type": kind,
        "ray-user-node-type": name,
        "ray-launch-config": "hash",
    }
    provider.create_node(node, tags, 1 if kind == "head" else int(sys.argv[1]))
print(json.dumps({name: node_type["resources"] for name, node_type in node_types.items()}))
