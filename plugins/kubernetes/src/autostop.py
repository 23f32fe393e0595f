"""Ends the cluster whose head it runs beside, once that is idle or too old.

Usage: autostop.py TOKEN_DIRECTORY. Its settings are beside it, and may change while it runs.
It needs only Python 3.9.
"""

from __future__ import annotations

import base64
import io
import json
import os
import re
import signal
import ssl
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO, Any

SHELLS = {"bash", "sh", "dash", "zsh", "fish", "tmux: client", "screen"}
JOB_KEYS = "submission_id job_id status error_type driver_exit_code start_time end_time".split()
MAX_JOBS = 100
MAX_REPLY_BYTES = 24 << 20
# A Secret holds 1 MiB.
MAX_STORED_BYTES = 1_000_000
# Of a JSON string. The two escapes of a surrogate pair stay together.
WHOLE_CHARACTERS = re.compile(r'^(?:[^"\\]+|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*')


def open_ray(path: str) -> Any:
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(os.environ["RAYLIFT_DASHBOARD"] + path, headers=headers)
    return urllib.request.urlopen(request, timeout=30)


def ask_ray(path: str) -> Any:
    with open_ray(path) as reply:
        return json.loads(reply.read(MAX_REPLY_BYTES))


def end_of_log(reply: IO[bytes], room: int) -> tuple[bytes, int]:
    """The end of the text in `{"logs": "..."}`, and its offset. The whole may not fit in memory."""
    text = io.TextIOWrapper(reply, encoding="utf-8")
    start = re.fullmatch(r'\s*{\s*"logs"\s*:\s*"(.*)', text.read(64), re.DOTALL)
    if not start:
        raise ValueError("the reply has no log")
    rest, end, size = start[1], b"", 0
    while True:
        more = text.read(1 << 16)
        whole = WHOLE_CHARACTERS.findall(rest + more)[0]
        rest = (rest + more)[len(whole) :]
        part = json.loads(f'"{whole}"').encode(errors="replace")
        size, end = size + len(part), end + part
        end = end[max(len(end) - room, 0) :]
        if rest.startswith('"'):
            end = end.decode(errors="ignore").encode()
            return end, size - len(end)
        if not more:
            raise ValueError("the log is cut off")


def ask_kubernetes(method: str, path: str, body: dict[str, Any]) -> None:
    login, host = Path(sys.argv[1]), os.environ["KUBERNETES_SERVICE_HOST"]
    host = f"[{host}]" if ":" in host else host
    url = f"https://{host}:{os.environ['KUBERNETES_SERVICE_PORT']}{path}"
    media = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {(login / 'token').read_text()}", "Content-Type": media}
    trust = ssl.create_default_context(cafile=login / "ca.crt")
    # Python 3.13 would refuse the CA certificates of many clusters.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    request = urllib.request.Request(url, json.dumps(body).encode(), headers, method=method)
    urllib.request.urlopen(request, timeout=30, context=trust).close()


def is_command(process: Path, quiet_seconds: float) -> bool:
    """A shell outlasts a closed laptop, so it counts only while its terminal is in use."""
    arguments = (process / "cmdline").read_bytes()
    name, fields = (process / "stat").read_text().split("(", 1)[1].rsplit(")", 1)
    if b"raylift-command:" in arguments:
        return True
    if fields.split()[4] == "0":
        return b"raylift-stream" in arguments
    return name not in SHELLS or time.time() - (process / "fd/0").stat().st_mtime < quiet_seconds


def has_commands(quiet_seconds: float) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if is_command(process, quiet_seconds):
                return True
        except OSError:
            continue
    return False


def has_actors() -> bool:
    """Such as Serve's replicas. Those that Ray's libraries leave behind hold no resources."""
    query = "detail=1&limit=1000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
    actors = ask_ray(f"/api/v0/actors?{query}")["data"]["result"]["result"]
    return any(
        actor.get("class_name", "").startswith("ServeReplica")
        or any(not name.startswith("node:") for name in actor.get("required_resources") or {})
        for actor in actors
    )


def store_jobs(path: str, reason: str, at_limit: bool) -> None:
    submitted = [job for job in ask_ray("/api/jobs/") if job.get("submission_id")]
    submitted.sort(key=lambda job: job.get("start_time") or 0, reverse=True)
    # A job's runtime environment may hold secrets.
    jobs = [
        {key: job.get(key) for key in JOB_KEYS}
        | {key: (job.get(key) or "")[:300] for key in ("entrypoint", "message")}
        for job in submitted[:MAX_JOBS]
    ]
    room, data = MAX_STORED_BYTES - len(json.dumps(jobs)), {}
    for number, job in enumerate(jobs):
        try:
            name = urllib.parse.quote(job["submission_id"], safe="")
            with open_ray(f"/api/jobs/{name}/logs") as reply:
                end, job["log_offset"] = end_of_log(reply, room)
        except (OSError, ValueError):
            # Its log has gone with its node.
            job["log_offset"] = MAX_REPLY_BYTES
            continue
        data[f"log-{number}"] = end
        room = max(room - len(end), 0)
    data["index"] = json.dumps({"reason": reason, "at_limit": at_limit, "jobs": jobs}).encode()
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    ask_kubernetes("PATCH", path, {"data": encoded})


def end(settings: dict[str, Any], reason: str, at_limit: bool) -> None:
    print(f"ending the cluster, since {reason}")
    try:
        if settings["jobs"]:
            store_jobs(settings["jobs"], reason, at_limit)
    except (OSError, ValueError) as error:
        if not at_limit:
            raise
        print(f"cannot store the jobs: {error}")
    if settings["action"] == "delete":
        return ask_kubernetes("DELETE", settings["cluster"], {"propagationPolicy": "Background"})
    note = {"annotations": {"raylift.dev/autostopped": reason}}
    ask_kubernetes("PATCH", settings["cluster"], {"metadata": note, "spec": {"suspend": True}})


class Watch:
    def __init__(self) -> None:
        self.started = self.last_work = time.monotonic()
        self.job_states: list[str] = []
        self.has_started = False

    def is_starting(self, settings: dict[str, Any]) -> bool:
        """`up` and `run` wait this long for the workers, before there can be any job."""
        if not self.has_started:
            nodes = ask_ray("/api/v0/nodes?limit=10000")["data"]["result"]["result"]
            alive = sum(node["state"] == "ALIVE" for node in nodes)
            is_late = time.monotonic() - self.started > settings["boot_timeout_s"]
            self.has_started = is_late or alive >= settings["least_nodes"]
        return not self.has_started

    def has_work(self, settings: dict[str, Any], pause: float) -> bool:
        """A job that came and went since the last check counts, and so does a silent Ray."""
        try:
            before, self.job_states = (
                self.job_states,
                sorted(job["status"] for job in ask_ray("/api/jobs/")),
            )
            is_busy = bool({"PENDING", "RUNNING"} & set(self.job_states))
            is_busy = self.is_starting(settings) or is_busy
            return is_busy or before != self.job_states or has_actors() or has_commands(pause + 10)
        except (OSError, ValueError, KeyError) as error:
            print(f"Ray does not answer, which counts as work: {error}")
            return True

    def check(self) -> float:
        """Returns the seconds until the next check."""
        settings = json.loads(Path(__file__).with_name("settings").read_text())
        idle, age = settings["idle_minutes"], settings["max_age_minutes"]
        pause: float = min([15.0, *(max(limit * 15, 0.2) for limit in (idle, age) if limit)])
        if idle is None or self.has_work(settings, pause):
            self.last_work = time.monotonic()
        if age is not None and time.monotonic() - self.started >= age * 60:
            end(settings, "it had reached its `max_age_minutes`", at_limit=True)
        elif idle is not None and time.monotonic() - self.last_work >= idle * 60:
            end(settings, f"it had no work for {idle:g} minutes", at_limit=False)
        else:
            return pause
        return 30.0


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # An image may set a proxy, which reaches neither the head nor the API server.
    os.environ["no_proxy"] = "*"
    watch = Watch()
    while True:
        try:
            time.sleep(watch.check())
        except Exception as error:
            print(f"trying again after an error: {error!r}")
            time.sleep(5)


if __name__ == "__main__":
    main()
