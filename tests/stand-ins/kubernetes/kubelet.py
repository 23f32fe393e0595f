"""Runs a pod's Ray as a process with an address of its own. No container is made.

An image that has `missing` in its name cannot be pulled, and no node has over 100 CPUs.
"""

import base64
import itertools
import shlex
import subprocess
import tempfile
from pathlib import Path

from kuberay import is_ready
from rays import FakeNode, RealNode
from server import condition, owned

ADDRESSES = (f"10.77.0.{number}" for number in itertools.cycle(range(2, 250)))


def obstacle(pod):
    ray = pod["spec"]["containers"][0]
    cpus = ray.get("resources", {}).get("requests", {}).get("cpu", "0")
    if cpus.isdigit() and int(cpus) > 100:
        words = "0/3 nodes are available: 3 Insufficient cpu."
        return {"conditions": [condition("PodScheduled", False, "Unschedulable", words)]}
    if "missing" in ray["image"]:
        waiting = {
            "reason": "ImagePullBackOff",
            "message": f"Back-off pulling image {ray['image']}",
        }
        status = {"name": ray["name"], "image": ray["image"], "imageID": "", "ready": False}
        return {"containerStatuses": [{**status, "restartCount": 0, "state": {"waiting": waiting}}]}


class Kubelet:
    def __init__(self, server):
        self.server, self.nodes = server, {}

    def start(self, pod, head, world, real):
        """Mounts are directories elsewhere, whose paths replace those in commands and variables."""
        ip, root, spec = next(ADDRESSES), Path(tempfile.mkdtemp()), pod["spec"]
        namespace = pod["metadata"]["namespace"]
        secrets = {
            s["metadata"]["name"]: s
            for s in world["secrets"]
            if s["metadata"]["namespace"] == namespace
        }

        def read(name):
            return {
                key: base64.b64decode(data).decode() for key, data in secrets[name]["data"].items()
            }

        def value(variable):
            source = variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                return read(reference["name"])[reference["key"]]
            return ip if source else variable.get("value", "").replace("/etc/ray", str(root))

        def variables(container):
            return {variable["name"]: value(variable) for variable in container.get("env", [])}

        for signer in (c for c in spec.get("initContainers", []) if c["name"] == "create-cert"):
            for mount in signer["volumeMounts"]:
                directory = Path(mount["mountPath"].replace("/etc/ray", str(root)))
                directory.mkdir()
                source = next(v for v in spec["volumes"] if v["name"] == mount["name"]).get(
                    "secret"
                )
                for key, text in (read(source["secretName"]) if source else {}).items():
                    (directory / key).write_text(text)
            words = [word.replace("/etc/ray", str(root)) for word in signer["command"]]
            subprocess.run(
                words,
                env={"PATH": "/usr/bin:/bin", **variables(signer)},
                check=True,
                capture_output=True,
            )
        ray = spec["containers"][0]
        return (RealNode if real else FakeNode)(
            head, ip, 8265, shlex.split(ray["args"][0]), variables(ray)
        )

    def run(self, world, real):
        pods = {pod["metadata"]["uid"]: pod for pod in world["pods"]}
        for uid, node in [*self.nodes.items()]:
            # A worker that loses its head starts again, and joins the new one.
            if uid not in pods or (node.head and node.head not in self.nodes.values()):
                self.nodes.pop(uid).end()
        heads = {}
        for uid, pod in sorted(
            pods.items(), key=lambda item: item[1]["metadata"]["labels"]["ray.io/node-type"]
        ):
            labels, status = pod["metadata"]["labels"], obstacle(pod)
            is_head, cluster = (
                labels["ray.io/node-type"] == "head",
                pod["metadata"]["ownerReferences"][0]["uid"],
            )
            if not status and uid not in self.nodes and (is_head or cluster in heads):
                self.nodes[uid] = self.start(pod, heads.get(cluster), world, real)
            node = self.nodes.get(uid)
            ready = bool(node and node.is_ready())
            if node:
                status = {"phase": "Running", "podIP": node.ip, "podIPs": [{"ip": node.ip}]}
            if is_head and ready:
                heads[cluster] = node
            if node and (ready != is_ready(pod) or pod["status"].get("podIP") != node.ip):
                if is_head and ready:
                    self.publish(pod, node, world)
                self.server.set_status(
                    "pods", pod, {**status, "conditions": [condition("Ready", ready, "Probed")]}
                )
            elif not node and (is_ready(pod) or (status and status.keys() - pod["status"].keys())):
                self.server.patch(
                    "pods", pod, {"status": status or {"conditions": None}}, "/status"
                )

    def publish(self, pod, node, world):
        """What the API server's proxy needs of a service."""
        meta = pod["metadata"]
        for service in world["services"]:
            if service["metadata"].get("ownerReferences") == meta["ownerReferences"]:
                name, target = (
                    service["metadata"]["name"],
                    {"kind": "Pod", **{k: meta[k] for k in ("name", "namespace")}},
                )
                ports = [
                    {"name": port["name"], "port": port["port"]}
                    for port in service["spec"]["ports"]
                ]
                subset = {"addresses": [{"ip": node.ip, "targetRef": target}], "ports": ports}
                body = {
                    "metadata": owned({**service, "apiVersion": "v1", "kind": "Service"}, name),
                    "subsets": [subset],
                }
                self.server.call("PUT", "endpoints", meta["namespace"], f"/{name}", body)
