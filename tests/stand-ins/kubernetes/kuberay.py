"""What KubeRay's operator does, as far as a client can see it. It follows 1.1.1 and 1.7.0.

Like the real one, it restarts no pod for a new template unless the strategy is `Recreate`, leaves
the pods of a removed group, goes on saying `ready` once it has, and answers a spec that it refuses
with only an Event. Of the autoscaler it has nothing.
"""

import base64
import copy
import hashlib
import json
import uuid

from server import Refused, children, condition, owned

DEFAULT_PORTS = {"gcs-server": 6379, "dashboard": 8265, "client": 10001, "serve": 8000}
HASH = "ray.io/upgrade-strategy-recreate-hash"
CLEANS_REDIS = "ray.io/gcs-ft-redis-cleanup-finalizer"
# The versions of clusters for which an Event was sent.
reported = set()


def is_ready(pod):
    return ("Ready", "True") in [
        (c["type"], c["status"]) for c in pod["status"].get("conditions", [])
    ]


def wanted_pods(group):
    replicas = min(max(group.get("replicas", 0), group["minReplicas"]), group["maxReplicas"])
    return replicas * group.get("numOfHosts", 1)


def service_name(cluster):
    own = cluster["spec"]["headGroupSpec"].get("headService", {}).get("metadata", {})
    return own.get("name", f"{cluster['metadata']['name']}-head-svc")


def problem(spec):
    head = spec["headGroupSpec"]
    variables = [one["name"] for one in head["template"]["spec"]["containers"][0].get("env", [])]
    if "REDIS_USERNAME" in variables:
        return "cannot set redis username in rayStartParams or environment variables"
    if "labels" in head.get("rayStartParams", {}):
        return "rayStartParams['labels'] is not supported for Head group"
    has_own_timeout = any("idleTimeoutSeconds" in one for one in spec.get("workerGroupSpecs", []))
    if has_own_timeout and spec.get("autoscalerOptions", {}).get("version") != "v2":
        return "idleTimeoutSeconds is set, but autoscaler v2 is not enabled"


def refuse(server, cluster, why):
    meta = cluster["metadata"]
    if meta["resourceVersion"] not in reported:
        message = f"The RayCluster spec is invalid {meta['namespace']}/{meta['name']}: {why}"
        server.add_event(cluster, "Warning", "InvalidRayClusterSpec", message)
        reported.add(meta["resourceVersion"])


def spec_hash(spec):
    spec = copy.deepcopy(spec)
    spec.pop("upgradeStrategy", None)
    for group in spec.get("workerGroupSpecs", []):
        for key in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(key, None)
    return hashlib.sha1(json.dumps(spec, sort_keys=True).encode()).hexdigest()


def create_pod(server, cluster, group):
    name, group_name = cluster["metadata"]["name"], group.get("groupName", "headgroup")
    kind, pod = "worker" if "groupName" in group else "head", copy.deepcopy(group["template"])
    labels = {"ray.io/cluster": name, "ray.io/node-type": kind, "ray.io/group": group_name}
    labels.update({"ray.io/is-ray-node": "yes", **pod.get("metadata", {}).get("labels", {})})
    own_name = f"{name}-{group_name.lower()}-{uuid.uuid4().hex[:5]}"
    pod["metadata"] = {**pod.get("metadata", {}), **owned(cluster, own_name, labels)}
    pod["metadata"].setdefault("annotations", {})[HASH] = spec_hash(cluster["spec"])
    # It is bound at once, and has no grace period, since no kubelet would confirm its end.
    pod["spec"].update(nodeName="node", terminationGracePeriodSeconds=0, schedulingGates=None)
    ray = pod["spec"]["containers"][0]
    ray["args"] = [
        " ".join(f"--{key}={value}" for key, value in group.get("rayStartParams", {}).items())
    ]
    if (auth := cluster["spec"].get("authOptions", {})).get("mode") == "token":
        source = {"valueFrom": {"secretKeyRef": {"name": name, "key": "auth_token"}}}
        # Ray would ask the API server about each token, and accept that of the user `dev`.
        source = {"value": "dev-token"} if auth.get("enableK8sTokenAuth") else source
        if all(one["name"] != "RAY_AUTH_MODE" for one in ray.setdefault("env", [])):
            ray["env"].append({"name": "RAY_AUTH_MODE", "value": "token"})
        if all(one["name"] != "RAY_AUTH_TOKEN" for one in ray["env"]):
            ray["env"].append({"name": "RAY_AUTH_TOKEN", **source})
    # Strict, so that a template that the CRD takes must also make a sound pod.
    server.call("POST", "pods", cluster["metadata"]["namespace"], "?fieldValidation=Strict", pod)


def create_surroundings(server, cluster, world):
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    if not children(cluster, world["services"]):
        declared = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0].get(
            "ports"
        )
        ports = {p["name"]: p["containerPort"] for p in declared or []} or DEFAULT_PORTS
        spec = {
            "clusterIP": "None",
            "ports": [{"name": key, "port": port} for key, port in ports.items()],
        }
        spec["selector"] = {"ray.io/cluster": name, "ray.io/node-type": "head"}
        server.create(
            "services", namespace, {"metadata": owned(cluster, service_name(cluster)), "spec": spec}
        )
    owned_secrets = [secret["metadata"]["name"] for secret in children(cluster, world["secrets"])]
    if "authOptions" in cluster["spec"] and name not in owned_secrets:
        data = {"auth_token": base64.b64encode(f"ray-token-{uuid.uuid4().hex}".encode()).decode()}
        server.create("secrets", namespace, {"metadata": owned(cluster, name), "data": data})


def finalize(server, cluster, world):
    """The pod that cleans Redis starts only if the Secret with the password is still there."""
    source = cluster["spec"]["gcsFaultToleranceOptions"].get("redisPassword", {}).get("valueFrom")
    names = [secret["metadata"]["name"] for secret in world["secrets"]]
    if not source or source["secretKeyRef"]["name"] in names:
        server.patch("rayclusters", cluster, {"metadata": {"finalizers": None}})


def reconcile(server, cluster, world, is_old):
    if "deletionTimestamp" in cluster["metadata"]:
        return finalize(server, cluster, world)
    if "gcsFaultToleranceOptions" in cluster["spec"] and "finalizers" not in cluster["metadata"]:
        server.patch("rayclusters", cluster, {"metadata": {"finalizers": [CLEANS_REDIS]}})
    spec, pods, failure = cluster["spec"], children(cluster, world["pods"]), None
    if why := not is_old and problem(spec):
        return refuse(server, cluster, why)
    if spec.get("upgradeStrategy", {}).get("type") == "Recreate":
        heads = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/node-type"] == "head"]
        if any(head["metadata"]["annotations"][HASH] != spec_hash(spec) for head in heads):
            for pod in pods:
                server.delete("pods", pod)
            return
    create_surroundings(server, cluster, world)
    workers = spec.get("workerGroupSpecs", [])
    for group, count in [(spec["headGroupSpec"], 1), *((g, wanted_pods(g)) for g in workers)]:
        name = group.get("groupName", "headgroup")
        own = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/group"] == name]
        count = 0 if spec.get("suspend") else count
        for pod in (
            own[count:] if spec.get("suspend") or not spec.get("enableInTreeAutoscaling") else []
        ):
            server.delete("pods", pod)
        try:
            for _ in range(count - len(own)):
                create_pod(server, cluster, group)
        except Refused as refusal:
            failure = refusal.message

    desired, ready = sum(map(wanted_pods, workers)), sum(map(is_ready, pods))
    state = cluster.get("status", {}).get("state")
    if spec.get("suspend") and not pods:
        state = "suspended"
    elif is_old and failure:
        state = "failed"
    elif pods and ready == len(pods) and (is_old or ready == desired + 1):
        state = "ready"
    status = {
        "state": state,
        "availableWorkerReplicas": max(ready - 1, 0),
        "desiredWorkerReplicas": desired,
    }
    if is_old:
        status.update({"head": {"serviceIP": "None"}, **({"reason": failure} if failure else {})})
    else:
        failed = failure and [condition("ReplicaFailure", True, "FailedCreateHeadPod", failure)]
        status.update(head={"serviceName": service_name(cluster)}, conditions=failed)
    if any(cluster.get("status", {}).get(key) != value for key, value in status.items()):
        status["observedGeneration"] = cluster["metadata"]["generation"]
    server.set_status("rayclusters", cluster, status)
