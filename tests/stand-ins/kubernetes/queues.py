"""What Kueue 0.19, AppWrapper 1.2 and MCAD 1.40 do with a `RayCluster`.

Whether there is room is up to the test.
"""

import copy
import json
import uuid

from kuberay import wanted_pods
from server import children, condition, owned

QUEUE, ELASTIC = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/elastic-job"
NO_QUOTA = "couldn't assign flavors to pod set head: insufficient unused quota for cpu in flavor f"
TOO_LARGE = (
    "insufficient quota for cpu in flavor f, current podset request (90) > maximum capacity (8)"
)
FLAVOUR = {"nodeSelector": {"flavour": "f"}, "tolerations": [{"key": "f", "operator": "Exists"}]}


def groups(job):
    spec = job["spec"]
    spec = spec["components"][0]["template"]["spec"] if "components" in spec else spec
    return [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]


def pod_sets(job):
    return [
        {
            "name": group.get("groupName", "head"),
            "count": wanted_pods(group) if "groupName" in group else 1,
            "template": group["template"],
        }
        for group in groups(job)
    ]


def compared(sets, is_elastic):
    """What Kueue compares of a job and its Workload. It overlooks selectors and the like."""

    def part(one):
        containers = [
            (c["image"], c.get("resources"), c.get("env"))
            for c in one["template"]["spec"]["containers"]
        ]
        return one["name"] if is_elastic else (one["name"], one["count"], containers)

    return json.dumps([*map(part, sets)], sort_keys=True)


def has(workload, kind):
    conditions = workload.get("status", {}).get("conditions", [])
    return any(one["type"] == kind and one["status"] == "True" for one in conditions)


def update(server, job, spec):
    meta, plural = job["metadata"], f"{job['kind'].lower()}s"
    rest = f"/{meta['name']}?fieldManager=kueue"
    server.call("PUT", plural, meta["namespace"], rest, {**job, "spec": spec})


def start(server, job):
    job = copy.deepcopy(job)
    if "components" in job["spec"]:
        job["spec"]["components"][0]["podSetInfos"] = [FLAVOUR for _ in groups(job)]
    else:
        for pod in (group["template"]["spec"] for group in groups(job)):
            pod["nodeSelector"] = {**pod.get("nodeSelector", {}), **FLAVOUR["nodeSelector"]}
            pod["tolerations"] = [*pod.get("tolerations", []), *FLAVOUR["tolerations"]]
    update(server, job, {**job["spec"], "suspend": False})


def stop(server, job, workload):
    """It puts back what the Workload has, and so undoes an edit of those fields."""
    job, sets = copy.deepcopy(job), workload["spec"]["podSets"] if workload else []
    if "components" in job["spec"]:
        job["spec"]["components"][0].pop("podSetInfos", None)
    elif len(sets) == len(groups(job)):
        for group, one in zip(groups(job), sets, strict=True):
            group["template"]["metadata"] = one["template"].get("metadata")
            for key in FLAVOUR:
                group["template"]["spec"][key] = one["template"]["spec"].get(key)
    update(server, job, {**job["spec"], "suspend": True})


def add_workload(server, job):
    meta = job["metadata"]
    if any("." in one["name"] for one in pod_sets(job)):
        return
    spec = {"queueName": meta["labels"][QUEUE], "podSets": pod_sets(job)}
    name, labels = f"{meta['name']}-{uuid.uuid4().hex[:5]}", {"kueue.x-k8s.io/job-uid": meta["uid"]}
    kind = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload"}
    server.create(
        "workloads", meta["namespace"], {**kind, "metadata": owned(job, name, labels), "spec": spec}
    )


def finish(server, workload):
    server.set_status(
        "workloads", workload, {"conditions": [condition("Finished", True, "OutOfSync")]}
    )


def schedule(server, workload, settings):
    """Returns whether it has its quota."""
    cpus = [
        one["template"]["spec"]["containers"][0].get("resources", {}).get("requests", {}).get("cpu")
        for one in workload["spec"]["podSets"]
    ]
    fits = has(workload, "QuotaReserved") or (settings.has_room and "90" not in cpus)
    admitted, why = workload["spec"]["active"] and fits, ("Pending", NO_QUOTA)
    why = (
        ("QuotaReserved", "Quota reserved")
        if admitted
        else ("ExceedsMaxQuota", TOO_LARGE)
        if "90" in cpus
        else why
    )
    conditions = [condition("QuotaReserved", admitted, *why)]
    if not workload["spec"]["active"] and settings.deactivated_for:
        conditions += [condition("Evicted", True, *settings.deactivated_for)]
    server.set_status("workloads", workload, {"conditions": conditions})
    return admitted


def grow(server, job, running, others, settings):
    """An elastic job waits for more quota with a second Workload, which then replaces the first."""
    counts = [
        [one["count"] for one in sets] for sets in (pod_sets(job), running["spec"]["podSets"])
    ]
    if others and schedule(server, others[0], settings):
        finish(server, running)
    elif not others and counts[0] > counts[1]:
        add_workload(server, job)


def kueue(server, job, world, settings):
    is_running, is_elastic = (
        not job["spec"].get("suspend"),
        ELASTIC in job["metadata"].get("annotations", {}),
    )
    if is_elastic and "schedulingGates" not in groups(job)[0]["template"]["spec"]:
        # Its webhook does this, and only as the job is created.
        for group in groups(job):
            group["template"]["spec"]["schedulingGates"] = [{"name": ELASTIC}]
        return update(server, job, job["spec"])
    own = [one for one in children(job, world["workloads"]) if not has(one, "Finished")]
    workload, *others = sorted(own, key=lambda one: not has(one, "QuotaReserved")) or [None]
    if others and (inactive := [one for one in own if not one["spec"]["active"]]):
        return [finish(server, one) for one in inactive]
    wanted = compared(pod_sets(job), is_elastic)
    is_current = workload and compared(workload["spec"]["podSets"], is_elastic) == wanted
    if is_running and not (
        is_current and workload["spec"]["active"] and has(workload, "QuotaReserved")
    ):
        stop(server, job, workload)
    elif not workload:
        add_workload(server, job)
    elif not is_current and has(workload, "QuotaReserved"):
        server.delete("workloads", workload)
    elif not is_current:
        server.patch("workloads", workload, {"spec": {"podSets": pod_sets(job)}})
    elif is_running and is_elastic:
        grow(server, job, workload, others, settings)
    elif schedule(server, workload, settings) and not is_running:
        start(server, job)


def create_cluster(server, wrapper, template, label):
    meta = template["metadata"]
    labels = {**meta.get("labels", {}), label: wrapper["metadata"]["name"]}
    meta = {**meta, **owned(wrapper, meta["name"], labels)}
    body = {**template, "apiVersion": "ray.io/v1", "metadata": meta}
    server.create("rayclusters", wrapper["metadata"]["namespace"], body)


def appwrapper(server, wrapper, world):
    """Its contents exist only while it is not suspended."""
    own, is_suspended = children(wrapper, world["rayclusters"]), wrapper["spec"].get("suspend")
    for cluster in own if is_suspended else []:
        server.delete("rayclusters", cluster)
    if not own and not is_suspended:
        template = wrapper["spec"]["components"][0]["template"]
        create_cluster(server, wrapper, template, "workload.codeflare.dev/appwrapper")
    server.set_status("appwrappers", wrapper, {"phase": "Suspended" if is_suspended else "Running"})


def mcad(server, wrapper, has_room):
    """It makes the items once, when it dispatches, and never looks at an edit."""
    if wrapper.get("status", {}).get("state") == "Running":
        return
    if not has_room:
        waits = {"type": "Backoff", "status": "True", "reason": "AppWrapperNotRunnable."}
        waits["message"] = "Insufficient resources to dispatch AppWrapper."
        return server.set_status(
            "appwrappers", wrapper, {"state": "Pending", "conditions": [waits]}
        )
    server.set_status("appwrappers", wrapper, {"state": "Running", "canrun": True})
    for item in wrapper["spec"]["resources"]["GenericItems"]:
        if item["generictemplate"]["kind"] == "RayCluster":
            create_cluster(server, wrapper, item["generictemplate"], "appwrapper.mcad.ibm.com")


def install_webhooks(server):
    """What the validating webhooks refuse in an update, as policies of the API server's own."""
    gated = "has({0}.template.spec.schedulingGates)".format
    rules = {
        "rayclusters": (
            f"!{gated('object.spec.headGroupSpec')}"
            f" || object.spec.workerGroupSpecs.all(g, {gated('g')})",
            "an elastic job must have the ElasticJobSchedulingGate",
        ),
        "appwrappers": (
            "object.spec.components[0].template == oldObject.spec.components[0].template",
            "attempt to change immutable field",
        ),
    }
    for name, (expression, message) in rules.items():
        rule = {
            "apiGroups": ["*"],
            "apiVersions": ["v1", "v1beta2"],
            "operations": ["UPDATE"],
            "resources": [name],
        }
        policy = {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": expression, "message": message}],
        }
        binding = {"policyName": name, "validationActions": ["Deny"]}
        for plural, spec in [("policies", policy), ("policybindings", binding)]:
            server.create(
                f"validatingadmission{plural}", "", {"metadata": {"name": name}, "spec": spec}
            )
