"""The TPU API: nodes and queued resources."""

import copy
import math
import re

from errors import Refusal, find, require
from world import check_labels, under

CODES = {400: 3, 404: 5, 429: 8}
ONE_CORE_A_CHIP = ("v5litepod", "v6e")


def place(call):
    return "projects/{}/locations/{}".format(*call.values)


def operation(world, parent, work, share=1.0):
    def outcome(refusal):
        if refusal is None:
            return {"done": True, "response": {}}
        return {"done": True, "error": {"code": CODES[refusal.status], "message": refusal.message}}

    name = f"{parent}/operations/operation-{next(world.numbers)}"
    return world.operation(name, {"name": name, "done": False}, work, outcome, share)


def complete(node):
    """Google fills in the type where it is given a topology. Returns the number of hosts."""
    require("runtimeVersion" in node, "a node needs a runtimeVersion")
    check_labels(node.get("labels", {}))
    if config := node.get("acceleratorConfig"):
        generation = config["type"].lower().replace("_", "")
        chips = math.prod(map(int, config["topology"].split("x")))
        node["acceleratorType"] = f"{generation}-{chips * (2 - (generation in ONE_CORE_A_CHIP))}"
    generation, size = node["acceleratorType"].split("-")
    return 1 if int(size) <= 8 else int(size) // (4 if generation in ONE_CORE_A_CHIP else 8)


def boot(world, name):
    node = world.nodes[name]
    hosts = world.hosts.taken.get(name) or world.hosts.take(name, complete(node))
    keys = world.keys(name.split("/")[1], node.get("metadata", {}))
    node["state"], node["networkEndpoints"] = "READY", []
    for index, host in enumerate(hosts):
        # On a real host, Ray asks the metadata server for these.
        variables = {"TPU_NAME": name.rpartition("/")[2], "TPU_WORKER_ID": index}
        external = node.get("networkConfig", {}).get("enableExternalIps")
        host.boot(keys, external, {**world.variables, **variables})
        access = {"externalIp": host.external} if external else {}
        node["networkEndpoints"].append({"ipAddress": host.ip, "accessConfig": access})


def check_new(table, name):
    last = name.rpartition("/")[2]
    require(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", last), f"{last} cannot be a name")
    if name in table:
        raise Refusal(409, f"Resource '{name}' already exists", "alreadyExists")


def create(world, call):
    name = f"{place(call)}/nodes/{call.query['nodeId']}"
    node = {**copy.deepcopy(call.body), "name": name, "state": "CREATING"}
    complete(node)

    def work():
        if node["state"] != "CREATING":
            raise Refusal(400, "It was deleted meanwhile.")
        if world.is_full(call.values[1], any(node.get("schedulingConfig", {}).values())):
            del world.nodes[name]
            raise Refusal(429, f"There is no more capacity in the zone {call.values[1]}")
        boot(world, name)
        world.made.append(name)

    def start():
        check_new(world.nodes, name)
        world.check_quota()
        world.nodes[name] = node
        return operation(world, place(call), work)

    return world.once(call, start)


def change(world, call, state, work, share=1.0):
    """A node takes one change at a time."""
    name = f"{place(call)}/nodes/{call.values[2]}"
    node = find(world.nodes, name)
    if name in world.busy:
        raise Refusal(409, "unable to queue the operation", "aborted")

    def finish():
        world.busy.remove(name)
        if world.nodes.get(name) is node:
            work(name, node)

    world.busy.add(name)
    node["state"] = state or node["state"]
    return operation(world, place(call), finish, share)


def patch(world, call):
    require(call.query["updateMask"] == "labels", "only labels can be changed here")
    check_labels(call.body["labels"])
    return change(world, call, None, lambda _, node: node.update(labels=call.body["labels"]), 0.25)


def halt(world, name, state):
    world.nodes[name]["state"] = state
    for host in world.hosts.taken.get(name, []):
        host.halt()


def stop(world, call):
    if len(get_node(world, call).get("networkEndpoints", [])) > 1:
        raise Refusal(400, "Stopping a TPU pod is not supported.")
    return change(world, call, "STOPPING", lambda name, _: halt(world, name, "STOPPED"))


def remove(world, name):
    world.nodes.pop(name, None)
    world.hosts.give_back(name)


def delete(world, call):
    require("queuedResource" not in get_node(world, call), "its queued resource must be deleted")
    return change(world, call, "DELETING", lambda name, _: remove(world, name))


def node_name(queued):
    (spec,) = queued["tpu"]["nodeSpec"]
    return f"{spec['parent']}/nodes/{spec['nodeId']}"


def enqueue(world, call):
    name = f"{place(call)}/queuedResources/{call.query['queuedResourceId']}"
    queued = {**call.body, "name": name, "state": {"state": "WAITING_FOR_RESOURCES"}}
    node = copy.deepcopy(queued["tpu"]["nodeSpec"][0]["node"])
    complete(node)

    def arrive():
        if queued["state"]["state"] != "WAITING_FOR_RESOURCES":
            return
        if not world.settings.queue_is_open or call.values[1] in world.settings.full_queues:
            return world.later(arrive)
        queued["state"] = {"state": "ACTIVE"}
        world.nodes[node_name(queued)] = {**node, "name": node_name(queued), "queuedResource": name}
        boot(world, node_name(queued))
        world.made.append(node_name(queued))

    def start():
        check_new(world.queued, name)
        world.queued[name] = queued
        world.later(arrive, 3)
        return operation(world, place(call), lambda: None)

    return world.once(call, start)


def dequeue(world, call):
    name = f"{place(call)}/queuedResources/{call.values[2]}"
    queued = find(world.queued, name)
    require(node_name(queued) not in world.nodes or call.query.get("force") == "true", "it is used")

    def work():
        if world.queued.get(name) is queued:
            del world.queued[name]
            remove(world, node_name(queued))

    queued["state"] = {"state": "DELETING"}
    return operation(world, place(call), work)


def get_node(world, call):
    return find(world.nodes, f"{place(call)}/nodes/{call.values[2]}")


METHODS = {
    f"tpu.projects.locations.{method}": handler
    for method, handler in {
        "operations.get": lambda w, c: find(w.operations, f"{place(c)}/operations/{c.values[2]}"),
        "nodes.list": lambda w, c: w.page(c, "nodes", under(w.nodes, place(c) + "/")),
        "nodes.get": get_node,
        "nodes.create": create,
        "nodes.patch": patch,
        "nodes.stop": stop,
        "nodes.start": lambda w, c: change(w, c, "STARTING", lambda name, _: boot(w, name)),
        "nodes.delete": delete,
        "queuedResources.list": lambda w, c: w.page(
            c, "queuedResources", under(w.queued, place(c) + "/")
        ),
        "queuedResources.create": enqueue,
        "queuedResources.delete": dequeue,
    }.items()
}
