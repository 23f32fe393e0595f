"""Runs: jobs that get a cluster of their own, and whose record outlives it."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from raylift import _process
from raylift._commands import Command, Path, shell_text
from raylift._errors import JobError, TimedOutError
from raylift._process import call, show_text
from raylift._results import Copied, Job, Record, Table
from raylift._source import Config, Source, flags, to_yaml


@dataclass(frozen=True)
class Attempt(Record):
    """One try of the job, or one launch that did not get that far."""

    _columns = ("file", "provider", "outcome", "reason")
    file: str
    provider: str
    location: str
    cluster: str
    job: str | None
    started: int
    ended: int | None
    outcome: str | None
    reason: str | None
    exit_code: int | None
    cost: float | None
    log_is_complete: bool


@dataclass(frozen=True)
class Run(Record):
    """A run as it was when it was read. Times are seconds since 1970."""

    _columns = ("id", "state", "exit_code", "cost", "command")
    id: str
    name: str
    state: str
    reason: str | None
    exit_code: int | None
    command: str
    created: int
    ended: int | None
    cost: float | None
    checkpoints: str
    attempts: Table[Attempt]
    job: Job | None

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Run:
        return replace(
            super().from_json(json),
            attempts=Table(map(Attempt.from_json, json["attempts"])),
            job=json["job"] and Job.from_json(json["job"]),
        )


def _id(run: Run | str) -> str:
    return run.id if isinstance(run, Run) else run


def _seconds(time: float | None) -> int | None:
    return None if time is None else math.ceil(time)


def _checked(run: Run, check: bool) -> Run:
    if check and run.state in ("failed", "cancelled"):
        how = "has failed" if run.state == "failed" else "was cancelled"
        error = JobError(f"run `{run.id}` {how}: {run.reason}")
        error.job, error.run = run.job, run
        raise error
    return run


def run(
    config: Config,
    command: Command,
    *,
    name: str | None = None,
    fallback: Sequence[Config] | Config = (),
    cheapest: bool = False,
    working_dir: Path | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    download: Sequence[str] | str = (),
    max_retries: int | None = None,
    max_recoveries: int | None = None,
    timeout: float | None = None,
    capacity_timeout: float | None = None,
    queue_timeout: float | None = None,
    keep_on_failure: float | None = None,
    bucket: str | None = None,
    checkpoints: str | None = None,
    discard_results: bool = False,
    wait: bool = True,
    check: bool = True,
) -> Run:
    """Creates a cluster, runs one job on it, and removes it. Times are in seconds.

    Without `wait` it returns once the job is submitted. With it, Ctrl-C cancels the run.
    """
    options = flags(
        yes=True,
        detach=not wait,
        cheapest=cheapest,
        working_dir=working_dir,
        max_retries=max_retries,
        max_recoveries=max_recoveries,
        timeout=_seconds(timeout),
        capacity_timeout=_seconds(capacity_timeout),
        queue_timeout=_seconds(queue_timeout),
        keep_on_failure=_seconds(keep_on_failure),
        bucket=bucket,
        checkpoints=checkpoints,
        discard_results=discard_results,
    )
    paths = [download] if isinstance(download, str) else download
    options += [f"--download={path}" for path in paths]
    with ExitStack() as files:
        descriptors: list[int] = []

        def unnamed_file(text: bytes) -> str:
            """It may hold secrets, and every user can read a command line."""
            file = files.enter_context(tempfile.TemporaryFile())
            file.write(text)
            file.seek(0)
            descriptors.append(file.fileno())
            return f"/dev/fd/{file.fileno()}"

        others = [fallback] if isinstance(fallback, str | os.PathLike | Mapping) else fallback
        for other in map(Source.of, others):
            operand = unnamed_file(other.text) if other.text else other.operand
            options.append(f"--fallback={operand}")
        options.append(f"--runtime-env={unnamed_file(to_yaml(runtime_env or {}).encode())}")
        options += ["--", shell_text(command)]
        process = _process.Run(
            "run", Source.of(config, name), options, show_text, descriptors, has_paths=True
        )
        return _checked(Run.from_json(process.result()), check)


class Runs:
    """The records of runs. Each method takes a run or its id."""

    def list(self) -> Table[Run]:
        """The oldest first."""
        return Table(map(Run.from_json, call("runs list", None)))

    def status(self, run: Run | str) -> Run:
        return Run.from_json(call("runs status", None, "--", _id(run)))

    def logs(self, run: Run | str) -> str:
        """The output of all its attempts so far."""
        return str(call("runs logs", None, "--", _id(run))["logs"])

    def wait(self, run: Run | str, *, check: bool = True, timeout: float | None = None) -> Run:
        """Ctrl-C or the timeout leaves the run going on."""
        try:
            document = _process.Run("runs wait", None, ["--", _id(run)]).result(timeout=timeout)
        except TimedOutError:
            raise TimedOutError(f"run `{_id(run)}` has not ended after {timeout} s") from None
        return _checked(Run.from_json(document), check)

    def cancel(self, run: Run | str, *, wait: bool = True, discard_results: bool = False) -> Run:
        """A run whose results are too large for its server needs `discard_results`."""
        options = flags(no_wait=not wait, discard_results=discard_results)
        return Run.from_json(call("runs cancel", None, *options, "--", _id(run)))

    def download(
        self,
        run: Run | str,
        paths: Sequence[str] | str = (),
        *,
        to: Path = ".",
        overwrite: bool = False,
    ) -> Copied:
        """Copies the files that the run's `download` has stored."""
        chosen = [f"--path={path}" for path in ([paths] if isinstance(paths, str) else paths)]
        options = [*chosen, *flags(to=os.path.abspath(to), overwrite=overwrite), "--", _id(run)]
        return Copied.from_json({"nodes": [], **call("runs download", None, *options)})

    def remove(self, run: Run | str) -> None:
        """Deletes the record of a run that is over."""
        call("runs remove", None, "--yes", "--", _id(run))


runs = Runs()
