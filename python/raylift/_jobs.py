"""Ray jobs, with no Ray needed on this computer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raylift._commands import Command, shell_text
from raylift._errors import Error, JobError, TimedOutError, UsageError
from raylift._process import Run, call, show_text
from raylift._progress import view
from raylift._results import Copied, Job, Table
from raylift._source import Source, flags, to_yaml


def _id(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job


def _or_latest(job: Job | str | None) -> list[str]:
    return [] if job is None else ["--", _id(job)]


class Jobs:
    """The jobs of a cluster. Each method takes a job or its id, and some default to the latest."""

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
        sync: bool = False,
        download: Sequence[str] | str = (),
        share_directory: bool = False,
        wait: bool = True,
        check: bool = True,
        timeout: float | None = None,
    ) -> Job:
        """Submits a shell command, or a list of words. Unless `wait` is false, it then waits.

        `sync` first copies the mounts. `download` names what to fetch into `working_dir`.
        """
        paths = [download] if isinstance(download, str) else list(download)
        if paths and not wait:
            raise UsageError("`download` needs `wait`", "call `jobs.download()` later")
        if paths and share_directory:
            raise UsageError(
                "`download` cannot be used with `share_directory`",
                "a shared directory also holds the files of other jobs",
            )
        options = flags(
            sync=sync,
            share_directory=share_directory,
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
        if not wait:
            return job
        to = working_dir if working_dir and os.path.isdir(working_dir) else "."
        try:
            ended = self.wait(job, check=check, timeout=timeout)
        except JobError:
            # What a failed job has written may show why it failed.
            with suppress(Error):
                if paths:
                    self.download(job, paths, to=to)
            raise
        if paths:
            self.download(job, paths, to=to)
        return ended

    def download(
        self,
        job: Job | str | None = None,
        paths: Sequence[str] | str = (),
        *,
        to: str | os.PathLike[str] = ".",
        overwrite: bool = False,
    ) -> Copied:
        """Fetches what a job has written in its working directory, from every node."""
        chosen = [f"--path={path}" for path in ([paths] if isinstance(paths, str) else paths)]
        options = [*chosen, *flags(to=os.path.abspath(to), overwrite=overwrite), *_or_latest(job)]
        return Copied.from_json(call("job download", self._source, *options))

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

    def status(self, job: Job | str | None = None) -> Job:
        return Job.from_json(call("job status", self._source, *_or_latest(job)))

    def logs(self, job: Job | str | None = None) -> str:
        """Its output so far."""
        return str(call("job logs", self._source, *_or_latest(job))["logs"])

    def stop(self, job: Job | str, *, wait: bool = True) -> Job:
        options = [*flags(no_wait=not wait), "--", _id(job)]
        return Job.from_json(call("job stop", self._source, *options))
