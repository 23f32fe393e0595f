"""A script for Ray's own SDK. It writes what it has seen to seen.json."""

import json
import sys
import time
from pathlib import Path

from ray.autoscaler import sdk
from ray.autoscaler._private.event_system import CreateClusterEvent

config, events = json.loads(sys.argv[1]), []
for event in CreateClusterEvent:
    sdk.register_callback_handler(event, events.append)
sdk.configure_logging(log_style="record", color_mode="false", verbosity=0)

launched = sdk.create_or_update_cluster(config, no_config_cache=True)
# Ray returns before there are workers.
count = "python -c 'import ray; ray.init(); print(len(ray.nodes()), \"nodes\")'"
for _ in range(40):
    if b"2 nodes" in sdk.run_on_cluster(config, cmd=count, with_output=True):
        break
    time.sleep(2)
Path("sent").write_text("text")
sdk.rsync(config, source="sent", target="~/got", down=False)
sdk.run_on_cluster(config, cmd="tr a-z A-Z <~/got >~/loud")
sdk.rsync(config, source="~/loud", target="back", down=True)

seen = {
    "events": [[event["event_name"].name, event.get("command")] for event in events],
    "keys": [sorted(events[0]), sorted(events[-1])],
    "names": [events[0]["cluster_config"]["cluster_name"], launched["cluster_name"]],
    "user": sdk.bootstrap_config(config)["auth"]["ssh_user"],
    "head": sdk.get_head_node_ip(config),
    "output": repr(sdk.run_on_cluster(config, cmd="echo hi >&2", with_output=True).strip()),
    "back": Path("back").read_text(),
}
Path("seen.json").write_text(json.dumps(seen))
Path("workers.json").write_text(json.dumps(sdk.get_worker_node_ips(config)))
sdk.teardown_cluster(config)
