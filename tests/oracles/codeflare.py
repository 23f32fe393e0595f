"""Runs `codeflare-sdk`. Usage: ACTION CONFIGURATION_AS_JSON

`render` writes its objects to objects.json. `up` submits the cluster, `wait` also waits for its
pods, and `status` asks once.
"""

import json
import sys
from pathlib import Path

import yaml

try:
    from codeflare_sdk import Cluster, ClusterConfiguration
except ImportError:
    from codeflare_sdk.cluster.cluster import Cluster, ClusterConfiguration

action, request = sys.argv[1], json.loads(sys.argv[2])
Path("~/.codeflare/appwrapper").expanduser().mkdir(parents=True, exist_ok=True)
cluster = Cluster(ClusterConfiguration(**request))
if action == "render":
    objects = [getattr(cluster, "resource_yaml", None)]
    if not objects[0]:
        objects = [*yaml.safe_load_all(Path(cluster.app_wrapper_yaml).read_text())]
    if request.get("openshift_oauth"):
        # These it makes only by sending them.
        from codeflare_sdk.utils.openshift_oauth import create_openshift_oauth_objects

        create_openshift_oauth_objects(request["name"], request["namespace"])
    Path("objects.json").write_text(json.dumps(objects))
elif action == "status":
    assert cluster.status()[1]
else:
    cluster.up()
    if action == "wait":
        cluster.wait_ready(dashboard_check=False)
