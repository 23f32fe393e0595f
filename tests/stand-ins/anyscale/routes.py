"""The calls about the organisation, images and compute configs. Each gets the world and call."""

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


@route("GET /ext/v0/clouds/default")
def default_cloud(world, call):
    return {"result": world.clouds["cld_main"]}


@route("GET /api/v2/clouds/{cloud_id}", "GET /ext/v0/clouds/{cloud_id}")
def get_cloud(world, call):
    return {"result": the(world.clouds, *call.values)}


@route("GET /api/v2/projects/{project_id}")
def get_project(world, call):
    return {"result": the(world.projects, *call.values)}


@route("POST /ext/v0/projects/search")
def search_projects(world, call):
    keys = ("name", "parent_cloud_id")
    fits = [p for p in world.projects.values() if all(p[k] == call.body[k]["equals"] for k in keys)]
    return page(world, call, fits)


@route("GET /api/v2/projects/default_project", "GET /ext/v0/projects/default_project")
def default_project(world, call):
    return {
        "result": the(world.projects, call.query["parent_cloud_id"].replace("cld", "prj_default"))
    }


@route("GET /api/v2/application_templates/")
def environments(world, call):
    part = call.query["name_contains"]
    return page(world, call, [e for e in world.environments.values() if part in e["name"]])


@route("GET /ext/v0/cluster_environments/{cluster_environment_id}")
def environment(world, call):
    return {"result": the(world.environments, *call.values)}


@route("POST /api/v2/application_templates/", "POST /ext/v0/cluster_environments/")
def create_environment(world, call):
    if any(known["name"] == call.body["name"] for known in world.environments.values()):
        raise Refusal(409, "An environment with this name already exists.")
    project = call.body.get("project_id") and the(world.projects, call.body["project_id"])["id"]
    environment = world.add_environment(call.body["name"], project)
    if call.body.get("config_json") or call.body.get("containerfile"):
        add_build(world, environment, call.body)
    return {"result": environment}


def add_build(world, environment, body):
    more = {key: body.get(key) for key in ("containerfile", "ray_version")}
    return world.add_build(environment, body.get("config_json"), **more)


@route("POST /ext/v0/cluster_environments/search")
def search_environments(world, call):
    name = call.body["name"]["equals"]
    return page(world, call, [e for e in world.environments.values() if e["name"] == name])


@route("POST /ext/v0/cluster_environment_builds/")
def start_build(world, call):
    build = add_build(
        world, the(world.environments, call.body["cluster_environment_id"]), call.body
    )
    return {"result": {"id": "op", "completed": False, "cluster_environment_build_id": build["id"]}}


@route("POST /api/v2/builds/get_or_create_build_from_image_uri")
def register_image(world, call):
    image = {key: call.body.get(key) for key in ("ray_version", "registry_login_secret")}
    image.update(docker_image_name=call.body["image_uri"], is_byod=True, status="succeeded")
    for build in world.builds.values():
        if image.items() <= build.items():
            return {"result": build}
    environment = world.add_environment(f"image-{len(world.builds)}", None)
    return {"result": world.add_build(environment, None, **image)}


@route("GET /api/v2/workos/deployment_infra")
def infrastructure(world, call):
    return {"result": {"deployment_infra": "aws"}}


@route("GET /ext/v0/cluster_environment_builds/default")
def default_image(world, call):
    return {"result": world.default_build}


@route("GET /api/v2/builds/", "GET /ext/v0/cluster_environment_builds/")
def builds(world, call):
    key = call.query.get("application_template_id") or call.query["cluster_environment_id"]
    environment = the(world.environments, key)
    return page(
        world, call, [b for b in world.builds.values() if b["application_template"] is environment]
    )


@route("POST /api/v2/builds/")
def create_build(world, call):
    environment = the(world.environments, call.body["application_template_id"])
    return {"result": add_build(world, environment, call.body)}


@route(
    "GET /api/v2/builds/{build_id}",
    "GET /ext/v0/cluster_environment_builds/{cluster_environment_build_id}",
)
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


@route("GET /api/v2/compute_templates/default/{cloud_id}")
def default_config(world, call):
    return {"result": nodes(the(world.clouds, *call.values)["id"], "m5.2xlarge")}


@route("POST /api/v2/compute_templates/search")
def computes(world, call):
    named = [c for c in world.computes.values() if c["name"] == call.body["name"]["equals"]]
    named = [c for c in named if call.body.get("cloud_id") in (None, c["config"]["cloud_id"])]
    version = len(named) if call.body.get("version") in (None, -1) else call.body["version"]
    visible = [c for c in named if call.body.get("include_anonymous") or not c["anonymous"]]
    return page(world, call, [compute for compute in visible if compute["version"] == version])


@route("POST /api/v2/compute_templates/")
def create_compute(world, call):
    body = call.body
    the(world.clouds, body["config"]["cloud_id"])
    name = body.get("name") or f"anonymous-{len(world.computes)}"
    if not body.get("new_version") and any(c["name"] == name for c in world.computes.values()):
        raise Refusal(409, "A compute config with this name already exists.")
    return {"result": world.add_compute(name, body["config"], body["anonymous"])}


@route(
    "GET /api/v2/compute_templates/{template_id}",
    "GET /ext/v0/cluster_computes/{cluster_compute_id}",
)
def compute(world, call):
    return {"result": the(world.computes, *call.values)}
