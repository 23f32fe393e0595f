"""Nodes of a managed platform: real Ray, or a dashboard that only lists them."""

import itertools
import os
import signal
import socket
import subprocess
import tempfile
import threading
import uuid

from steering import Handler, Server

GCS_PORTS = itertools.count(6400)
WORKER_PORTS = itertools.count(20000, 100)


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


class RealNode:
    """A head where `head` is None. It listens at `ip`, with the dashboard on `port`."""

    def __init__(self, head, ip, port, flags=(), variables=()):
        self.ip, self.dashboard, self.head = ip, (ip, port), head
        first = next(WORKER_PORTS)
        words = ["ray", "start", "--block", "--disable-usage-stats", "--node-ip-address", ip]
        words += [f"--min-worker-port={first}", f"--max-worker-port={first + 99}", "--num-cpus=1"]
        words += [
            "--object-store-memory=80000000",
            f"--dashboard-agent-listen-port={first - 10000}",
        ]
        if head:
            words += [f"--address={head.ip}:{head.gcs}"]
        else:
            self.gcs = next(GCS_PORTS)
            words += ["--head", f"--port={self.gcs}", "--temp-dir", tempfile.mkdtemp(prefix="r")]
            words += [f"--dashboard-host={ip}", f"--dashboard-port={port}"]
        # With gRPC's fork handlers, Ray's server for a client now and then dies as it is forked.
        variables = {**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0", **dict(variables)}
        log = open(f"/tmp/node-{first}.log", "w")
        self.process = subprocess.Popen(
            [*words, *flags],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def is_ready(self):
        return bool(self.head) or listens(self.dashboard)

    def end(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class FakeNode:
    """The same from outside, for tests that run no job."""

    def __init__(self, head, ip, port, flags=(), variables=()):
        self.ip, self.dashboard, self.head, self.jobs = ip, (ip, port), head, []
        self.token = dict(variables).get("RAY_AUTH_TOKEN")
        self.listed = {"node_id": uuid.uuid4().hex, "node_ip": ip, "is_head_node": not head}
        self.listed["state"] = "ALIVE"
        self.nodes = head.nodes if head else []
        self.nodes.append(self.listed)
        if not head:
            self.server = Server(self.dashboard, FakeDashboard)
            self.server.node = self
            threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def is_ready(self):
        return True

    def end(self):
        self.nodes.remove(self.listed)
        if not self.head:
            self.server.shutdown()
            self.server.server_close()


class FakeDashboard(Handler):
    def serve(self):
        node, self.close_connection = self.server.node, True
        given = self.headers["X-Ray-Authorization"] or self.headers["Authorization"]
        if node.token and given != f"Bearer {node.token}":
            self.reply(401, "Unauthorized: Missing authentication token")
        elif self.path.startswith("/api/v0/nodes?"):
            self.reply(200, {"data": {"result": {"result": node.nodes}}})
        elif self.path.startswith("/api/v0/actors?"):
            self.reply(200, {"data": {"result": {"result": []}}})
        elif self.path == "/api/version":
            self.reply(200, {"version": "4", "ray_version": "2.61.0", "ray_commit": "0"})
        elif self.path == "/api/jobs/":
            self.reply(200, node.jobs)
        else:
            self.reply(404, self.path)
