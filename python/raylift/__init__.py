"""Launch and run Ray clusters, from the files that you have for `ray up`.

with raylift.Cluster("cluster.yaml") as cluster:
    cluster.jobs.submit("python train.py", working_dir=".")
"""

from raylift._binary import find_binary
from raylift._cluster import Cluster, list_clusters
from raylift._errors import (
    CancelledError,
    CommandError,
    ConflictError,
    DeniedError,
    Error,
    InvalidConfigError,
    JobError,
    LocalError,
    LockLostError,
    NoCapacityError,
    NodeFailedError,
    NotFoundError,
    PluginError,
    QuotaError,
    ThrottledError,
    TimedOutError,
    TransientError,
    UsageError,
    VersionMismatchError,
)
from raylift._jobs import Jobs
from raylift._progress import configure
from raylift._results import (
    Change,
    Completed,
    Details,
    Job,
    Listing,
    Node,
    NodeType,
    Output,
    Plan,
    Status,
    Table,
)

__all__ = [
    "CancelledError",
    "Change",
    "Cluster",
    "CommandError",
    "Completed",
    "ConflictError",
    "DeniedError",
    "Details",
    "Error",
    "InvalidConfigError",
    "Job",
    "JobError",
    "Jobs",
    "Listing",
    "LocalError",
    "LockLostError",
    "NoCapacityError",
    "Node",
    "NodeFailedError",
    "NodeType",
    "NotFoundError",
    "Output",
    "Plan",
    "PluginError",
    "QuotaError",
    "Status",
    "Table",
    "ThrottledError",
    "TimedOutError",
    "TransientError",
    "UsageError",
    "VersionMismatchError",
    "configure",
    "find_binary",
    "list_clusters",
]


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'raylift' has no attribute {name!r}")
    from importlib.metadata import version

    return version("raylift")
