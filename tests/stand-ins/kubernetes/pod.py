"""A running pod: its Ray, its variables and its home. No container is made.

Mounts are directories elsewhere, whose paths replace those in commands and variables.
"""

import base64
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from rays import FakeNode, RealNode

IN_API_SERVER = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}


class Pod:
    def __init__(self, server, pod, ip):
        """Raises `Refused` or `KeyError` while something that it mounts is missing."""
        self.server, self.spec, self.ip, self.meta = server, pod["spec"], ip, pod["metadata"]
        self.root, self.enter, self.others, self.crash = Path(tempfile.mkdtemp()), [], [], None
        (self.root / "home").mkdir()
        self.mount()
        self.variables = self.variables_of(self.spec["containers"][0])

    def here(self, text):
        return text.replace("/etc/ray", f"{self.root}/ray").replace("//localhost", f"//{self.ip}")

    def read(self, plural, name):
        data = self.server.call("GET", plural, self.meta["namespace"], f"/{name}")["data"]
        decode = (lambda text: base64.b64decode(text).decode()) if plural == "secrets" else str
        return {key: decode(text) for key, text in data.items()}

    def variables_of(self, container):
        def value(variable):
            source = variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                return self.read("secrets", reference["name"])[reference["key"]]
            return self.ip if source else self.here(variable.get("value", ""))

        own = {variable["name"]: value(variable) for variable in container.get("env", [])}
        home = str(self.root / "home")
        return {"PATH": os.environ["PATH"], "HOME": home, "TERM": "xterm", **IN_API_SERVER, **own}

    def mount(self):
        """Only raylift's own volumes. Called again, it updates them as the kubelet does."""
        containers = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        for mount in (one for container in containers for one in container.get("volumeMounts", [])):
            if not mount["mountPath"].startswith("/etc/ray"):
                continue
            directory = Path(self.here(mount["mountPath"]))
            directory.mkdir(parents=True, exist_ok=True)
            volume, files = next(v for v in self.spec["volumes"] if v["name"] == mount["name"]), {}
            if "secret" in volume:
                files = self.read("secrets", volume["secret"]["secretName"])
            elif "configMap" in volume:
                files = self.read("configmaps", volume["configMap"]["name"])
            for key, text in files.items():
                (directory / ".new").write_text(text)
                (directory / ".new").replace(directory / key)

    def spawn(self, name, words, variables):
        log = open(self.root / f"{name}.log", "a")
        quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        self.others.append(subprocess.Popen(words, env=variables, start_new_session=True, **quiet))
        return self.others[-1]

    def share_processes(self):
        """Its sidecar and its commands see each other's processes, and no others."""
        words = "unshare --pid --fork --kill-child --mount-proc sleep infinity".split()
        keeper = self.spawn("pause", words, self.variables).pid
        while not (first := Path(f"/proc/{keeper}/task/{keeper}/children").read_text().strip()) or (
            Path(f"/proc/{first}/comm").read_text() != "sleep\n"
        ):
            time.sleep(0.01)
        self.enter = ["nsenter", "--pid", "--mount", f"--target={first}", f"--wd={self.root}/home"]

    def start(self, head, real):
        for signer in (
            c for c in self.spec.get("initContainers", []) if c["name"] == "create-cert"
        ):
            words = [*map(self.here, signer["command"])]
            subprocess.run(words, env=self.variables_of(signer), check=True, capture_output=True)
        ray, *sidecars = self.spec["containers"]
        (self.root / f"{ray['name']}.log").write_text(f"Ray has started in {self.meta['name']}\n")
        own = {one["name"]: self.variables[one["name"]] for one in ray.get("env", [])}
        # Ray's own images leave the mode to Ray, and the tests' other images turn the token off.
        if not ray["image"].startswith("rayproject/"):
            own.setdefault("RAY_AUTH_MODE", "disabled")
            self.variables.setdefault("RAY_AUTH_MODE", "disabled")
        flags = shlex.split(ray["args"][0])
        self.node = (RealNode if real else FakeNode)(head and head.node, self.ip, 8265, flags, own)
        if real:
            self.variables["RAY_ADDRESS"] = f"{(head or self).ip}:{(head or self).node.gcs}"
        if self.spec.get("shareProcessNamespace"):
            self.share_processes()
        for sidecar in (one for one in sidecars if one["name"] == "raylift-autostop"):
            words = [*self.enter, *map(self.here, sidecar["command"])]
            self.spawn(sidecar["name"], words, self.variables_of(sidecar))

    def log(self, container, is_previous):
        path = self.root / f"{container}.log"
        return (
            self.crash["log"].encode()
            if is_previous
            else path.read_bytes()
            if path.exists()
            else b""
        )

    def container_statuses(self, is_ready):
        def status(container):
            names = {"name": container["name"], "image": container["image"], "imageID": ""}
            return {**names, "ready": is_ready, "restartCount": 0, "state": {"running": {}}}

        statuses = [*map(status, self.spec["containers"])]
        if self.crash:
            ended = {"reason": self.crash["reason"], "exitCode": 137}
            statuses[0].update(restartCount=1, lastState={"terminated": ended})
        if self.crash and self.crash["stays_down"]:
            waiting = {"reason": "CrashLoopBackOff", "message": "back-off 10s restarting container"}
            statuses[0]["state"] = {"waiting": waiting}
        return statuses

    def end(self):
        self.node.end()
        for other in self.others:
            os.killpg(other.pid, signal.SIGKILL)
            other.wait()
