"""A cluster, as calls of the binary."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from raylift import _tunnel
from raylift._commands import Command, copy, execute
from raylift._errors import ConflictError, InvalidConfigError, UsageError
from raylift._jobs import Jobs
from raylift._process import Event, Listener, Run, call, show_text
from raylift._results import Change, Completed, Copied, Details, Listing, Plan, Status, Table
from raylift._source import Config, Source, flags
from raylift._tunnel import Tunnel

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

C = TypeVar("C", bound="Cluster")


def _plan(document: dict[str, Any]) -> Plan:
    return Plan(map(Change.from_json, document["plan"]))


def _settings(section: dict[str, object]) -> list[str]:
    texts = {
        key: str(value).lower() if isinstance(value, bool) else value
        for key, value in section.items()
    }
    return [f"--set={key}={text}" for key, text in texts.items() if text is not None]


class Cluster:
    """A cluster file or its URL, a dict like one, or the name of a known cluster.

    Making one starts nothing. `name` replaces the file's, and `on_event` gets each event of `up`,
    `start`, `stop`, `down` and `wait_ready`. No call asks a question.
    """

    def __init__(
        self, config: Config, *, name: str | None = None, on_event: Listener | None = None
    ) -> None:
        self._source = Source.of(config, name)
        self._on_event = on_event
        # For each open block, the word that is on the cluster if that block has made it.
        self._blocks: list[str | None] = []
        self._tunnels: list[Tunnel] = []
        self._watcher: Run | None = None
        self._reusable: dict[tuple[str, ...], Tunnel] = {}

    @classmethod
    def find(cls: type[C], name: str, provider: str, **where: str | bool) -> C:
        """A live cluster for which there is no file. `where` has keys of the `provider` section."""
        options = [*flags(provider=provider), *_settings({**where}), "--", name]
        return cls(call("import", None, *options)["config"])

    def __repr__(self) -> str:
        named = f", name={self._source.name!r}" if self._source.name else ""
        return f"Cluster({self._source.label()}{named})"

    @property
    def name(self) -> str | None:
        """None while a provider that numbers its clusters has yet to choose it."""
        name: str | None = self._source.name or call("config", self._source).get("cluster_name")
        return name

    def __enter__(self: C) -> C:
        """Brings it up. If this makes the cluster, the end of the block removes it."""
        # Of two callers that both find no cluster, only one has its word on the head.
        word, before = os.urandom(8).hex(), self._source
        try:
            self._change("up", yes=True, made_for=word)
        except BaseException as error:
            if self._source is not before:
                with suppress(ConflictError):
                    self._remove(made_for=word)
            if not isinstance(error, ConflictError):
                raise
        else:
            # The source is another once a plan has said that the cluster is new.
            self._blocks.append(word if self._source is not before else None)
            return self
        self.up()
        self._blocks.append(None)
        return self

    def __exit__(self, *_: object) -> None:
        if word := self._blocks.pop():
            self.close()
            try:
                self._remove(made_for=word)
            except ConflictError as error:
                warnings.warn(f"the cluster is left running: {error.message}", stacklevel=2)
        elif not self._blocks:
            self.close()

    def _remove(self, **options: object) -> None:
        """Nothing that has happened in a block may keep its cluster running."""

        def listen(event: Event) -> None:
            with suppress(Exception):
                self._tell(event)

        name, words = self._source.name or "", flags(yes=True, **options)
        try:
            call("down", self._source, *words, listener=listen)
        except (UsageError, InvalidConfigError):
            call("down", Source.of(name), *words, listener=listen)
        _tunnel.close_all(name)

    def _tell(self, event: Event) -> None:
        if self._on_event:
            self._on_event(event)

    def _change(self, command: str, **options: object) -> dict[str, Any]:
        creates = command == "up" and not options.get("dry_run")

        def listen(event: Event) -> None:
            if creates and event["event"] == "plan" and event["new"]:
                # A file without a name would get a new one each time.
                self._source = replace(self._source, name=event["cluster"])
            self._tell(event)

        def run(**more: object) -> dict[str, Any]:
            return dict(call(command, self._source, *flags(**options | more), listener=listen))

        document = None
        if creates and "made_for" not in options and any(self._blocks):
            # A head that is replaced inside a block must still be removed at its end.
            with suppress(ConflictError):
                document = run(made_for=next(filter(None, self._blocks)))
        document = document or run()
        if document.get("changed") and any("head" in line["nodes"] for line in document["plan"]):
            self._reusable.clear()
        return document

    def plan(self, *, min_workers: int | None = None, max_workers: int | None = None) -> Plan:
        """What `up` would do."""
        limits = {"min_workers": min_workers, "max_workers": max_workers}
        return _plan(self._change("up", dry_run=True, **limits))

    def up(
        self,
        *,
        wait: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        no_restart: bool = False,
        restart_only: bool = False,
        rerun_setup: bool = False,
        interrupt_jobs: bool = False,
        update: bool = False,
        adopt: bool = False,
        overwrite: bool = False,
        disable_usage_stats: bool = False,
        use_normal_shells: bool = False,
    ) -> Status:
        """Creates or updates it, by the flags of `raylift up`. `wait=False` is `--no-wait`."""
        document = self._change(
            "up",
            yes=True,
            no_wait=not wait,
            min_workers=min_workers,
            max_workers=max_workers,
            no_restart=no_restart,
            restart_only=restart_only,
            rerun_setup=rerun_setup,
            interrupt_jobs=interrupt_jobs,
            update=update,
            adopt=adopt,
            overwrite=overwrite,
            disable_usage_stats=disable_usage_stats,
            use_normal_shells=use_normal_shells,
        )
        return Status.from_json(document["status"])

    def wait_ready(self, timeout: float | None = None, *, dashboard: bool = True) -> Status:
        """Waits until it is ready and its dashboard answers. `timeout` is in seconds."""
        seconds = None if timeout is None else math.ceil(min(timeout, 2**32 - 1))
        return Status.from_json(self._change("wait", timeout=seconds, no_dashboard=not dashboard))

    def status(self) -> Status:
        """What is running, as the provider and Ray say it."""
        return Status.from_json(call("status", self._source))

    def details(self) -> Details:
        """Its status, with its node types and its whole config."""
        return Details.of(self.status(), call("config", self._source))

    def stop(self, *, adopt: bool = False) -> Plan:
        """Powers it off, and gives what was done. Its disks may still be billed."""
        self.close()
        document = self._change("stop", yes=True, adopt=adopt)
        _tunnel.close_all(document["name"])
        return _plan(document)

    def start(self, *, adopt: bool = False) -> Status:
        """Powers a stopped cluster on."""
        return Status.from_json(self._change("start", yes=True, adopt=adopt)["status"])

    def down(
        self,
        *,
        workers_only: bool = False,
        keep_min_workers: bool = False,
        delete: bool = False,
        adopt: bool = False,
        forget: bool = False,
    ) -> Plan:
        """Removes it, and gives what was done. `delete` overrides `cache_stopped_nodes`."""
        keeps_head = workers_only or keep_min_workers
        if not keeps_head:
            self.close()
        kept = {"workers_only": workers_only, "keep_min_workers": keep_min_workers}
        document = self._change("down", yes=True, delete=delete, adopt=adopt, forget=forget, **kept)
        if not keeps_head:
            _tunnel.close_all(document["name"])
        return _plan(document)

    def exec(
        self,
        command: Command,
        *,
        node: str | None = None,
        all_nodes: bool = False,
        run_env: Literal["auto", "host", "docker"] = "auto",
        sync: bool = False,
        check: bool = True,
        quiet: bool = False,
        timeout: float | None = None,
    ) -> Completed:
        """Runs a shell command, or a list of words, on the head. It prints unless `quiet`."""
        options = flags(node=node, all_nodes=all_nodes, run_env=run_env, sync=sync)
        listener = None if quiet else lambda event: show_text(event, with_node=all_nodes)
        return execute(self._source, command, options, listener, check, timeout)

    def rsync(
        self,
        source: str | os.PathLike[str] | None = None,
        target: str | os.PathLike[str] | None = None,
        *,
        down: bool = False,
        node: str | None = None,
        all_nodes: bool = False,
        overwrite: bool = False,
    ) -> Copied:
        """Copies to the head, or with `down` from it. With no paths, it copies every mount.

        A download keeps a file that has changed on this machine, unless `overwrite` is set.
        """
        options = flags(node=node, all_nodes=all_nodes, overwrite=overwrite)
        return copy(self._source, source, target, down, options)

    def sync(self, *, watch: bool = False) -> None:
        """Copies the mounts to every node. With `watch` it returns, and copies until `close`."""
        if not watch:
            call("sync", self._source)
        elif self._watcher is None or self._watcher.process.poll() is not None:
            self._watcher = Run("sync", self._source, ["--watch"])
            self._watcher.result(goes_on=True)

    def request_resources(
        self,
        *,
        num_cpus: int | None = None,
        num_gpus: int | None = None,
        bundles: Sequence[Mapping[str, float]] | None = None,
    ) -> None:
        """Keeps it large enough for these until the next request. With none, it clears that."""
        listed = json.dumps([dict(bundle) for bundle in bundles]) if bundles else None
        options = flags(num_cpus=num_cpus, num_gpus=num_gpus, bundles=listed)
        call("request-resources", self._source, *(options or ["--clear"]))

    def logs(self, node: str | None = None, *, lines: int | None = None) -> dict[str, str]:
        """The output of each node's setup, or of one's, by the node's name."""
        found = call("logs", self._source, *flags(node=node, lines=lines))
        return {log["node"]: "".join(f"{line}\n" for line in log["lines"]) for log in found}

    def forward(self, port: int, local_port: int = 0) -> int:
        """Forwards a local port to one of the head's until `close`, and gives the local one."""
        return self._tunnel(f"--port-forward={local_port}:{port}").ports[port]

    @property
    def jobs(self) -> Jobs:
        return Jobs(self._source)

    def _tunnel(self, *options: str) -> Tunnel:
        if options not in self._reusable or not self._reusable[options].is_open():
            self._tunnels.append(Tunnel(self._source, *options))
            self._reusable[options] = self._tunnels[-1]
        return self._reusable[options]

    def job_client(self) -> JobSubmissionClient:
        """Ray's own client, through a tunnel that adds the credentials."""
        return _tunnel.job_client(self._tunnel())

    def dashboard_url(self) -> str:
        """The dashboard's own URL, or where it has none, that of a tunnel."""
        return self.status().dashboard or f"{self._tunnel().dashboard}/"

    def client_address(self) -> str:
        """What `connect` gives to `ray.init`. For SSH hosts it is the end of a tunnel."""
        return self._tunnel("--client").variables["RAY_ADDRESS"]

    def torchx_config(
        self,
        working_dir: str | os.PathLike[str] | None = None,
        requirements: str | os.PathLike[str] | None = None,
    ) -> dict[str, str]:
        """For TorchX's `ray` scheduler. Only your own processes can use its tunnel."""
        address = self._tunnel("--open").dashboard.removeprefix("http://")
        paths = {"working_dir": working_dir, "requirements": requirements}
        given = {key: os.fspath(path) for key, path in paths.items() if path}
        return {"cluster_name": self.status().name, "dashboard_address": address, **given}

    def connect(self, **options: Any) -> Any:
        """Calls `ray.init` for this cluster with `options`, and gives its result."""
        return _tunnel.connect(self._tunnel("--client"), options)

    def close(self) -> None:
        """Ends this object's connection, tunnels and watching. The cluster goes on."""
        if self._watcher:
            self._watcher.leash.close()
            self._watcher.process.wait()
            self._watcher = None
        while self._tunnels:
            self._tunnels.pop().close()


def list_clusters(
    provider: str | None = None,
    namespace: str | None = None,
    queued: bool = False,
    **where: str | bool,
) -> Table[Listing]:
    """Those that this computer knows, or all that `provider` finds.

    `namespace` and `where` are keys of the `provider` section. The namespace `*` is every one.
    """
    settings = _settings({"namespace": namespace, **where})
    if settings and not provider:
        raise UsageError("a place to look needs a `provider`")
    found = call("list", None, *flags(provider=provider, queued=queued), *settings)
    return Table(map(Listing.from_json, found))
