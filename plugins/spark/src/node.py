"""One Ray node that shares its computer.

`keep` sees it to its end, `clean` ends it if the keeper was killed, and `ray` is its `ray`.
It needs only Ray. What it is to do is in `node.json`, beside it.
"""

import contextlib
import fcntl
import importlib.util
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parent
NODE = json.loads((HOME / "node.json").read_text(encoding="utf-8"))
MARK = "RAY_CLOUD_INSTANCE_ID"
# `ray.util.spark` takes it too, so the two keep each other out.
GLOBAL_LOCK = "/tmp/ray_on_spark_global_cluster.lock"
GLOBAL_TAKEN = 75
SIZE_FLAGS = {
    "CPU": "num-cpus",
    "GPU": "num-gpus",
    "memory": "memory",
    "object_store_memory": "object-store-memory",
}
TICK = 0.1
GRACE_SECONDS = 1


def temp_dir() -> Path:
    """A plain `ray.init()` looks only in Ray's default one."""
    if not NODE["global"]:
        return Path(NODE["directory"])
    on_linux = os.environ.get("TMPDIR") if sys.platform == "linux" else None
    return Path(os.environ.get("RAY_TMPDIR") or on_linux or "/tmp", "ray")


def option(key: str, value: object, switches: list[str]) -> list[str]:
    flag = "--" + key.replace("_", "-")
    if value is None or (flag in switches and isinstance(value, bool)):
        return [] if value is False else [flag]
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]


def configure(params: Any, head: bool) -> None:
    """Ray's start hook. Zero lets the system choose a port, so no node waits for another."""
    if not {"min_worker_port", "max_worker_port"} & NODE["options"].keys():
        params.min_worker_port = params.max_worker_port = 0
    params.dashboard_agent_listen_port = 0
    params.temp_dir = str(temp_dir())
    if not head:
        # Shorter than Ray's own paths, which may not fit.
        params.raylet_socket_name = str(temp_dir() / "raylet")
        params.plasma_store_socket_name = str(temp_dir() / "plasma")
    if params.ray_client_server_port:
        params.ray_client_server_port = NODE["client_port"]
    del os.environ["RAY_START_HOOK"]
    if theirs := os.environ.pop("RAYLIFT_START_HOOK"):
        os.environ["RAY_START_HOOK"] = theirs
        module, _, name = theirs.rpartition(".")
        getattr(importlib.import_module(module), name)(params, head)


def ray(words: list[str]) -> None:
    if words[:1] == ["stop"]:
        return print("`ray stop` is skipped: it would end every Ray on this computer")
    from ray.scripts import scripts

    starts = words[:1] == ["start"]
    if starts:
        # These would beat the flags, and are as typed where the flags are within the limits.
        typed = json.loads(os.environ.get("RAY_OVERRIDE_RESOURCES", "{}"))
        custom = {name: amount for name, amount in typed.items() if name not in SIZE_FLAGS}
        os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps(custom)
        os.environ["RAYLIFT_START_HOOK"] = os.environ.get("RAY_START_HOOK", "")
        os.environ["RAY_START_HOOK"] = "__main__.configure"
        # The dashboard leaves a directory for its sockets there, whose paths must be short.
        if NODE["bridge"] and not NODE["global"] and len(NODE["directory"].encode()) <= 60:
            os.environ["TMPDIR"] = NODE["directory"]
        size = json.loads(os.environ["RAYLIFT_SIZE"])
        own = [f"--{flag}={size[name]}" for name, flag in SIZE_FLAGS.items()]
        # A worker gets it from the hook, since older Rays ignore the flag there.
        own += [f"--temp-dir={temp_dir()}"] if NODE["bridge"] else []
        switches = [flag for found in scripts.start.params if found.is_flag for flag in found.opts]
        options = [option(key, value, switches) for key, value in NODE["options"].items()]
        given = [word for words in options for word in words]
        words = ["start", *own, *words[1:], *given]
    sys.argv = ["ray", *words]
    try:
        scripts.main()
    finally:
        if starts:
            started = {
                "session": os.path.realpath(temp_dir() / "session_latest"),
                "gcs": [os.environ.get("RAY_HEAD_IP"), os.environ.get("RAY_GCS_PORT")],
            }
            (HOME / "started.json").write_text(json.dumps(started))


def started() -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads((HOME / "started.json").read_text()))
    return {}


def processes() -> list[Any]:
    """Those that the node's commands have started, however they detached."""
    # Ray carries a psutil, and importing all of Ray would take a second.
    package = importlib.util.find_spec("ray")
    if "psutil" not in sys.modules and package and package.origin:
        sys.path.append(os.path.join(os.path.dirname(package.origin), "thirdparty_files"))
    import psutil

    everyone = {found.pid: found for found in psutil.process_iter(["ppid", "environ", "status"])}

    def is_own(found: Any) -> bool:
        for _ in everyone:
            if (found.info["environ"] or {}).get(MARK) == NODE["id"]:
                return True
            if not (found := everyone.get(found.info["ppid"])):
                break
        return False

    return [each for each in everyone.values() if each.info["status"] != "zombie" and is_own(each)]


def is_alive(process: Any, name: str | None = None) -> bool:
    with contextlib.suppress(Exception):
        is_named = name in (None, process.name())
        return bool(is_named and process.is_running() and process.status() != "zombie")
    return False


def end_processes() -> None:
    # More than once, since one may fork as it ends.
    for number in [signal.SIGTERM, *[signal.SIGKILL] * 5]:
        left, deadline = processes(), time.monotonic() + GRACE_SECONDS
        if not left:
            return
        for process in left:
            with contextlib.suppress(Exception):
                process.send_signal(number)
        while any(map(is_alive, left)) and time.monotonic() < deadline:
            time.sleep(0.02)


def say(words: str) -> None:
    # Whoever listened may have been killed.
    with contextlib.suppress(BrokenPipeError):
        print(words, flush=True)


def keep_logs(logs: Path) -> tuple[Path, bool]:
    """Moves them out of the directory that is about to go. It gives their place, and if it did."""
    kept = Path(f"{NODE['directory']}-uncollected")
    try:
        kept.mkdir(mode=0o700)
        shutil.move(logs, kept)
    except OSError:
        return logs, False
    return kept / "logs", True


def clean_up() -> None:
    end_processes()
    # `ray start` may have been ended before it could say. A global directory has others' sessions.
    unsaid = temp_dir() / ("no session" if NODE["global"] else "session_latest")
    session = Path(started().get("session") or unsaid).resolve()
    if NODE["logs"] and (session / "logs").is_dir():
        target = Path(NODE["logs"], socket.gethostname(), NODE["id"])
        try:
            shutil.copytree(session / "logs", target, symlinks=True, dirs_exist_ok=True)
        except OSError as error:
            kept, is_moved = keep_logs(session / "logs")
            where = f"they are in `{kept}` on `{socket.gethostname()}`"
            say(f"cannot collect its logs to `{target}`, so {where}: {str(error)[:300]}")
            if not is_moved:
                return
    if not NODE["global"]:
        return shutil.rmtree(temp_dir(), ignore_errors=True)
    # Other Rays use this directory too.
    if session.name.startswith("session_"):
        if (temp_dir() / "session_latest").resolve() == session:
            (temp_dir() / "session_latest").unlink(missing_ok=True)
        (temp_dir() / "ray_current_cluster").unlink(missing_ok=True)
        shutil.rmtree(session, ignore_errors=True)


def is_locked(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def share_token() -> None:
    """Gives the head the user's own token for Ray, which is made as `ray up` makes it."""
    own, heads = Path.home() / ".ray/auth_token", HOME / "../.ray/auth_token"
    token = os.environ.get("RAYLIFT_RAY_TOKEN")
    if not token:
        own.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            with open(os.open(own, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
    heads.parent.mkdir(exist_ok=True)
    heads.touch(0o600)
    heads.write_text((token or own.read_text()).strip())


def keep_head(is_told_to_end: Callable[[], bool]) -> str:
    """The host runs the head's commands. It lasts until it is removed or its driver ends."""
    bridge = Path(NODE["bridge"])
    with open(bridge / "api.json") as driver, open(bridge / "head.lock", "a") as claim:
        fcntl.flock(claim, fcntl.LOCK_SH)
        temp_dir().mkdir(mode=0o777 if NODE["global"] else 0o700, parents=True, exist_ok=True)
        if NODE["shares_token"]:
            share_token()
        print("ready", flush=True)
        while is_locked(driver, fcntl.LOCK_SH):
            if is_told_to_end() or json.loads((HOME / "../../note").read_bytes())["leaving"]:
                return "it was removed"
            time.sleep(TICK)
    return "its Spark driver has ended"


def meet(address: list[str]) -> socket.socket | None:
    """A connection to the head. Ray's own check takes a minute to miss it."""
    try:
        return socket.create_connection((address[0], int(address[1])), timeout=5)
    except TimeoutError:
        return None


def without_secrets(text: str) -> str:
    """The boot script's second line lists those that its commands hold."""
    _, is_listed, listed = (HOME / "boot.sh").read_text().split("\n")[1].partition("# secrets: ")
    for secret in sorted(filter(None, json.loads(listed) if is_listed else []), key=len)[::-1]:
        text = text.replace(secret, "***")
    return text


def keep_worker(is_told_to_end: Callable[[], bool]) -> str:
    """It runs the worker's commands, and lasts as long as its task, its raylet and its head."""
    (HOME / "bin").mkdir()
    python = shlex.quote(sys.executable)
    own = f"{python} {shlex.quote(str(HOME / 'node.py'))} ray"
    for name, line in {"python": python, "python3": python, "ray": own}.items():
        (HOME / "bin" / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (HOME / "bin" / name).chmod(0o700)
    env = {**os.environ, MARK: NODE["id"], "PATH": f"{HOME}/bin:{os.environ.get('PATH', '')}"}
    for name in ["RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"]:
        env.pop(name, None)
    with open(HOME / "boot.log", "wb") as log:
        command = ["bash", str(HOME / "boot.sh")]
        boot = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)

    def is_cancelled() -> bool:
        return bool(select.select([sys.stdin], [], [], TICK)[0]) or is_told_to_end()

    while boot.poll() is None:
        if is_cancelled():
            return "its task was cancelled"
    printed = without_secrets((HOME / "boot.log").read_text(errors="replace"))
    (HOME / "boot.sh").unlink()
    if boot.returncode:
        lines = printed.splitlines()
        tail = "".join(f"\n  {line[:300]}" for line in [*filter(str.strip, lines)][-12:])
        return (
            f"its commands exited with status {boot.returncode} on `{socket.gethostname()}`{tail}"
        )

    with contextlib.suppress(OSError, KeyError):
        # Ray's dashboard passes on the files there, and `raylift logs` asks it.
        Path(started()["session"], "logs/raylift-setup.log").write_text(printed)

    gcs, head = started().get("gcs"), None
    raylets = [process for process in processes() if gcs and is_alive(process, "raylet")]
    while not is_cancelled():
        if not gcs:
            continue
        if not any(map(is_alive, raylets)):
            return "its raylet has exited"
        try:
            # The head closes a silent connection after two minutes.
            if head and select.select([head], [], [], 0)[0] and not head.recv(4096):
                head = None
            head = head or meet(gcs)
        except ConnectionRefusedError:
            return "its head has ended"
        except OSError:
            head = None
    return "its task was cancelled"


def keep() -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    if NODE["global"]:
        # Another user's file can be opened, but not created, in a sticky directory.
        flags = os.O_RDONLY | (0 if os.path.exists(GLOBAL_LOCK) else os.O_CREAT)
        if is_locked(os.open(GLOBAL_LOCK, flags, 0o666), fcntl.LOCK_EX):
            sys.exit(GLOBAL_TAKEN)
    try:
        words = (keep_head if NODE["bridge"] else keep_worker)(lambda: bool(signals))
    except OSError as error:
        words = str(error)
    finally:
        clean_up()
    say(words)


if __name__ == "__main__":
    if sys.argv[1] == "ray":
        ray(sys.argv[2:])
    else:
        {"keep": keep, "clean": clean_up}[sys.argv[1]]()
