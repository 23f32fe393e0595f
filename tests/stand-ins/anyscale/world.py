"""An organisation: its clouds, projects, environments, compute configs, workspaces and clusters."""

import itertools
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from rays import FakeNode, RealNode

NOW = "2024-01-01T00:00:00+00:00"
TIMES = {"created_at": NOW, "last_modified_at": NOW, "last_activity_at": NOW}
STARTING = ("StartingUp", "AwaitingStartup", "Updating")
PORTS = itertools.count(8700)
# The platform's proxy checks who is calling.
NO_TOKEN = {"RAY_AUTH_MODE": "disabled"}


@dataclass
class Settings:
    latency: float = 0
    page_size: int = 2
    build_time: float = 0.3
    # For this long after a start, the cluster shows its old state.
    notice_time: float = 0.1
    start_time: float = 0.3
    stop_time: float = 0.1
    start_error: str | None = None
    stop_error: str | None = None
    real_ray: bool = False


class Refusal(Exception):
    def __init__(self, status, detail):
        self.status, self.detail = status, detail


def person(name):
    names = {"name": name, "username": name, "email": f"{name}@example.com"}
    rights = {"verified": True, "organization_permission_level": "collaborator"}
    unused = dict(
        organization_ids=[], organizations=[], ld_hash="", ld_hash_fields=[], pylon_hash=""
    )
    return {"id": f"usr_{name}", **names, **rights, **unused}


def nodes(cloud, head, workers=0):
    worker = {"name": "w", "instance_type": "m5.large", "min_workers": workers, "max_workers": 4}
    head = {"name": "head", "instance_type": head}
    return {
        "cloud_id": cloud,
        "region": "r1",
        "head_node_type": head,
        "worker_node_types": [worker],
    }


class World:
    def __init__(self, url, settings):
        self.url, self.settings, self.ids = url, settings, itertools.count(1)
        self.clouds, self.projects, self.environments, self.builds = {}, {}, {}, {}
        self.computes, self.clusters, self.workspaces = {}, {}, {}
        self.user, self.actions = person("first"), []
        for name in ("main", "other"):
            cloud = {"id": f"cld_{name}", "name": name, "provider": "AWS", "type": "PUBLIC"}
            rest = dict(region="r1", credentials="", customer_aggregated_logs_config_id="")
            self.add(self.clouds, "", {**cloud, **rest, "is_default": name == "main"})
        for name, cloud in [("default", "main"), ("default", "other"), ("lab", "main")]:
            project = {"id": f"prj_{name}_{cloud}", "name": name, "parent_cloud_id": f"cld_{cloud}"}
            rest = dict(description="", is_owner=True, is_read_only=False, active_sessions=0)
            rest.update(directory_name=name, is_default=name == "default", cluster_config="")
            self.add(self.projects, "", {**project, **rest})
        # The longer names come first, so the wanted one is on a later page.
        for name, revisions in [("base-a", 1), ("base-b", 1), ("base", 3), ("default-image", 1)]:
            environment = self.add_environment(name, None)
            for revision in range(revisions):
                contents = {"base_image": f"anyscale/ray:2.9.{revision}-py38"}
                self.add_build(environment, contents)["status"] = "succeeded"
        self.default_build = [*self.builds.values()][-1]
        self.add_compute("small", nodes("cld_main", "m5.large"))
        self.add_compute("small", {**nodes("cld_main", "m5.xlarge"), "maximum_uptime_minutes": 600})
        self.add_compute("large", nodes("cld_main", "m5.8xlarge", workers=1))
        self.add_compute("elsewhere", nodes("cld_other", "m5.large"))
        self.add_compute("old", nodes("cld_main", "m4.large"))["archived_at"] = NOW

    def add(self, table, prefix, record):
        owner = {"creator": self.user, "creator_id": self.user["id"], "organization_id": "org_1"}
        record = {"id": f"{prefix}_{next(self.ids)}", **TIMES, **owner, **record}
        table[record["id"]] = record
        return record

    def add_environment(self, name, project):
        return self.add(self.environments, "apt", {"name": name, "project_id": project})

    def add_build(self, environment, contents, **more):
        earlier = [b for b in self.builds.values() if b["application_template"] is environment]
        names = {"application_template_name": environment["name"], "revision": len(earlier) + 1}
        names.update(application_template=environment, application_template_id=environment["id"])
        names["cluster_environment_id"] = environment["id"]
        state = {"status": "pending", "since": time.time(), "is_byod": False}
        return self.add(self.builds, "bld", {**names, **state, "config_json": contents, **more})

    def add_compute(self, name, config, anonymous=False):
        version = 1 + sum(known["name"] == name for known in self.computes.values())
        config = {**config, "cloud": self.clouds[config["cloud_id"]]}
        config["region"] = config.get("region") or "r1"
        config["allowed_azs"] = config.get("allowed_azs") or ["any"]
        config["idle_termination_minutes"] = config.get("idle_termination_minutes") or 120
        record = {"name": name, "config": config, "version": version, "anonymous": anonymous}
        return self.add(self.computes, "cpt", record)

    def add_cluster(self, name, project, build, compute, idle):
        record = {"name": name, "project": project, "project_id": project["id"], "nodes": []}
        record.update(idle_timeout=idle, allow_public_internet_traffic=False, state="Terminated")
        record.update(cluster_config="", cluster_config_last_modified_at=NOW, snapshots_history=[])
        record.update(ssh_authorized_keys=[], ssh_private_key="", tensorboard_available=False)
        record.update(services_urls={}, system_workload_names=[], looks=0, hold=0)
        record["access_token"] = "stale"
        cluster = self.add(self.clusters, "ses", record)
        cluster["token"] = f"cluster-token-{cluster['id']}"
        self.configure(cluster, build, compute)
        return cluster

    def configure(self, cluster, build, compute):
        cloud = compute["config"]["cloud"]
        cluster.update(build=build, build_id=build["id"], cluster_environment_build_id=build["id"])
        cluster.update(compute_template=compute, cloud=cloud, cloud_id=cloud["id"])
        cluster.update(compute_template_id=compute["id"], cluster_compute_id=compute["id"])

    def enter(self, cluster, state, **data):
        cluster.update(state=state, pending_state=None, since=time.time(), state_data=data or None)
        if state != "Running":
            cluster.update(host_name=None, head_node_ip=None)
            while cluster["nodes"]:
                cluster["nodes"].pop().end()
        if state in (*STARTING, "Running") and not cluster["nodes"]:
            kind = RealNode if self.settings.real_ray else FakeNode
            cluster["nodes"].append(kind(None, "127.0.0.1", next(PORTS), (), NO_TOKEN))
        if state == "Running":
            head, config = cluster["nodes"][0], cluster["compute_template"]["config"]
            workers = sum(
                kind.get("min_workers") or 0 for kind in config.get("worker_node_types") or []
            )
            cluster["nodes"] += [
                type(head)(head, "127.0.0.1", 0, (), NO_TOKEN) for _ in range(workers)
            ]
            cluster.update(
                host_name=f"{self.url}/clusters/{cluster['id']}", head_node_ip="192.0.2.7"
            )

    def tick(self):
        for build in self.builds.values():
            if build["status"] in ("pending", "in_progress"):
                self.go_on_building(build)
        for cluster in self.clusters.values():
            self.go_on(cluster)

    def go_on_building(self, build):
        steps = (build["config_json"] or {}).get("post_build_cmds") or []
        if time.time() < build["since"] + self.settings.build_time:
            build["status"] = "in_progress"
        elif "false" in steps:
            build.update(status="failed", error_message="a step exited with status 1")
        else:
            build["status"] = "canceled" if "cancel" in steps else "succeeded"

    def go_on(self, cluster):
        settings, age = self.settings, time.time() - cluster.get("since", 0)
        if "asked_at" in cluster:
            if time.time() > cluster["asked_at"] + settings.notice_time:
                del cluster["asked_at"]
                cluster["latest_started_at"] = datetime.now(UTC).isoformat()
                self.enter(
                    cluster, "StartingUp", startup={"startup_progress": "launching the head"}
                )
        elif cluster["looks"] < cluster["hold"]:
            pass
        elif cluster["state"] in STARTING and age > settings.start_time:
            if settings.start_error:
                self.enter(
                    cluster, "StartupErrored", startup={"startup_error": settings.start_error}
                )
            elif cluster["nodes"][0].is_ready():
                self.enter(cluster, "Running")
        elif cluster["state"] == "Terminating" and age > settings.stop_time:
            if settings.stop_error:
                self.enter(
                    cluster, "TerminatingErrored", stopping={"stop_error": settings.stop_error}
                )
            else:
                self.enter(cluster, "Terminated")
