"""The calls that raylift and Anyscale's own client make. Each is given the world and the call."""

import fnmatch
import time

from world import Refusal, nodes

ROUTES = {}


def route(*names):
    def register(function):
        ROUTES.update({tuple(name.split()): function for name in names})
        return function

    return register


def the(table, key):
    if key not in table:
        raise Refusal(404, f"Could not find entity with id {key}.")
    return table[key]


def page(world, call, items):
    asked = {**call.query, **((call.body or {}).get("paging") or {})}
    start = int(asked.get("paging_token") or 0)
    end = start + min(int(asked.get("count", 10)), world.settings.page_size)
    paging = {"total": len(items), "next_paging_token": str(end) if end < len(items) else None}
    return {"results": items[start:end], "metadata": paging}


def shown(world, cluster):
    return {**cluster, "access_token": cluster["token"] if world.settings.version == "old" else ""}


@route("GET /api/v2/userinfo/")
def user(world, call):
    return {"result": world.user}


@route("GET /api/v2/userinfo/check_is_feature_flag_on")
def feature(world, call):
    return {"result": {"is_on": True}}


@route("POST /api/v2/clouds/find_by_name")
def cloud(world, call):
    for cloud in world.clouds.values():
        if cloud["name"] == call.body["name"]:
            return {"result": cloud}
    raise Refusal(404, "Cloud does not exist.")


@route("GET /api/v2/projects/find_by_name")
def projects(world, call):
    return page(
        world, call, [p for p in world.projects.values() if p["name"] == call.query["name"]]
    )


@route("GET /api/v2/projects/default_project")
def default_project(world, call):
    return {
        "result": the(world.projects, call.query["parent_cloud_id"].replace("cld", "prj_default"))
    }


@route("GET /api/v2/application_templates/", "GET /ext/v0/app_configs/")
def environments(world, call):
    part = call.query["name_contains"]
    return page(world, call, [e for e in world.environments.values() if part in e["name"]])


@route("GET /ext/v0/app_configs/{app_config_id}")
def environment(world, call):
    return {"result": the(world.environments, *call.values)}


@route("POST /api/v2/application_templates/", "POST /ext/v0/app_configs/")
def create_environment(world, call):
    if any(known["name"] == call.body["name"] for known in world.environments.values()):
        raise Refusal(409, "An environment with this name already exists.")
    project = the(world.projects, call.body["project_id"])
    environment = world.add_environment(call.body["name"], project["id"])
    world.add_build(environment, call.body["config_json"])
    return {"result": environment}


@route("GET /api/v2/builds/", "GET /ext/v0/builds/")
def builds(world, call):
    environment = the(world.environments, call.query["application_template_id"])
    return page(
        world, call, [b for b in world.builds.values() if b["application_template"] is environment]
    )


@route("POST /api/v2/builds/")
def create_build(world, call):
    environment = the(world.environments, call.body["application_template_id"])
    return {"result": world.add_build(environment, call.body["config_json"])}


@route("GET /api/v2/builds/{build_id}", "GET /ext/v0/builds/{build_id}")
def build(world, call):
    return {"result": the(world.builds, *call.values)}


@route("GET /api/v2/builds/{build_id}/logs")
def build_log(world, call):
    steps = the(world.builds, *call.values)["config_json"].get("post_build_cmds") or []
    return {"result": {"logs": "".join(f"RUN {step}\n" for step in steps)}}


@route("GET /api/v2/builds/default/{py_version}/{ray_version}")
def default_build(world, call):
    if call.values not in (("py38", "2.9.3"), ("py311", "2.40.0")):
        raise Refusal(404, "No default image matches these versions.")
    return {"result": world.default_build}


@route("GET /ext/v0/cluster_computes/default")
def default_compute(world, call):
    return {"result": next(iter(world.computes.values()))}


@route(
    "GET /api/v2/compute_templates/default/{cloud_id}",
    "GET /ext/v0/compute_templates/default/{cloud_id}",
)
def default_config(world, call):
    return {"result": nodes(the(world.clouds, *call.values)["id"], "m5.2xlarge")}


@route("POST /api/v2/compute_templates/search")
def computes(world, call):
    named = [c for c in world.computes.values() if c["name"] == call.body["name"]["equals"]]
    version = call.body.get("version") or len(named)
    visible = [c for c in named if call.body.get("include_anonymous") or not c["anonymous"]]
    return page(world, call, [compute for compute in visible if compute["version"] == version])


@route("POST /api/v2/compute_templates/")
def create_compute(world, call):
    body = call.body
    the(world.clouds, body["config"]["cloud_id"])
    if not body.get("new_version") and any(
        c["name"] == body["name"] for c in world.computes.values()
    ):
        raise Refusal(409, "A compute config with this name already exists.")
    return {"result": world.add_compute(body["name"], body["config"], body["anonymous"])}


@route("GET /api/v2/compute_templates/{template_id}", "GET /ext/v0/compute_templates/{template_id}")
def compute(world, call):
    return {"result": the(world.computes, *call.values)}


@route("GET /api/v2/decorated_sessions/", "GET /api/v2/sessions/", "GET /ext/v0/sessions/")
def clusters(world, call):
    def fits(cluster):
        query = call.query
        pattern = query.get("name") or f"*{query.get('name_match', '')}*"
        return (
            fnmatch.fnmatchcase(cluster["name"], pattern)
            and all(
                query.get(key, cluster[key]) == cluster[key] for key in ("project_id", "cloud_id")
            )
            and (query.get("archive_status") == "ALL" or not cluster.get("archived_at"))
        )

    found = [cluster for cluster in world.clusters.values() if fits(cluster)]
    for cluster in found:
        cluster["looks"] += 1
    return page(world, call, [shown(world, cluster) for cluster in found])


@route("POST /ext/v0/clusters/search")
def search_clusters(world, call):
    wanted = (call.body["project_id"], call.body["name"]["equals"])
    found = [c for c in world.clusters.values() if (c["project_id"], c["name"]) == wanted]
    return page(world, call, [shown(world, cluster) for cluster in found])


@route("GET /ext/v0/sessions/{session_id}")
def cluster(world, call):
    return {"result": shown(world, the(world.clusters, *call.values))}


def parts(world, body, cluster=None):
    build = the(world.builds, body.get("cluster_environment_build_id") or cluster["build_id"])
    if build["status"] != "succeeded":
        raise Refusal(400, "The environment has not been built.")
    return build, the(
        world.computes, body.get("cluster_compute_id") or cluster["cluster_compute_id"]
    )


@route("POST /ext/v0/clusters/")
def create_cluster(world, call):
    """It takes a name twice, since no document says that Anyscale does not."""
    body, project = call.body, the(world.projects, call.body["project_id"])
    options = body["idle_timeout_minutes"], body["allow_public_internet_traffic"]
    world.actions.append("create")
    return {
        "result": shown(
            world, world.add_cluster(body["name"], project, *parts(world, body), *options)
        )
    }


@route("PUT /ext/v0/clusters/{cluster_id}")
def update_cluster(world, call):
    cluster = the(world.clusters, *call.values)
    cluster["idle_timeout"] = call.body["idle_timeout_minutes"]
    return {"result": shown(world, cluster)}


def operation(world, cluster, kind):
    record = {"cluster_id": cluster["id"], "cluster_operation_type": kind, "completed": False}
    cluster["operation"] = world.add(world.operations, "sop", record)
    return {"result": cluster["operation"]}


@route("POST /ext/v0/clusters/{cluster_id}/start")
def start(world, call):
    cluster, public = (
        the(world.clusters, *call.values),
        call.body.get("allow_public_internet_traffic"),
    )
    world.configure(cluster, *parts(world, call.body, cluster))
    world.actions.append("restart" if cluster["state"] == "Running" else "start")
    if public is not None:
        cluster["allow_public_internet_traffic"] = public
    cluster.update(asked_at=time.time(), hold=0)
    # Anyscale's client allows for a terminated cluster that shows no sign of a start.
    if cluster["state"] != "Terminated":
        cluster.update(pending_state="Running", state_data=None)
    return operation(world, cluster, "start")


@route("POST /ext/v0/clusters/{cluster_id}/terminate")
def terminate(world, call):
    cluster = the(world.clusters, *call.values)
    if cluster.pop("asked_at", None) or cluster["state"] != "Terminated":
        world.actions.append("terminate")
        world.enter(cluster, "Terminating")
    return operation(world, cluster, "terminate")


@route("GET /ext/v0/cluster_operations/{cluster_operation_id}")
def get_operation(world, call):
    return {"result": the(world.operations, *call.values)}


@route("DELETE /ext/v0/clusters/{cluster_id}")
def delete(world, call):
    if the(world.clusters, *call.values)["state"] != "Terminated":
        raise Refusal(409, "Only a terminated cluster can be deleted.")
    world.actions.append("delete")
    del world.clusters[call.values[0]]


@route("GET /api/v2/authentication/{cluster_id}/cluster_access_token")
def token(world, call):
    return the(world.clusters, *call.values)["token"]
