"""Launch and run Ray clusters, from the files that you have for `ray up`.

with raylift.Cluster("cluster.yaml") as cluster:
    cluster.jobs.submit("python train.py", working_dir=".")
"""

# As `typing` has it, which is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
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
        Copied,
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
    from raylift._runs import Attempt, Run, Runs, run, runs

    __version__: str

__all__ = [
    "Attempt",
    "CancelledError",
    "Change",
    "Cluster",
    "CommandError",
    "Completed",
    "Copied",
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
    "Run",
    "Runs",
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
    "run",
    "runs",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads the package on first use, since it needs much of the standard library."""
        from importlib import import_module

        if name == "__version__":
            return import_module("importlib.metadata").version("raylift")
        if name not in __all__:
            raise AttributeError(f"module 'raylift' has no attribute {name!r}")
        for module in ("binary", "cluster", "errors", "jobs", "progress", "results", "runs"):
            found = vars(import_module(f"raylift._{module}"))
            globals().update({key: found[key] for key in __all__ if key in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
