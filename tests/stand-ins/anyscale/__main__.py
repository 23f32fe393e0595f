"""A stand-in for Anyscale. Usage: anyscale PORT PACKAGES

PACKAGES has the `anyscale` package. Each request and reply must fit its generated models.
A running cluster's dashboard is under /clusters/ID.
"""

import json
import re
import sys
import time
import traceback
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit

import steering
import workspaces
from models import Version
from routes import ROUTES
from world import Refusal, Settings, World, person

TOKENS = {"cli_token=aph0_first": "first", "cli_token=aph0_second": "second"}


@dataclass
class Call:
    values: tuple
    query: dict
    # Each parameter with all its values.
    lists: dict
    body: dict | None


def essence(value):
    if isinstance(value, dict):
        return {key: essence(item) for key, item in value.items() if item and key != "cloud"}
    return [essence(item) for item in value] if isinstance(value, list) else value


class Control(steering.Control):
    def __init__(self, port, packages):
        self.models = Version(packages)
        super().__init__(Settings())
        self.url = f"http://127.0.0.1:{port}"
        self.world = World(self.url, self.settings)

    def reset(self):
        for cluster in self.world.clusters.values():
            self.world.enter(cluster, "Terminated")
        self.world = World(self.url, self.world.settings)

    def arrange(self, name, state, user="first", kind="own"):
        """It has `base:2` and `small:2`, and keeps a passing state for two looks. The kinds are
        "own", "foreign" and "kuberay" for a workspace, and "bare" and "job" for a cluster."""
        world = self.world
        world.user, project = person(user), world.projects["prj_lab_main"]
        parts = project, [*world.builds.values()][3], [*world.computes.values()][1], 45
        if kind in ("bare", "job"):
            cluster = world.add_cluster(name, *parts)
            cluster["ha_job_id"] = "job_1" if kind == "job" else None
        else:
            workspace = workspaces.add(
                world, name, *parts, {"raylift": "true"} if kind == "own" else {}
            )
            workspace["kuberay_cr_id"] = "cr_1" if kind == "kuberay" else None
            cluster = world.clusters[workspace["cluster_id"]]
        cluster["hold"] = 2
        world.enter(cluster, state)

    def add_job(self, entrypoint):
        for cluster in self.world.clusters.values():
            cluster["nodes"][0].jobs.append({"status": "RUNNING", "entrypoint": entrypoint})

    def replace_project(self):
        self.world.projects["prj_new"] = {
            **self.world.projects.pop("prj_lab_main"),
            "id": "prj_new",
        }

    def state(self):
        def cluster(c):
            environment = {"environment": c["build"]["application_template_name"]}
            environment.update(
                revision=c["build"]["revision"], contents=essence(c["build"]["config_json"])
            )
            environment["name"] = c.get("workspace", c)["name"]
            kept = ("state", "project_id", "idle_timeout", "allow_public_internet_traffic")
            compute = essence(c["compute_template"]["config"])
            return {**{key: c[key] for key in kept}, **environment, "compute": compute}

        world = self.world
        counts = {"builds": len(world.builds), "computes": len(world.computes)}
        rest = {"actions": world.actions, **super().state()}
        return {"clusters": [*map(cluster, world.clusters.values())], **counts, **rest}

    def find(self, verb, path):
        # A fixed name comes before an id in its place.
        for (method, route), function in sorted(ROUTES.items(), key=lambda one: "{" in one[0][1]):
            found = re.fullmatch(re.sub(r"\{\w+\}", "([^/]+)", route), path)
            if found and method == verb:
                return route, function, tuple(map(unquote, found.groups()))
        raise Refusal(405, f"the stand-in has no {verb} {path}")

    def serve(self, verb, target, body, headers):
        """The status and the reply, or None where that is lost."""
        url = urlsplit(target)
        route, function, values = self.find(verb, url.path)
        lists, name = parse_qs(url.query), f"{verb} {route}"
        call = Call(values, {key: every[0] for key, every in lists.items()}, lists, body)
        self.log.append(name)
        operation = self.models.operation(verb, route)
        problems = [*operation.problems(call.query, body)] if operation else ["no such call"]
        if problems:
            raise Refusal(422, f"{name}: {problems}")
        if headers["Cookie"] not in TOKENS:
            raise Refusal(401, "Invalid token.")
        self.world.user = person(TOKENS[headers["Cookie"]])
        fault = self.next_fault(name)
        if isinstance(fault, int):
            raise Refusal(fault, "The service is failing on purpose.")
        reply, problems = operation.answer(function(self.world, call))
        self.misuses += [f"{name}: {problem}" for problem in problems]
        return None if fault == "lose" else (204 if reply is None else 200, reply)


class Handler(steering.Handler):
    def dashboard(self, cluster_id, path):
        cluster = control.world.clusters.get(cluster_id)
        if not cluster or not cluster["nodes"]:
            return self.reply(503, "the cluster is not running")
        if self.headers["Cookie"] != f"anyscale-token={cluster['token']}":
            return self.reply(403, "the cluster's token is missing")
        self.pass_on(cluster["nodes"][0].dashboard, path)

    def serve(self):
        if found := re.fullmatch(r"/clusters/(\w+)(/.*)", self.path):
            return self.dashboard(*found.groups())
        body = json.loads(self.body() or "null")
        time.sleep(control.world.settings.latency)
        with control.lock:
            try:
                answer = control.serve(self.command, self.path, body, self.headers)
            except Refusal as refusal:
                control.misuses += [refusal.detail] if refusal.status in (405, 422) else []
                answer = refusal.status, {"error": {"detail": refusal.detail}}
            except Exception:
                control.misuses.append(traceback.format_exc())
                answer = 400, "the stand-in cannot serve this"
        if answer:
            self.reply(*answer)
        else:
            self.close_connection = True


control = Control(int(sys.argv[1]), sys.argv[2])
server = steering.Server(("127.0.0.1", int(sys.argv[1])), Handler)
steering.steer(control, lambda: control.world.tick(), server)
