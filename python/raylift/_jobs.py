"""Ray jobs, with no Ray needed on this computer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from raylift._commands import Command, shell_text
from raylift._errors import JobError, TimedOutError
from raylift._process import Run, call, show_text
from raylift._progress import view
from raylift._results import Job, Table
from raylift._source import Source, flags, to_yaml


def _id(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job


class Jobs:
    """The jobs of a cluster. Each method takes a job or its id."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def submit(
        self,
        command: Command,
        *,
        working_dir: str | os.PathLike[str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        submission_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: int | None = None,
        resources: Mapping[str, float] | None = None,
        label_selector: Mapping[str, str] | None = None,
        wait: bool = True,
        check: bool = True,
        timeout: float | None = None,
    ) -> Job:
        """Submits a shell command, or a list of words. Unless `wait` is false, it then waits."""
        options = flags(
            no_wait=True,
            working_dir=working_dir,
            submission_id=submission_id,
            metadata_json=metadata,
            entrypoint_num_cpus=num_cpus,
            entrypoint_num_gpus=num_gpus,
            entrypoint_memory=None if memory is None else int(memory),
            entrypoint_resources=resources,
            entrypoint_label_selector=label_selector,
        )
        # It may hold secrets, and every user can read a command line.
        with tempfile.TemporaryFile() as file:
            file.write(to_yaml(runtime_env or {}).encode())
            file.seek(0)
            options += [f"--runtime-env=/dev/fd/{file.fileno()}", "--", shell_text(command)]
            run = Run(
                "job submit", self._source, options, descriptors=[file.fileno()], has_paths=True
            )
            job = Job.from_json(run.result())
        return self.wait(job, check=check, timeout=timeout) if wait else job

    def wait(self, job: Job | str, *, check: bool = True, timeout: float | None = None) -> Job:
        """Prints a job's output until it ends. Ctrl-C or the timeout leaves the job running."""
        run = Run("job logs", self._source, ["-f", "--", _id(job)], show_text)
        try:
            run.result(timeout=timeout)
        except TimedOutError:
            raise TimedOutError(f"job `{_id(job)}` has not ended after {timeout} s") from None
        except KeyboardInterrupt:
            view().last_words(f"interrupted; job `{_id(job)}` goes on")
            raise
        ended = self.status(job)
        if check and ended.status != "SUCCEEDED":
            how = "was stopped" if ended.status == "STOPPED" else f"failed: {ended.message}"
            error = JobError(f"job `{ended.id}` {how}".rstrip())
            error.job = ended
            raise error
        return ended

    def list(self) -> Table[Job]:
        """The oldest first."""
        return Table(map(Job.from_json, call("job list", self._source)))

    def status(self, job: Job | str) -> Job:
        return Job.from_json(call("job status", self._source, "--", _id(job)))

    def logs(self, job: Job | str) -> str:
        """Its output so far."""
        return str(call("job logs", self._source, "--", _id(job))["logs"])

    def stop(self, job: Job | str, *, wait: bool = True) -> Job:
        options = [*flags(no_wait=not wait), "--", _id(job)]
        return Job.from_json(call("job stop", self._source, *options))
