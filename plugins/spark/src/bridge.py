"""The bridge: it reports the executors' shape, and starts, lists and cancels worker tasks.

It runs in a Spark driver, under spark-submit or in the user's own session. It must never be in
`sys.modules` under an importable name: Spark would send its functions by name, not by value.
"""

import contextlib
import fcntl
import hmac
import io
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from http.server import BaseHTTPRequestHandler
from typing import Any

# An application of its own holds cores, so it ends after this long with no head.
UNCLAIMED_SECONDS = 120
# Spark kills a cancelled task within seconds, unless its executor is silent.
LEAVING_SECONDS = 30
# A cancelled task cannot say what became of its logs, so it first gets this long to end by itself.
COLLECTING_SECONDS = 15

# Spark warns of each task that it cancels, and a drained worker ends by itself within this time.
DRAINING_SECONDS = 4

Json = dict[str, Any]


def measure(role: str) -> Json:
    """This computer's size, with the variables by which `ray.util.spark` lets users correct it."""
    from importlib import metadata

    def told(name: str, find: Callable[[], int]) -> int:
        value = os.environ.get(f"RAY_ON_SPARK_{name}")
        if value is not None and not value.strip().isdigit():
            raise ValueError(f"RAY_ON_SPARK_{name} must be a whole number, not {value!r}")
        return find() if value is None else int(value)

    def gpus() -> int:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            return len(subprocess.check_output(query, timeout=60).strip().splitlines())
        return 0

    def memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def shared() -> int:
        return shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else memory()

    ray = None
    with contextlib.suppress(metadata.PackageNotFoundError):
        ray = metadata.version("ray")
    return {
        "host": socket.gethostname(),
        "python": sys.executable,
        "ray": ray,
        "cpus": told("WORKER_CPU_CORES", lambda: os.cpu_count() or 1),
        "gpus": told("WORKER_GPU_NUM", gpus),
        "gpus_told": "RAY_ON_SPARK_WORKER_GPU_NUM" in os.environ,
        "memory": told(f"{role}_PHYSICAL_MEMORY_BYTES", memory),
        "shared_memory": told(f"{role}_SHARED_MEMORY_BYTES", shared),
        "slow_storage": bool(os.environ.get("RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE")),
    }


def run_worker(order: Json, _: object) -> str:
    """The task. It returns why the worker has ended, since an exception would be tried again."""
    from pyspark import TaskContext

    context = TaskContext.get()
    if context.attemptNumber():
        return "its executor was lost"
    own = context.resources().get("gpu") if order["gpus"] else None
    if order["gpus"] and not own:
        return "Spark gave its task no GPU"
    gpus = [address.strip() for address in own.addresses] if own else []
    # Spark then numbers the GPUs that the executor sees.
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if seen != [""] and all(gpu.isdigit() and int(gpu) < len(seen) for gpu in gpus):
        gpus = [seen[int(gpu)].strip() for gpu in gpus]
    env = {**os.environ, **order["env"], "CUDA_VISIBLE_DEVICES": ",".join(gpus)}

    home = os.path.join(order["directory"], ".raylift")
    try:
        os.makedirs(order["directory"], mode=0o700)
        os.mkdir(home)
        for name, text in order["files"].items():
            with open(os.path.join(home, name), "w", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        return f"cannot make its directory on `{socket.gethostname()}`: {error}"

    def run(command: str) -> tuple[str, int]:
        # Spark ends a task with SIGKILL. The keeper then sees its input close, and cleans up.
        with subprocess.Popen(
            [sys.executable, os.path.join(home, "node.py"), command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            start_new_session=True,
        ) as process:
            assert process.stdout
            return process.stdout.read().decode(errors="replace").strip(), process.wait()

    words, status = run("keep")
    # The task holds its slot until Ray has gone, so Spark's limit is never passed.
    return f"{run('clean')[0]}\nits keeper was killed".strip() if status < 0 else words


def explain(error: BaseException) -> str:
    """Its words, without stack traces."""
    lines = str(getattr(error, "java_exception", error)).splitlines()
    words = [line for line in lines if line.strip() and not line[0].isspace()]
    return "\n".join(line[:500] for line in words[:6]) or repr(error)


def again(call: Callable[[], Any]) -> Any:
    """Repeats a call whose connection was cut. On Ctrl-C, Py4J cuts those of all threads."""
    from py4j.protocol import Py4JError, Py4JJavaError

    failures = 0
    while True:
        start = time.monotonic()
        try:
            return call()
        except Py4JError as error:
            failures = failures + 1 if time.monotonic() < start + 1 else 0
            if isinstance(error, Py4JJavaError) or failures == 5:
                raise
        time.sleep(0.1)


def collect(job: Any) -> Any:
    """Its one result. `RDD.collect` would submit the job once more after a cut connection."""
    from py4j.protocol import Py4JJavaError

    future = job._jrdd.collectAsync()
    try:
        batch = again(lambda: future.get()[0])
    except Py4JJavaError as error:
        raise RuntimeError(str(error.java_exception.getCause() or error.java_exception)) from None
    framed = io.BytesIO(len(batch).to_bytes(4, "big") + batch)
    return next(iter(job._jrdd_deserializer.load_stream(framed)))


def items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


class Worker:
    def __init__(self, request: Json) -> None:
        self.id, self.name, self.tags = request["id"], request["name"], request["tags"]
        self.group = f"raylift-{self.id}"
        self.since = time.monotonic()
        self.host: str | None = None
        self.stage: int | None = None
        self.ended: str | None = None
        self.left: float | None = None
        self.has_job = True
        self.collects_logs, self.directory = (
            request.get("collects_logs"),
            request["order"]["directory"],
        )

    def is_collecting(self) -> bool:
        in_time = self.left is not None and time.monotonic() < self.left + COLLECTING_SECONDS
        return bool(self.collects_logs and self.has_job and self.host and in_time)

    def may_end_by_itself(self) -> bool:
        in_time = self.left is not None and time.monotonic() < self.left + DRAINING_SECONDS
        return self.is_collecting() or bool(self.has_job and self.host and in_time)


class Bridge:
    def __init__(
        self,
        context: Any,
        home: str,
        env: Mapping[str, str] | None = None,
        on_job: Callable[[str], object] | None = None,
    ) -> None:
        """`env` is for the workers, and `on_job` is told of each job group."""
        self._context, self._scala = context, context._jsc.sc()
        self._home, self._env, self._on_job = home, dict(env or {}), on_job
        self._workers: dict[str, Worker] = {}
        self._uncollected: dict[str, str] = {}
        self._profiles: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()
        self._probe: Json = {}
        self._started = self._wanted = time.monotonic()
        self._closing = threading.Event()
        self._probe_group = f"raylift-shape-{os.urandom(4).hex()}"

        self._api = open(os.path.join(home, "api.json"))
        api = json.load(self._api)
        self._server = Server(("127.0.0.1", api["port"]), Handler)
        self._server.answer, self._server.token = self._answer, api["token"]
        threading.Thread(target=self._measure, daemon=True).start()
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        # The host and the head take this lock for a sign of life, so no fork may keep it.
        fcntl.flock(self._api, fcntl.LOCK_EX)
        os.register_at_fork(after_in_child=self._api.close)
        # PySpark calls this on each Ctrl-C.
        context.cancelAllJobs = self._cancel_other_jobs

    def _cancel_other_jobs(self) -> None:
        def cancel() -> None:
            tracker = self._context.statusTracker()
            active = set(tracker.getActiveJobsIds())
            for worker in list(self._workers.values()):
                active -= set(tracker.getJobIdsForGroup(worker.group))
            for job in active:
                self._scala.cancelJob(job)

        # The interrupted thread may be in the middle of a call on its own connection to Java.
        thread = threading.Thread(target=cancel, daemon=True)
        thread.start()
        thread.join()

    def _measure(self) -> None:
        try:
            driver = measure("DRIVER")
            driver["ip"] = socket.gethostbyname(self._context.getConf().get("spark.driver.host"))
            self._context.setJobGroup(self._probe_group, "The size of an executor, for Ray")
            [worker] = self._context.parallelize(["WORKER"], 1).map(measure).collect()
            self._probe = {"driver": driver, "worker": worker}
        except Exception as error:
            self._probe = {"error": explain(error)}

    def _shape(self, _: Json) -> Json:
        self._wanted = time.monotonic()
        shape = {**self._probe, "age_s": self._wanted - self._started}
        if "worker" not in shape:
            return shape

        def executor(summary: Any) -> Json:
            gpus = summary.resources().get("gpu")
            return {
                "cpus": summary.totalCores(),
                "gpus": len(gpus.get().addresses()) if gpus.isDefined() else 0,
                "age_s": time.time() - summary.addTime().getTime() / 1000,
            }

        conf = self._context.getConf()
        executors = map(executor, items(self._scala.statusStore().executorList(True)))
        return shape | {
            "master": self._context.master,
            "version": self._context.version,
            "databricks": os.environ.get("DATABRICKS_RUNTIME_VERSION"),
            "dynamic": conf.get("spark.dynamicAllocation.enabled", "").lower() == "true",
            "speculates": conf.get("spark.speculation", "").lower() == "true"
            and conf.contains("spark.speculation.task.duration.threshold"),
            "task_cpus": float(conf.get("spark.task.cpus", "1")),
            "task_gpus": float(conf.get("spark.task.resource.gpu.amount", "0")),
            "executor_memory": self._scala.executorMemory() << 20,
            "executors": [found for found in executors if found["cpus"]],
        }

    def _profile(self, cpus: int, gpus: int) -> Any:
        """One for each size, since dynamic allocation starts executors for each profile."""
        from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

        with self._lock:
            if (cpus, gpus) not in self._profiles:
                wanted = TaskResourceRequests().cpus(cpus)
                wanted = wanted.resource("gpu", gpus) if gpus else wanted
                self._profiles[cpus, gpus] = ResourceProfileBuilder().require(wanted).build
            return self._profiles[cpus, gpus]

    def _run(self, worker: Worker, request: Json) -> None:
        try:
            order = request["order"] | {"env": self._env | request["order"]["env"]}
            self._context.setJobGroup(worker.group, f"Ray worker {worker.name}")
            job = self._context.parallelize([0], 1).map(partial(run_worker, order))
            if request["profile"]:
                job = job.withResources(self._profile(*request["profile"]))
            if self._on_job:
                self._on_job(worker.group)
            ended = collect(job)
            if ended.startswith("cannot collect"):
                self._uncollected[worker.id], _, ended = ended.partition("\n")
        except Exception as error:
            ended = explain(error)
        worker.ended, worker.has_job = worker.ended or ended or "it has ended", False

    def _start(self, body: Json) -> list[str]:
        ids = []
        for request in body["workers"]:
            same = [worker for worker in self._workers.values() if worker.name == request["name"]]
            worker = same[0] if same else Worker(request)
            if not same:
                self._workers[worker.id] = worker
                threading.Thread(target=self._run, args=(worker, request), daemon=True).start()
            ids.append(worker.id)
        return ids

    def _follow(self, worker: Worker) -> bool:
        """Reads what Spark knows of its task, and says whether that holds a slot."""
        if worker.stage is None:
            tracker = self._context.statusTracker()
            for job in filter(
                None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(worker.group))
            ):
                worker.stage = job.stageIds[0]
        stage = self._context.statusTracker().getStageInfo(worker.stage or 0)
        if worker.stage is None or stage is None:
            return False
        tasks = items(self._scala.statusStore().taskList(worker.stage, 0, 100))
        for first in (task for task in tasks if task.attempt() == 0):
            if worker.host is None:
                worker.host, worker.since = first.host(), time.monotonic()
            if first.errorMessage().isDefined():
                worker.ended = explain(Exception(first.errorMessage().get()))
        return any(task.status() == "RUNNING" for task in tasks)

    def _list(self, _: Json) -> list[Json]:
        now = time.monotonic()
        for worker in list(self._workers.values()):
            holds_slot = self._follow(worker)
            if worker.left is None or worker.may_end_by_itself():
                continue
            if worker.has_job:
                if worker.collects_logs and worker.host:
                    self._uncollected[worker.id] = (
                        "did not say whether it collected its logs; if it could not, they are in "
                        f"`{worker.directory}-uncollected` on `{worker.host}`"
                    )
                # Again each time, since a job that was not yet submitted cannot be cancelled.
                self._context.cancelJobGroup(worker.group)
            elif not holds_slot or now > worker.left + LEAVING_SECONDS:
                del self._workers[worker.id]
        return [
            {
                "id": worker.id,
                "tags": worker.tags,
                "host": worker.host,
                "age_s": now - worker.since,
                "ended": worker.ended,
                "leaving": worker.left is not None,
            }
            for worker in self._workers.values()
        ]

    def _tag(self, body: Json) -> bool:
        worker = self._workers.get(body["id"])
        if worker:
            worker.tags = worker.tags | body["tags"]
        return worker is not None

    def _cancel(self, body: Json) -> Json:
        workers = list(filter(None, map(self._workers.get, body["ids"])))
        for worker in workers:
            worker.left = worker.left or time.monotonic()
        collecting = any(worker.is_collecting() for worker in workers)
        self._list(body)
        return {"collecting": collecting, "uncollected": dict(self._uncollected)}

    def _answer(self, route: str, body: Json) -> object:
        routes: dict[str, Callable[[Json], object]] = {
            "GET /shape": self._shape,
            "GET /workers": self._list,
            "POST /workers": self._start,
            "POST /tags": self._tag,
            "POST /cancel": self._cancel,
        }
        with self._lock:
            return routes[route](body)

    def _is_unclaimed(self) -> bool:
        with open(os.path.join(self._home, "head.lock"), "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._wanted = time.monotonic()
        return time.monotonic() > self._wanted + UNCLAIMED_SECONDS

    def serve(self, *, is_own_application: bool = False) -> str:
        """Returns once the bridge is of no more use, with its jobs cancelled, and says why."""
        try:
            while not self._closing.wait(0.5):
                if again(lambda: self._scala.isStopped()):
                    return "Spark has stopped the application"
                if not os.path.isdir(self._home):
                    return "its cluster was removed"
                if is_own_application and self._is_unclaimed():
                    return f"no head has used the application for {UNCLAIMED_SECONDS} s"
            return "it was closed"
        except Exception as error:
            return f"Spark's driver does not answer: {explain(error)}"
        finally:
            vars(self._context).pop("cancelAllJobs", None)
            self._api.close()
            self._server.shutdown()
            self._server.server_close()
            with contextlib.suppress(Exception):
                groups = [each.group for each in self._workers.values() if each.has_job]
                for group in groups if self._probe else [self._probe_group]:
                    self._context.cancelJobGroup(group)

    def close(self) -> None:
        self._closing.set()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    answer: Callable[[str, Json], object]
    token: str

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A caller that has left is no news for the user's notebook."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120
    server: Server

    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, f"Bearer {self.server.token}".encode()):
            return self.send_error(401)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, reply = 200, json.dumps(self.server.answer(f"{self.command} {self.path}", body))
        except Exception as error:
            status, reply = 500, explain(error)
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply.encode())))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


def main() -> None:
    home = os.path.dirname(os.path.abspath(__file__))
    try:
        from pyspark import SparkConf, SparkContext

        # These hold secrets, which must not stand in a command line.
        hidden = [
            os.environ.pop(name) for name in list(os.environ) if name.startswith("RAYLIFT_CONF_")
        ]
        SparkContext._ensure_initialized()
        conf = SparkConf().setAll([pair.split("=", 1) for pair in hidden])
        # Its only tasks are workers, of which Spark must make no second copy.
        context = SparkContext(conf=conf.set("spark.speculation", "false"))
        words = Bridge(context, home).serve(is_own_application=True)
    except Exception as error:
        words = explain(error)
    with open(os.path.join(home, "last-words"), "w") as file:
        print(words, file=file)


if __name__ == "__main__":
    main()
