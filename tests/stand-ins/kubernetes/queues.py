"""What Kueue 0.19 and MCAD 1.40 do with a `RayCluster`. Whether there is room is up to the test."""

import copy
import hashlib
import json

from kuberay import wanted_pods
from server import children, condition, owned

NO_QUOTA = "couldn't assign flavors to pod set head: insufficient unused quota for cpu in flavor f"
FLAVOUR = {"nodeSelector": {"flavour": "f"}, "tolerations": [{"key": "f", "operator": "Exists"}]}


def groups(spec):
    return [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]


def digest(spec):
    """Of what Kueue compares: each group's size and containers."""
    parts = [
        ("groupName" not in g or wanted_pods(g), g["template"]["spec"]["containers"])
        for g in groups(spec)
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


def set_admitted(server, cluster, admitted):
    """It writes its flavour into the pod templates, and takes it out again."""
    spec = copy.deepcopy(cluster["spec"])
    for group in groups(spec):
        pod = group["template"]["spec"]
        others = [one for one in pod.get("tolerations", []) if one not in FLAVOUR["tolerations"]]
        pod["tolerations"] = others + (FLAVOUR["tolerations"] if admitted else [])
        pod.get("nodeSelector", {}).pop("flavour", None)
        pod["nodeSelector"] = {
            **pod.get("nodeSelector", {}),
            **(FLAVOUR["nodeSelector"] if admitted else {}),
        }
    body = {**cluster, "spec": {**spec, "suspend": not admitted}}
    meta = cluster["metadata"]
    server.call(
        "PUT", "rayclusters", meta["namespace"], f"/{meta['name']}?fieldManager=kueue", body
    )


def kueue(server, cluster, world, has_room):
    meta, is_running = cluster["metadata"], not cluster["spec"].get("suspend")
    name = f"raycluster-{meta['name']}-{digest(cluster['spec'])}"
    workload = next(iter(children(cluster, world["workloads"])), None)
    is_current = workload and workload["metadata"]["name"] == name
    was_admitted = (
        is_current and workload.get("status", {}).get("conditions", [{}])[0].get("status") == "True"
    )
    admitted = bool(is_current and workload["spec"]["active"] and (was_admitted or has_room))
    if is_running and not admitted:
        set_admitted(server, cluster, False)
    elif workload and not is_current:
        server.delete("workloads", workload)
    elif not workload:
        sets = [
            {"name": g.get("groupName", "head"), "template": g["template"]}
            for g in groups(cluster["spec"])
        ]
        spec = {"queueName": meta["labels"]["kueue.x-k8s.io/queue-name"], "podSets": sets}
        labels = {"kueue.x-k8s.io/job-uid": meta["uid"]}
        kind = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload"}
        body = {**kind, "metadata": owned(cluster, name, labels), "spec": spec}
        server.create("workloads", meta["namespace"], body)
    else:
        words = ("QuotaReserved", "Quota reserved") if admitted else ("Pending", NO_QUOTA)
        conditions = [condition("QuotaReserved", admitted, *words)]
        server.set_status("workloads", workload, {"conditions": conditions})
        if admitted and not is_running:
            set_admitted(server, cluster, True)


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
        body = {**item["generictemplate"]}
        if body["kind"] == "RayCluster":
            meta = body["metadata"]
            labels = {
                **meta.get("labels", {}),
                "appwrapper.mcad.ibm.com": wrapper["metadata"]["name"],
            }
            body.update(
                apiVersion="ray.io/v1", metadata={**meta, **owned(wrapper, meta["name"], labels)}
            )
            server.create("rayclusters", wrapper["metadata"]["namespace"], body)
