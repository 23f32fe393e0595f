"""Plays the controllers of a Kubernetes cluster. Usage: kubernetes TOOLS DIRECTORY

etcd and the API server are real, from TOOLS. KubeRay, Kueue, MCAD, the kubelet, the garbage
collector and the ingress controller are played here. Certificates and logs go to DIRECTORY.
"""

import http.client
import ssl
import sys
from types import SimpleNamespace

import kuberay
import queues
import steering
from kubelet import Kubelet
from server import ADDRESS, Refused, Server

KINDS = ["rayclusters", "appwrappers", "workloads", "pods", "services", "secrets"]


class Control(steering.Control):
    def __init__(self, tools, directory):
        super().__init__(SimpleNamespace(paused=False, has_room=True, real_ray=False, old=False))
        self.server = Server(tools, directory)
        self.kubelet = Kubelet(self.server)

    def stop_server(self):
        self.server.stop()

    def start_server(self, token):
        self.server.start(token)

    def create_many(self, plural, namespace, body, count):
        for number in range(count):
            meta = {**body["metadata"], "name": f"{body['metadata']['name']}-{number}"}
            self.server.create(plural, namespace, {**body, "metadata": meta})

    def add_job(self, entrypoint):
        for node in self.kubelet.nodes.values():
            node.jobs.append({"status": "RUNNING", "entrypoint": entrypoint})

    def collect_garbage(self, world):
        uids = {one["metadata"]["uid"] for objects in world.values() for one in objects}
        for plural, objects in world.items():
            for one in objects:
                owners = [owner["uid"] for owner in one["metadata"].get("ownerReferences", [])]
                if owners and not uids.intersection(owners):
                    self.server.delete(plural, one)

    def round(self):
        server, settings = self.server, self.settings
        # Owners last, so that no object is seen without the one that made it.
        world = {plural: server.list(plural) for plural in reversed(KINDS)}
        self.collect_garbage(world)
        for wrapper in world["appwrappers"]:
            queues.mcad(server, wrapper, settings.has_room)
        for cluster in world["rayclusters"]:
            if "kueue.x-k8s.io/queue-name" in cluster["metadata"].get("labels", {}):
                queues.kueue(server, cluster, world, settings.has_room)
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
