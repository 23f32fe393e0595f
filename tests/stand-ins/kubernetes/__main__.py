"""Plays the controllers of a Kubernetes cluster. Usage: kubernetes TOOLS DIRECTORY

etcd and the API server are real, from TOOLS. KubeRay, Kueue, both AppWrappers, the kubelet, the
garbage collector, the token controller and the ingress controller are played here. Certificates and
logs go to DIRECTORY.
"""

import base64
import contextlib
import http.client
import ssl
import sys
from types import SimpleNamespace

import kuberay
import queues
import steering
from kubelet import Kubelet
from server import ADDRESS, PATHS, Refused, Server
from streams import Streams

KINDS = ["rayclusters", "appwrappers", "workloads", "pods", "services", "secrets"]


# These are watched only while a cluster has autostop.
OF_AUTOSTOP = ["serviceaccounts", "roles", "rolebindings", "configmaps", "ingresses"]


class Control(steering.Control):
    def __init__(self, tools, directory):
        switches = {"paused": False, "has_room": True, "real_ray": False, "old": False}
        super().__init__(SimpleNamespace(**switches, deactivated_for=None))
        self.server = Server(tools, directory)
        self.kubelet, self.has_autostop = Kubelet(self.server), False
        self.streams = Streams(self.kubelet, self.server.directory, self.server.tools / "kubectl")

    def install_webhooks(self, wrapper_version):
        PATHS["appwrappers"] = f"apis/workload.codeflare.dev/{wrapper_version}"
        queues.install_webhooks(self.server)

    def take_streams(self):
        """The kinds of stream that the API server has opened since this was last called."""
        log, self.kubelet.log = self.kubelet.log, []
        return sorted(set(log))

    def drop_streams(self):
        self.streams.drop_all()

    def crash(self, kind, **how):
        for pod in self.kubelet.running.values():
            if pod.meta["labels"]["ray.io/node-type"] == kind:
                pod.crash = how or None

    def stop_ray(self):
        for pod in self.kubelet.running.values():
            pod.node.is_ready = lambda: False

    def refresh_volumes(self):
        for pod in self.kubelet.running.values():
            pod.mount()

    def stop_server(self):
        self.server.stop()

    def start_server(self, token, flags=""):
        self.server.start(token, flags)

    def create_many(self, plural, namespace, body, count):
        for number in range(count):
            meta = {**body["metadata"], "name": f"{body['metadata']['name']}-{number}"}
            self.server.create(plural, namespace, {**body, "metadata": meta})

    def add_job(self, entrypoint):
        for pod in self.kubelet.running.values():
            pod.node.jobs.append({"status": "RUNNING", "entrypoint": entrypoint})

    def end_jobs(self):
        for job in (job for pod in self.kubelet.running.values() for job in pod.node.jobs):
            job["status"] = "SUCCEEDED"

    def issue_tokens(self, secrets):
        for secret in (
            one for one in secrets if "service-account" in one["type"] and "data" not in one
        ):
            meta, self.has_autostop = secret["metadata"], True
            account = f"/{meta['annotations']['kubernetes.io/service-account.name']}/token"
            issued = self.server.call(
                "POST", "serviceaccounts", meta["namespace"], account, {"spec": {}}
            )
            data = {"token": issued["status"]["token"].encode()}
            data["ca.crt"] = (self.server.directory / "ca.crt").read_bytes()
            data = {key: base64.b64encode(value).decode() for key, value in data.items()}
            self.server.patch("secrets", secret, {"data": data})

    def collect_garbage(self, world):
        uids = {one["metadata"]["uid"] for objects in world.values() for one in objects}
        for plural, objects in world.items():
            for one in objects:
                owners = [owner["uid"] for owner in one["metadata"].get("ownerReferences", [])]
                if owners and not uids.intersection(owners):
                    with contextlib.suppress(Refused):
                        self.server.delete(plural, one)

    def round(self):
        server, settings = self.server, self.settings
        # Owners last, so that no object is seen without the one that made it.
        kinds = [*KINDS, *(OF_AUTOSTOP if self.has_autostop else [])]
        world = {plural: server.list(plural) for plural in reversed(kinds)}
        self.collect_garbage(world)
        self.issue_tokens(world["secrets"])
        for job in world["appwrappers"] + world["rayclusters"]:
            if queues.QUEUE in job["metadata"].get("labels", {}):
                queues.kueue(server, job, world, settings)
        for wrapper in world["appwrappers"]:
            if "components" in wrapper["spec"]:
                queues.appwrapper(server, wrapper, world)
            else:
                queues.mcad(server, wrapper, settings.has_room)
        for cluster in world["rayclusters"]:
            kuberay.reconcile(server, cluster, world, settings.old)
        self.kubelet.run(world, settings.real_ray)

    def tick(self):
        try:
            if not self.settings.paused:
                self.round()
        except Refused as refusal:
            # As for any controller, the next round has a newer view.
            if refusal.code not in (404, 409, 429, 503):
                self.misuses.append(refusal.message)
        except (OSError, http.client.HTTPException):
            pass

    def backend(self, host):
        """The dashboard behind the `Ingress` or `Route` for a host, and whether OAuth guards it."""
        for plural in ("ingresses", "routes"):
            for door in self.server.list(plural):
                rule = door["spec"].get("rules", [door["spec"]])[0]
                if rule.get("host") == host:
                    service = rule.get("to") or rule["http"]["paths"][0]["backend"]["service"]
                    namespace = door["metadata"]["namespace"]
                    found = self.server.call("GET", "services", namespace, f"/{service['name']}")
                    if not any(port["port"] in (8265, 443) for port in found["spec"]["ports"]):
                        return None, False
                    labels = ",".join(map("=".join, found["spec"]["selector"].items()))
                    pods = self.server.call("GET", "pods", namespace, f"?labelSelector={labels}")
                    return (pods["items"][0]["status"]["podIP"], 8265), service["name"].endswith(
                        "oauth"
                    )
        return None, False


class Router(steering.Handler):
    def serve(self):
        with control.lock:
            control.log.append(f"{self.headers['Host']}{self.path}")
            address, has_oauth = control.backend(self.headers["Host"])
        if not address:
            self.reply(404, "no such host")
        elif has_oauth and self.headers["Authorization"] != "Bearer dev-token":
            self.reply(403, "log in to OpenShift")
        else:
            self.pass_on(address, self.path)


control = Control(*sys.argv[1:])
plain, secure = (steering.Server((ADDRESS, port), Router) for port in (80, 443))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(f"{sys.argv[2]}/server.crt", f"{sys.argv[2]}/server.key")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
steering.steer(control, control.tick, plain, secure, pause=0.08)
