"""Schedules and runs pods, each with an address of its own.

An image that has `missing` in its name cannot be pulled, no node has over 100 CPUs, and a volume
named `absent` cannot be mounted. As on a real cluster, only an Event has the whole cause of each.
"""

import itertools

from kuberay import is_ready
from pod import Pod
from server import ADDRESS, Refused, condition, owned
from streams import PORT

ADDRESSES = (f"10.77.0.{number}" for number in itertools.cycle(range(2, 250)))


def obstacle(pod):
    """The pod's status, and the type, reason and message of its Event."""
    ray = pod["spec"]["containers"][0]
    cpus = ray.get("resources", {}).get("requests", {}).get("cpu", "0")

    def waiting(**state):
        names = {"name": ray["name"], "image": ray["image"], "imageID": ""}
        status = {**names, "ready": False, "restartCount": 0, "state": {"waiting": state}}
        return {"containerStatuses": [status]}

    if cpus.isdigit() and int(cpus) > 100:
        words = "0/3 nodes are available: 3 Insufficient cpu."
        event = (
            "Normal",
            "NotTriggerScaleUp",
            "pod didn't trigger scale-up: 1 max node group size reached",
        )
        return {"conditions": [condition("PodScheduled", False, "Unschedulable", words)]}, event
    if "missing" in ray["image"]:
        event = "Warning", "Failed", f'Failed to pull image "{ray["image"]}": manifest unknown'
        back_off = f"Back-off pulling image {ray['image']}"
        return waiting(reason="ImagePullBackOff", message=back_off), event
    if any(volume["name"] == "absent" for volume in pod["spec"].get("volumes", [])):
        event = "Warning", "FailedMount", 'MountVolume.SetUp failed for volume "absent": not found'
        return waiting(reason="ContainerCreating"), event
    return None, None


class Kubelet:
    def __init__(self, server):
        self.server, self.running, self.reported, self.log = server, {}, {}, []
        status = {
            "addresses": [{"type": "InternalIP", "address": ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
        }
        server.create("nodes", "", {"metadata": {"name": "node"}, "status": status})

    def report(self, pod, status, event=None):
        if self.reported.get(pod["metadata"]["uid"]) != status:
            self.server.patch("pods", pod, {"status": status}, "/status")
            self.reported[pod["metadata"]["uid"]] = status
            if event:
                self.server.add_event({**pod, "kind": "Pod"}, *event)

    def start(self, key, pod, head, real):
        try:
            started = Pod(self.server, pod, next(ADDRESSES))
        except (Refused, KeyError):
            return
        started.start(head, real)
        self.running[key], started.head = started, head

    def run(self, world, real):
        pods = {
            (pod["metadata"]["namespace"], pod["metadata"]["name"]): pod for pod in world["pods"]
        }
        for key, own in [*self.running.items()]:
            # A worker that loses its head starts again, and joins the new one.
            if key not in pods or (own.head and own.head not in self.running.values()):
                self.running.pop(key).end()
        heads = {}
        for key, pod in sorted(
            pods.items(), key=lambda item: item[1]["metadata"]["labels"]["ray.io/node-type"]
        ):
            is_head = pod["metadata"]["labels"]["ray.io/node-type"] == "head"
            cluster, (status, event) = pod["metadata"]["ownerReferences"][0]["uid"], obstacle(pod)
            if not status and key not in self.running and (is_head or cluster in heads):
                self.start(key, pod, heads.get(cluster), real)
            if not (own := self.running.get(key)):
                if status or is_ready(pod):
                    self.report(
                        pod, status or {"conditions": None, "containerStatuses": None}, event
                    )
                continue
            ready = own.node.is_ready() and not (own.crash and own.crash["stays_down"])
            if is_head and ready:
                heads[cluster] = own
                if not is_ready(pod):
                    self.publish(pod, own, world)
            status = {"phase": "Running", "podIP": own.ip, "podIPs": [{"ip": own.ip}]}
            status["conditions"] = [condition("Ready", ready, "Probed")]
            self.report(pod, {**status, "containerStatuses": own.container_statuses(ready)})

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
