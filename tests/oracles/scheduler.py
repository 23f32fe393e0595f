"""Seeded scaling cases as JSON, each with what the scheduler of the installed Ray makes of it.

Usage: scheduler.py cases COUNT | scheduler.py large NODES REQUESTS (ask | skip)
"""

import json
import logging
import random
import sys
import time

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated import autoscaler_pb2 as pb
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

ZONES = ["a", "b", "c"]


def node_type(rng):
    resources = {"CPU": rng.choice([1, 2, 4, 8, 16, 64])}
    if rng.random() < 0.35:
        resources["GPU"] = rng.choice([1, 2, 4, 8])
    if rng.random() < 0.3:
        resources["disk"] = rng.choice([1, 2, 10])
    least = rng.choice([0, 0, 0, 1, 2])
    most = least + rng.choice([1, 3, 10, 50, 50])
    labels = {"zone": rng.choice(ZONES)}
    return {"resources": resources, "labels": labels, "min": least, "max": most}


def request(rng):
    resources = {"CPU": rng.choice([0.25, 0.5, 1, 1, 1, 2, 3, 4, 8, 32])}
    if rng.random() < 0.25:
        resources["GPU"] = rng.choice([0.5, 1, 1, 2, 4])
    if rng.random() < 0.15:
        resources["disk"] = rng.choice([1, 2])
    found = {"resources": resources}
    if rng.random() < 0.15:
        values, negated = rng.sample(ZONES, rng.randint(1, 2)), rng.random() < 0.4
        found["selectors"] = [[{"label": "zone", "values": values, "negated": negated}]]
    return found


def group(rng, number):
    strategy = rng.choice(["apart", "together", None])
    mark = {strategy: f"group{number}="} if strategy else {}
    return [{"resources": request(rng)["resources"], **mark} for _ in range(rng.randint(1, 4))]


def node(rng, name, resources):
    """One that is launching has nothing available yet."""
    if rng.random() < 0.25:
        return {"type": name, "available": None}
    share = rng.choice([0, 0, 0.5, 1])
    return {"type": name, "available": {key: have * share for key, have in resources.items()}}


def distinct(requests):
    return list({json.dumps(one, sort_keys=True): one for one in requests}.values())


def small_case(seed):
    rng = random.Random(seed)
    types = {f"t{index}": node_type(rng) for index in range(rng.randint(1, 5))}
    nodes = [
        node(rng, name, spec["resources"])
        for name, spec in types.items()
        for _ in range(min(rng.choice([0, 0, 1, 3]), spec["max"]))
    ]
    least = len(nodes) + sum(spec["min"] for spec in types.values())
    shapes = distinct(request(rng) for _ in range(rng.randint(0, 5)))
    floor = [[{"resources": request(rng)["resources"]}, rng.randint(1, 20)]]
    return {
        "types": types,
        "max_workers": least + rng.choice([5, 20, 200, 200]),
        "nodes": nodes,
        "demand": {
            "requests": [[shape, rng.choice([1, 2, 5, 20])] for shape in shapes],
            "groups": [group(rng, number) for number in range(rng.choice([0, 0, 1, 2]))],
            "floor": floor if rng.random() < 0.2 else [],
        },
    }


def large_case(nodes, requests):
    rng = random.Random(1)
    types = {f"t{index}": {**node_type(rng), "min": 0, "max": nodes} for index in range(10)}
    names = [rng.choice(list(types)) for _ in range(nodes)]
    shapes = distinct(request(rng) for _ in range(1000))[:100]
    return {
        "types": types,
        "max_workers": 2 * nodes,
        "nodes": [node(rng, name, types[name]["resources"]) for name in names],
        "demand": {"requests": [[shape, requests // len(shapes)] for shape in shapes]},
    }


def to_proto(one):
    message = pb.ResourceRequest(resources_bundle=one["resources"])
    for conditions in one.get("selectors", []):
        selector = message.label_selectors.add()
        for condition in conditions:
            selector.label_constraints.add(
                label_key=condition["label"],
                operator=2 if condition["negated"] else 1,
                label_values=condition["values"],
            )
    for key, kind in [("apart", "anti_affinity"), ("together", "affinity")]:
        if key in one:
            getattr(message.placement_constraints.add(), kind).label_name = one[key][:-1]
    return message


def instance(number, spec, name, available, kind=NodeKind.WORKER):
    joined = available is not None
    state = pb.NodeState(
        total_resources=spec["resources"], available_resources=available, labels=spec["labels"]
    )
    record = Instance(
        instance_id=str(number),
        instance_type=name,
        node_kind=kind,
        status=Instance.RAY_RUNNING if joined else Instance.ALLOCATED,
    )
    return AutoscalerInstance(str(number), state if joined else None, record)


def ask_ray(case):
    head = {"resources": {}, "labels": {}, "min": 0, "max": 1}
    types, demand = {**case["types"], "head": head}, case["demand"]

    def counted(key):
        pairs = demand.get(key, [])
        return [pb.ResourceRequestByCount(request=to_proto(one), count=n) for one, n in pairs]

    groups = [
        pb.GangResourceRequest(requests=map(to_proto, bundles), details=str(index))
        for index, bundles in enumerate(demand.get("groups", []))
    ]
    workers = [
        instance(number, types[one["type"]], one["type"], one["available"])
        for number, one in enumerate(case["nodes"])
    ]
    floor = [pb.ClusterResourceConstraint(resource_requests=counted("floor"))]
    question = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            name: NodeTypeConfig(
                name, spec["min"], spec["max"], resources=spec["resources"], labels=spec["labels"]
            )
            for name, spec in types.items()
        },
        max_num_nodes=case["max_workers"] + 1,
        resource_requests=counted("requests"),
        gang_resource_requests=groups,
        cluster_resource_constraints=floor if demand.get("floor") else [],
        current_instances=[instance(-1, head, "head", {}, NodeKind.HEAD), *workers],
    )
    start = time.perf_counter()
    reply = ResourceDemandScheduler().schedule(question)
    seconds = time.perf_counter() - start
    unmet = reply.infeasible_resource_requests
    return {
        "seconds": seconds,
        "launched": sum(launch.count for launch in reply.to_launch),
        "requests": [unmet.count(to_proto(one)) for one, _ in demand["requests"]],
        "groups": [int(one.details) for one in reply.infeasible_gang_resource_requests],
        "floor": bool(reply.infeasible_cluster_resource_constraints),
    }


def main():
    logging.disable(logging.CRITICAL)
    if sys.argv[1] == "cases":
        cases = [small_case(seed) for seed in range(int(sys.argv[2]))]
    else:
        cases = [large_case(int(sys.argv[2]), int(sys.argv[3]))]
    for case in cases:
        case["ray"] = None if sys.argv[-1] == "skip" else ask_ray(case)
    json.dump(cases, sys.stdout)


main()
