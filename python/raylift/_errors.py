"""One exception for each kind of error that the binary reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylift._results import Completed, Job
    from raylift._runs import Run


class Error(RuntimeError):
    """What failed and why. `hint` says what to try."""

    kind = "other"

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.diagnostics: Sequence[Mapping[str, Any]] = ()

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class UsageError(Error, ValueError):
    """The request is wrong or incomplete."""

    kind = "usage"


class InvalidConfigError(Error, ValueError):
    """The cluster file has errors, which `diagnostics` lists."""

    kind = "invalid_config"


class DeniedError(Error):
    """A platform or a grant refuses."""

    kind = "denied"


class NotFoundError(Error):
    """The cluster, or something that it needs, is not there."""

    kind = "not_found"


class QuotaError(Error):
    """The account's quota is used up."""

    kind = "quota"


class NoCapacityError(Error):
    """The platform has no such machine to give."""

    kind = "no_capacity"


class ThrottledError(Error):
    """The platform asks for fewer requests."""

    kind = "throttled"


class TransientError(Error):
    """No answer came, so the outcome is unknown."""

    kind = "transient"


class PluginError(Error):
    """A plugin crashed, passed a limit or broke its contract."""

    kind = "plugin"


class NodeFailedError(Error):
    """A node could not be set up or reached."""

    kind = "node_failed"


class TimedOutError(Error):
    """A time limit has passed."""

    kind = "timeout"


class ConflictError(Error):
    """Going on would harm something that the call did not allow it to harm."""

    kind = "conflict"


class LockLostError(Error):
    """The cluster's lock lapsed."""

    kind = "lock_lost"


class CancelledError(Error):
    """A signal or a refusal ended the command."""

    kind = "cancelled"


class LocalError(Error):
    """A fault of this computer."""

    kind = "local"


class VersionMismatchError(Error):
    """This process and the cluster differ in Ray or Python."""

    kind = "version_mismatch"


class CommandError(Error):
    """A command ran on the cluster, and failed."""

    kind = "command_failed"
    completed: Completed


class JobError(Error):
    """A job failed or was stopped."""

    kind = "job_failed"
    # None for a run that never submitted its job.
    job: Job | None
    run: Run | None = None


_BY_KIND = {kind.kind: kind for kind in Error.__subclasses__()} | {"interrupted": CancelledError}


def from_json(error: Mapping[str, Any], has_lines: bool = True) -> Error:
    """`has_lines` is false for a dict, whose lines the user has never seen."""
    message, hint = error["message"], error["hint"]
    diagnostics = error.get("diagnostics", ())
    if problems := [found for found in diagnostics if found["severity"] == "error"]:
        lines = [message.splitlines()[0] if has_lines else "the config is not valid"]
        for found in problems:
            place = f"line {found['line']}" if has_lines and found["line"] else found["path"]
            lines.append(f"  {place}: {found['message']}" if place else f"  {found['message']}")
            lines.extend([f"    hint: {found['hint']}"] if found["hint"] and problems[1:] else [])
        message, hint = "\n".join(lines), None if problems[1:] else hint
    exception = _BY_KIND.get(error["kind"], Error)(message, hint)
    exception.kind, exception.diagnostics = error["kind"], diagnostics
    return exception
