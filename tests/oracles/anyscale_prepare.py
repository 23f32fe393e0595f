"""Runs Anyscale's own `PrepareClusterBlock`. It needs Python 3.8.

With an argument, once for that request. Without, once for each line of stdin, with short waits,
and it answers each with the error or null.
"""

import json
import sys
import time
from types import SimpleNamespace

from anyscale.connect_utils.prepare_cluster import create_prepare_cluster_block

# All that the block asks of Ray, which is left out so that its import is not timed.
client = SimpleNamespace(ray=SimpleNamespace(is_connected=lambda: False))
ray = SimpleNamespace(__version__="2.9.3", util=SimpleNamespace(client=client))
UNSET = """cluster_name autosuspend_timeout allow_public_internet_traffic needs_update
cluster_compute_name cluster_compute_dict cloud_name build_pr force_rebuild build_commit
cluster_env_name cluster_env_dict cluster_env_revision""".split()


def prepare(line):
    request = {**dict.fromkeys(UNSET), **json.loads(line)}
    create_prepare_cluster_block(project_id="prj_lab_main", ray=ray, log_output=False, **request)


if sys.argv[1:]:
    prepare(sys.argv[1])
    sys.exit()
answers, sys.stdout, sleep = sys.stdout, sys.stderr, time.sleep
time.sleep = lambda _: sleep(0.02)
for line in sys.stdin:
    try:
        outcome = prepare(line)
    except Exception as error:
        outcome = repr(error)
    print(json.dumps(outcome), file=answers, flush=True)
