"""What calls return. The fields are those of the binary's JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from raylift._tables import Grid, Shown

R = TypeVar("R", bound="Record")


@dataclass(frozen=True)
class Record(Shown):
    # The fields that a table of these shows.
    _columns: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_json(cls: type[R], json: Mapping[str, Any]) -> R:
        return cls(**{each.name: json.get(each.name) for each in fields(cls)})

    def _grid(self) -> Grid:
        return Table([self])._grid()


class Table(Shown, list[R]):
    """A list that prints as a table."""

    def _grid(self, *facts: tuple[str, object]) -> Grid:
        columns = self[0]._columns if self else ()
        heading = [name.replace("_", " ").capitalize() for name in columns]
        return Grid(heading, [[getattr(row, name) for name in columns] for row in self], facts)


@dataclass(frozen=True)
class Change(Record):
    """A line of a plan. The last three are for one field of a managed cluster."""

    _columns = ("action", "node_type", "count", "path", "before", "after", "reason")
    action: str
    node_type: str
    count: int
    reason: str
    nodes: list[str]
    path: str | None
    before: Any
    after: Any


class Plan(Table[Change]):
    """Empty where the cluster needs no change."""


@dataclass(frozen=True)
class Node(Record):
    _columns = ("name", "node_type", "state", "ip", "ray", "reason")
    id: str
    name: str
    kind: str
    node_type: str
    state: str
    ip: str | None
    ray: str
    reason: str | None
    seconds_left: int | None = None


@dataclass(frozen=True)
class Status(Record):
    """`state` is absent, queued, starting, ready, degraded, stopped, failed or unknown."""

    name: str
    provider: str
    state: str
    reason: str | None
    nodes: Table[Node]
    address: str | None
    dashboard: str | None
    ray: dict[str, Any] = field(repr=False)
    controller: dict[str, Any] | None = field(repr=False)
    cost: dict[str, Any] | None = field(repr=False)
    details: dict[str, str] = field(repr=False)
    applications: list[dict[str, Any]] = field(repr=False, default_factory=list)

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Status:
        return super().from_json({**json, "nodes": Table(map(Node.from_json, json["nodes"]))})

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    def _facts(self) -> list[tuple[str, object]]:
        used = [f"{use['used']:g}/{use['total']:g} {use['resource']}" for use in self.ray["usage"]]
        return [
            ("Cluster", self.name),
            ("Provider", self.provider),
            ("State", f"{self.state}: {self.reason}" if self.reason else self.state),
            ("Address", self.address),
            ("Dashboard", self.dashboard),
            ("In use", ", ".join(use for use in used if not use.endswith("memory"))),
            ("Waiting", "; ".join(pending["demand"] for pending in self.ray["pending"])),
            ("Serve", ", ".join(f"{app['name']}: {app['status']}" for app in self.applications)),
            ("Cost an hour", self.cost and f"{self.cost['hourly']:.2f}"),
            *self.details.items(),
        ]

    def _grid(self) -> Grid:
        return self.nodes._grid(*self._facts())


@dataclass(frozen=True)
class NodeType(Record):
    _columns = ("name", "running", "min_workers", "max_workers", "resources")
    name: str
    running: int
    min_workers: int
    max_workers: int
    resources: dict[str, float]
    node_config: dict[str, Any]


@dataclass(frozen=True)
class Details(Record):
    """What a cluster is asked to be, beside what it is."""

    status: Status
    node_types: Table[NodeType]
    config: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, status: Status, config: dict[str, Any]) -> Details:
        running = [node.node_type for node in status.nodes if node.state == "running"]
        types = (
            NodeType.from_json({**section, "name": name, "running": running.count(name)})
            for name, section in config.get("available_node_types", {}).items()
        )
        return cls(status, Table(types), config)

    def _grid(self) -> Grid:
        return self.node_types._grid(*self.status._facts())


@dataclass(frozen=True)
class Listing(Record):
    """`creator` and `location` are there for a cluster that a provider has found."""

    _columns = ("name", "provider", "state", "nodes", "creator", "reason")
    name: str
    provider: str
    state: str
    nodes: int | None
    reason: str | None
    creator: str | None
    location: dict[str, Any] | None


@dataclass(frozen=True)
class Job(Record):
    """`status` is PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED. Times are ms since 1970."""

    _columns = ("id", "status", "driver_exit_code", "entrypoint")
    id: str
    status: str
    entrypoint: str
    message: str | None
    driver_exit_code: int | None
    start_time: int | None
    end_time: int | None
    metadata: dict[str, str] | None
    submitted_by: str | None = None


@dataclass(frozen=True)
class Output(Record):
    """What a command did on one node. Bytes that are not UTF-8 are replaced."""

    _columns = ("node", "status")
    node: str
    status: int
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)


@dataclass(frozen=True)
class Copied(Record):
    """For a download, the local paths that were written, and those that were left as they are.

    `lost` says what may be missing of a job's files.
    """

    _columns = ("nodes", "copied", "skipped")

    nodes: list[str]
    copied: list[str]
    skipped: list[str]
    lost: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Copied:
        return cls(
            json["nodes"],
            json.get("copied", []),
            [each["path"] for each in json.get("skipped", [])],
            json.get("lost", []),
        )


@dataclass(frozen=True)
class Completed(Record):
    """`status` is that of the first node on which the command failed."""

    status: int
    nodes: Table[Output]

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Completed:
        return cls(json["status"], Table(map(Output.from_json, json["nodes"])))

    @property
    def stdout(self) -> str:
        return "".join(node.stdout for node in self.nodes)

    @property
    def stderr(self) -> str:
        return "".join(node.stderr for node in self.nodes)

    def _grid(self) -> Grid:
        return self.nodes._grid()
