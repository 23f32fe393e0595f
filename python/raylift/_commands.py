"""Commands and copies, which `Cluster` and `sdk` share."""

import os
import shlex
import warnings
from collections.abc import Sequence

from raylift._errors import CommandError, Error, UsageError
from raylift._process import Listener, Run
from raylift._results import Completed, Copied
from raylift._source import Source

Command = str | Sequence[str]
Path = str | os.PathLike[str]


def shell_text(command: Command) -> str:
    if isinstance(command, bytes):
        raise UsageError("a command is text or a list of words, not bytes")
    return command if isinstance(command, str) else shlex.join(map(str, command))


def execute(
    source: Source,
    command: Command,
    options: list[str],
    listener: Listener | None,
    check: bool,
    timeout: float | None = None,
) -> Completed:
    run = Run("exec", source, [*options, "--", shell_text(command)], listener)
    completed = Completed.from_json(run.result(timeout=timeout))
    for failed in (node for node in completed.nodes if check and node.status):
        # The command itself is left out, since it may hold a secret.
        headline = f"the command exited with status {failed.status} on `{failed.node}`"
        last = (failed.stderr or failed.stdout).splitlines()[-10:]
        error = CommandError("\n  ".join([headline, *last]))
        error.completed = completed
        raise error
    if run.process.returncode != completed.status:
        raise Error("the command has run, but the cluster could not be removed")
    return completed


def copy(
    source: Source, origin: Path | None, target: Path | None, down: bool, options: list[str]
) -> Copied:
    if (origin is None) != (target is None):
        raise UsageError("give both a source and a target, or neither")
    paths = [os.fspath(path) for path in (origin, target) if path is not None]
    command = "rsync-down" if down else "rsync-up"
    document = Run(command, source, [*options, "--", *paths], has_paths=bool(paths)).result()
    result = Copied.from_json(document)
    if result.skipped:
        names = ", ".join(map(repr, result.skipped[:5]))
        message = f"local changes were kept in {len(result.skipped)} of the files, such as {names}"
        warnings.warn(message, stacklevel=3)
    return result
