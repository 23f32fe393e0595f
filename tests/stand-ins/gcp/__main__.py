"""A stand-in for Google Cloud. Usage: gcp ADDRESS:PORT HOSTS_AS_JSON

Each API is served under /NAME, logins under /oauth, and the metadata server at its usual path.
A test steers it by lines of JSON on stdin, [METHOD, ARGUMENTS], for the methods of `Control`.
"""

import json
import sys
import time
import traceback
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

import billing
import catalog
import compute
import iap
import networks
import os_login
import projects
import steering
import tpu
from discovery import VERSIONS, Service
from errors import Misuse, Refusal
from hosts import Pool
from logins import Logins
from world import PROJECT, World, fingerprint, new_project

METHODS = {**compute.METHODS, **tpu.METHODS, **projects.METHODS, **billing.METHODS}
METHODS |= {**catalog.METHODS, **networks.METHODS, **os_login.METHODS}
WITHOUT_PROJECT = (
    "cloudbilling.services.skus.list",
    "cloudresourcemanager.projects.create",
    "cloudresourcemanager.operations.get",
    "cloudresourcemanager.projects.testIamPermissions",
    "compute.images.get",
    "compute.images.getFromFamily",
    "compute.subnetworks.testIamPermissions",
    *os_login.METHODS,
)


@dataclass
class Call:
    method: str
    values: list
    query: dict
    body: dict | None
    caller: str


class Control(steering.Control):
    def __init__(self, address, hosts):
        variables = {"GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
        variables["STORAGE_EMULATOR_HOST"] = f"http://{address}/storage"
        self.objects = {}
        self.world = World(Pool(hosts), variables)
        super().__init__(self.world.settings)
        self.logins = self.world.logins = Logins(self.world)
        self.services = {name: Service(name) for name in VERSIONS}

    def edit_project(self, **parts):
        self.world.projects[PROJECT].update(parts)

    def login(self, email):
        return {"key": self.logins.new_key(email), **self.logins.issue(email)}

    def share_network(self):
        """The project has no network, and may use one of the project `hub`."""
        self.world.projects["hub"] = {
            **new_project("hub", "first@example.com"),
            "networks": ["shared"],
        }
        self.world.projects[PROJECT].update(networks=[], host="hub")

    def admit(self):
        """Capacity arrives for the Flex Start instances that wait."""
        for instance in self.world.instances.values():
            if instance["status"] == "PENDING":
                instance["status"] = "PROVISIONING"

    def preempt(self, name):
        if name in self.world.nodes:
            tpu.halt(self.world, name, "PREEMPTED")
        compute.halt(self.world, name)

    def reset(self):
        """The project is as new, and has no machines."""
        for name in [*self.world.hosts.taken]:
            self.world.hosts.give_back(name)
        self.world.instances.clear()
        self.world.projects[PROJECT] = new_project(PROJECT, "first@example.com")

    def state(self):
        world = self.world
        machines = {**world.instances, **world.nodes, **world.queued}
        rest = {**super().state(), "tokens": [*self.logins.tokens], "disks": world.disks}
        rest.update(os_login=world.os_login, tunnels=world.tunnels)
        return {"machines": machines, "made": world.made, "projects": world.projects, **rest}

    def inject(self, method):
        """Its own faults are "race" (someone else writes first) and "expire" (all tokens)."""
        match fault := self.next_fault(method):
            case "race":
                project = self.world.projects[PROJECT]
                if "Policy" in method:
                    project["policy"] = {**project["policy"], "etag": fingerprint()}
                else:
                    project["metadata"] = {**project["metadata"], "fingerprint": fingerprint()}
            case "expire":
                self.logins.tokens = dict.fromkeys(self.logins.tokens, (None, 0))
            case 429:
                raise Refusal(429, "Rate Limit Exceeded", "rateLimitExceeded")
            case int(status):
                raise Refusal(status, "The service is failing on purpose.", "backendError")
        return fault

    def serve(self, entry, service, verb, path, query, body, bearer):
        """The reply is None where it is lost."""
        method, values = service.route(verb, path)
        entry.update(method=method["id"], values=values, query=query, body=body)
        service.check(method, values, query, body, self.world.settings.unknown_fields)
        if service.document["name"] in self.world.settings.disabled:
            raise Refusal(403, "This API has not been used, or is off.", "accessNotConfigured")
        fault = self.inject(method["id"])
        call = Call(method["id"], values, query, body, self.logins.owner(bearer))
        entry["caller"] = call.caller
        if call.method.startswith("tpu.") and values[1] in self.world.settings.zones_without_tpus:
            message = f"Location {values[1]} is not found or access is unauthorized."
            raise Refusal(403, message, "forbidden")
        if call.method not in WITHOUT_PROJECT:
            self.logins.authorise(call.caller, values[0], call.method)
        reply = METHODS[call.method](self.world, call)
        entry["operation"] = reply.get("name")
        entry["done"] = reply.get("done") or reply.get("status") == "DONE"
        return None if fault == "lose" else reply


class Handler(steering.Handler):
    def answer(self, entry, sent):
        url = urlsplit(self.path)
        root, _, path = url.path[1:].partition("/")
        bearer = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if root == "oauth":
            return control.logins.oauth(path, dict(parse_qsl(sent)), bearer)
        if root in ("", "computeMetadata"):
            if self.headers["Metadata-Flavor"] != "Google":
                return 403, "Missing Metadata-Flavor:Google header."
            return control.logins.metadata(path, self.client_address[0])
        try:
            query, body = dict(parse_qsl(url.query)), json.loads(sent) if sent else None
            service = control.services[root]
            return 200, control.serve(entry, service, self.command, path, query, body, bearer)
        except Refusal as refusal:
            if isinstance(refusal, Misuse):
                control.misuses.append(f"{self.command} {self.path}: {refusal.message}")
            return refusal.status, refusal.body()
        except Exception:
            control.misuses.append(traceback.format_exc())
            return 400, Misuse("the stand-in cannot serve this").body()

    def store(self):
        """Cloud Storage's XML API, for whole objects in the bucket `kept`."""
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            control.logins.owner(self.headers.get("Authorization", "").removeprefix("Bearer "))
        except Refusal as refusal:
            return self.send(refusal.status, b"", "text/xml")
        if self.command == "PUT" and self.path.startswith("/storage/kept/"):
            control.objects[self.path] = sent
        if self.path not in control.objects:
            return self.send(404, b"<Error><Code>NoSuchKey</Code></Error>", "text/xml")
        body = control.objects[self.path] if self.command == "GET" else b""
        if self.command == "DELETE":
            del control.objects[self.path]
        headers = [("ETag", '"1"'), ("Last-Modified", self.date_time_string())]
        self.send(200, body, "application/octet-stream", headers)

    def serve(self):
        if self.path.startswith("/storage/"):
            return self.store()
        if self.path.startswith("/iap_tunnel/"):
            return iap.serve(self, control)
        entry = {"start": time.time(), "method": self.path.partition("?")[0]}
        sent = self.body()
        time.sleep(control.world.settings.latency)
        with control.lock:
            status, reply = self.answer(entry, sent)
            text = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            control.log.append({**entry, "status": status, "end": time.time()})
        if reply is None:
            self.close_connection = True
            return
        kind = "text/plain" if isinstance(reply, str) else "application/json"
        self.send(status, text, kind, [("Metadata-Flavor", "Google")])


control = Control(sys.argv[1], json.loads(sys.argv[2]))
address, _, port = sys.argv[1].partition(":")
steering.steer(control, control.world.tick, steering.Server((address, int(port)), Handler))
