"""The calls about workspaces, and about the clusters that they run on."""

import re
import time

from routes import page, route, the
from world import TIMES, Refusal

WORKSPACES = "/api/v2/experimental_workspaces/"


def add(world, name, project, build, compute, idle, tags):
    cluster = world.add_cluster(f"workspace-cluster-{name}", project, build, compute, idle)
    record = {"name": name, "cluster_id": cluster["id"], "creator_email": world.user["email"]}
    record.update(project_id=project["id"], cloud_id=cluster["cloud_id"], tags=tags)
    cluster["workspace"] = world.add(world.workspaces, "expwrk", record)
    return cluster["workspace"]


def shown(world, workspace):
    cluster = world.clusters[workspace["cluster_id"]]
    parts = {"cluster_environment_build_id": cluster["build_id"], "state": cluster["state"]}
    return {**workspace, **parts, "compute_config_id": cluster["compute_template_id"]}


def agrees(call, record, *keys):
    return all(call.query.get(key, record[key]) == record[key] for key in keys)


def built(world, build_id):
    if the(world.builds, build_id)["status"] != "succeeded":
        raise Refusal(400, "The environment has not been built.")
    return world.builds[build_id]


@route(f"GET {WORKSPACES}")
def list_workspaces(world, call):
    wanted = dict(pair.split(":", 1) for pair in call.lists.get("tag_filter", []))
    found = [
        shown(world, one)
        for one in world.workspaces.values()
        if agrees(call, one, "name", "project_id", "cloud_id")
        and wanted.items() <= one["tags"].items()
    ]
    return page(world, call, found)


@route(f"GET {WORKSPACES}{{workspace_id}}")
def get(world, call):
    return {"result": shown(world, the(world.workspaces, *call.values))}


@route(f"GET {WORKSPACES}{{workspace_id}}/proxied_dataplane_artifacts")
def artifacts(world, call):
    return {"result": {}, "metadata": {}}


@route("GET /api/v2/tags/resource")
def tags(world, call):
    own = the(world.workspaces, call.query["resource_id"])["tags"]
    rest = {"id": "tag", "organization_id": "org_1", "updated_at": TIMES["created_at"], **TIMES}
    records = [{"key": key, "value": value, **call.query, **rest} for key, value in own.items()]
    return {"result": {"tags": records}}


@route(f"POST {WORKSPACES}")
def create(world, call):
    """It takes a name twice, since no document says that Anyscale does not."""
    body, project = call.body, the(world.projects, call.body["project_id"])
    compute = the(world.computes, body["compute_config_id"])
    if not re.fullmatch(r"[A-Za-z0-9._-]+", body["name"]) or not body.get("skip_start"):
        raise Refusal(422, "the name is wrong, or the workspace would start at once")
    if body["cloud_id"] != compute["config"]["cloud_id"]:
        raise Refusal(422, "the compute config is for another cloud")
    parts = project, built(world, body["cluster_environment_build_id"]), compute
    world.actions.append("create")
    idle, labels = body.get("idle_timeout_minutes") or 120, body.get("tags") or {}
    return {"result": shown(world, add(world, body["name"], *parts, idle, labels))}


def remove(world, cluster):
    if cluster["state"] != "Terminated":
        raise Refusal(409, "Only a terminated cluster can be deleted.")
    world.actions.append("delete")
    del world.clusters[cluster["id"]]


@route(f"DELETE {WORKSPACES}{{workspace_id}}")
def delete(world, call):
    remove(world, world.clusters[the(world.workspaces, *call.values)["cluster_id"]])
    del world.workspaces[call.values[0]]


@route("DELETE /ext/v0/clusters/{cluster_id}")
def delete_cluster(world, call):
    if "workspace" in the(world.clusters, *call.values):
        raise Refusal(422, "this cluster is a workspace's")
    remove(world, world.clusters[call.values[0]])


@route("GET /api/v2/decorated_sessions/")
def list_clusters(world, call):
    found = [
        one
        for one in world.clusters.values()
        if call.query.get("name_match", "") in one["name"]
        and agrees(call, one, "project_id", "cloud_id")
        and one["state"] in call.lists.get("state_filter", [one["state"]])
    ]
    for cluster in found:
        cluster["looks"] += 1
    return page(world, call, found)


@route("GET /api/v2/decorated_sessions/{cluster_id}")
def get_cluster(world, call):
    the(world.clusters, *call.values)["looks"] += 1
    return {"result": world.clusters[call.values[0]]}


@route("PUT /api/v2/sessions/{session_id}/cluster_config_with_session_idle_timeout")
def update(world, call):
    """The client changes only a terminated one. The console edits a running one's idle time."""
    cluster, query = the(world.clusters, *call.values), call.query
    if cluster["state"] != "Terminated" and query.keys() - {"idle_timeout"}:
        raise Refusal(422, "only the idle time may change while a workspace has nodes")
    build = built(world, query.get("build_id", cluster["build_id"]))
    compute = the(world.computes, query.get("compute_template_id", cluster["compute_template_id"]))
    world.configure(cluster, build, compute)
    cluster["idle_timeout"] = int(query.get("idle_timeout", cluster["idle_timeout"]))
    if public := query.get("allow_public_internet_traffic"):
        cluster["allow_public_internet_traffic"] = public.lower() == "true"


@route("POST /api/v2/sessions/{session_id}/start")
def start(world, call):
    cluster = the(world.clusters, *call.values)
    if cluster["state"] == "Running":
        raise Refusal(422, "it is running already")
    if "asked_at" not in cluster:
        world.actions.append("start")
        cluster.update(asked_at=time.time(), hold=0)
    # A terminated cluster shows no sign of a start at first.
    if cluster["state"] != "Terminated":
        cluster.update(pending_state="Running", state_data=None)


@route("POST /api/v2/sessions/{session_id}/stop")
def stop(world, call):
    cluster = the(world.clusters, *call.values)
    if not call.body["terminate"] or call.body["workers_only"] or call.body.get("delete"):
        raise Refusal(422, "Anyscale's client stops in no other way than by terminating")
    if cluster.pop("asked_at", None) or cluster["state"] != "Terminated":
        world.actions.append("terminate")
        world.enter(cluster, "Terminating")


@route("GET /api/v2/authentication/{cluster_id}/cluster_access_token")
def token(world, call):
    return the(world.clusters, *call.values)["token"]
