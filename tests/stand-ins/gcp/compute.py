"""Compute Engine."""

import copy
import json

import catalog
import networks
from discovery import merged
from errors import NotYet, Refusal, find, require
from filters import matches
from world import ROOT, as_mapping, check_labels, fingerprint, under

TEMPLATE = {"machineType": "n1-standard-1", "disks": [{"boot": True}], "networkInterfaces": [{}]}


def name_of(call):
    return "projects/{}/zones/{}/instances/{}".format(*call.values)


def operation(world, place, work, share=1.0):
    def outcome(refusal):
        if refusal is None:
            return {"status": "DONE"}
        error = {"errors": [{"code": refusal.reason, "message": refusal.message}]}
        return {"status": "DONE", "httpErrorStatusCode": refusal.status, "error": error}

    name = f"operation-{next(world.numbers)}"
    record = {"name": name, "status": "RUNNING", "selfLink": f"{ROOT}{place}/operations/{name}"}
    record.update({"zone": ROOT + place} if "/zones/" in place else {})
    return world.operation(f"{place}/operations/{name}", record, work, outcome, share)


def zonal(world, name, work, share=1.0):
    return operation(world, name.partition("/instances/")[0], work, share)


def get_operation(world, call):
    place = "projects/{}/zones/{}" if len(call.values) == 3 else "projects/{}/global"
    return find(world.operations, (place + "/operations/{}").format(*call.values))


def get_project(world, call):
    metadata = world.projects[call.values[0]]["metadata"]
    quotas = catalog.quotas(world, catalog.GLOBAL_QUOTAS)
    return {"name": call.values[0], "commonInstanceMetadata": metadata, "quotas": quotas}


def set_metadata(world, call):
    project = world.projects[call.values[0]]
    require("fingerprint" in call.body, "it could drop others' metadata")

    def check():
        if call.body["fingerprint"] != project["metadata"]["fingerprint"]:
            raise Refusal(412, "Supplied fingerprint does not match.", "conditionNotMet")

    def work():
        check()
        project["metadata"] = {**call.body, "fingerprint": fingerprint()}

    check()
    if len(json.dumps(as_mapping(call.body))) > world.settings.metadata_limit:
        raise Refusal(413, "The metadata is too large.", "fieldSizeTooLarge")
    return operation(world, f"projects/{call.values[0]}/global", work)


def attach_disks(world, name):
    """A boot disk is named after its instance, and one that has that name already is reused."""
    zone, _, own = name.partition("/instances/")
    for index, disk in enumerate(world.instances[name]["disks"]):
        params = disk.pop("initializeParams", {})
        default = f"{own}-{index}" if index else own
        if disk.get("type") != "SCRATCH" and "source" not in disk:
            disk["source"] = f"{zone}/disks/{params.get('diskName', default)}"
            world.disks.setdefault(disk["source"], params)


def filtered(world, call, prefix):
    found, expression = under(world.instances, prefix), call.query.get("filter", "")
    return {name: one for name, one in found.items() if matches(expression, one)}


def list_instances(world, call):
    prefix = "projects/{}/zones/{}/".format(*call.values)
    return world.page(call, "items", filtered(world, call, prefix))


def list_everywhere(world, call):
    page = world.page(call, "items", filtered(world, call, f"projects/{call.values[0]}/"))
    zones = {"zones/asia-east1-a": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
    for instance in page.get("items", []):
        zone = zones.setdefault("zones/" + instance["zone"].rpartition("/")[2], {"instances": []})
        zone["instances"].append(instance)
    return {**page, "items": zones}


def boot(world, name):
    instance, scheduling = world.instances[name], world.instances[name]["scheduling"]
    project, zone = name.split("/")[1:4:2]
    spot = scheduling.get("preemptible") or scheduling.get("provisioningModel") == "SPOT"
    if world.is_full(zone, spot):
        message = f"The zone '{zone}' does not have enough resources available."
        raise Refusal(503, message, "ZONE_RESOURCE_POOL_EXHAUSTED")
    is_worker = instance.get("labels", {}).get("ray-node-type") == "worker"
    real = world.settings.workers_have_hosts or not is_worker
    (host,) = world.hosts.taken.get(name) or world.hosts.take(name, 1, real)
    interface = instance["networkInterfaces"][0]
    keys = world.keys(project, as_mapping(instance.get("metadata", {})))
    keys = keys if networks.allows_ssh(world) else []
    host.boot(keys, "accessConfigs" in interface, world.variables)
    instance["status"], interface["networkIP"] = "RUNNING", host.ip
    for access in interface.get("accessConfigs", []):
        access["natIP"] = host.external


def insert(world, call):
    project, zone = call.values
    template = TEMPLATE if "sourceInstanceTemplate" in call.query else {}
    instance = copy.deepcopy({**template, **call.body})
    name = f"projects/{project}/zones/{zone}/instances/{instance['name']}"
    if typed := call.body.get("machineType"):
        require(f"zones/{zone}/machineTypes/" in typed, "the machine type is not the zone's")
    for accelerator in instance.get("guestAccelerators", []):
        require(f"zones/{zone}/" in accelerator["acceleratorType"], "the GPU is not the zone's")
    for key in TEMPLATE:
        require(instance.get(key), f"an instance needs {key}")
    check_labels(instance.get("labels", {}))
    scheduling = instance["scheduling"] = merged(instance.get("scheduling", {}))
    ends = "maxRunDuration" in scheduling or scheduling.get("provisioningModel") == "SPOT"
    require(ends or "instanceTerminationAction" not in scheduling, "nothing terminates it")
    catalog.check_instance(world, zone, instance)
    networks.check_interface(world, call.caller, project, instance["networkInterfaces"][0])
    is_flex = scheduling.get("provisioningModel") == "FLEX_START"

    def work():
        if world.instances.get(name) is instance and instance["status"] == "PENDING":
            raise NotYet
        if world.instances.get(name) is not instance or instance["status"] != "PROVISIONING":
            raise Refusal(400, "It was deleted meanwhile.", "OPERATION_CANCELED_BY_USER")
        try:
            is_shielded = "shieldedInstanceConfig" in instance
            world.enforce("compute.requireShieldedVm", not is_shielded)
            boot(world, name)
        except Refusal:
            del world.instances[name]
            raise
        attach_disks(world, name)
        world.made.append(name)

    def start():
        if name in world.instances:
            raise Refusal(409, f"The resource '{name}' already exists", "alreadyExists")
        world.check_quota()
        status = "PENDING" if is_flex else "PROVISIONING"
        instance.update(zone=f"{ROOT}projects/{project}/zones/{zone}", status=status)
        instance.setdefault("metadata", {})["fingerprint"] = fingerprint()
        instance["labelFingerprint"], world.instances[name] = fingerprint(), instance
        return zonal(world, name, work)

    return world.once(call, start)


def set_labels(world, call):
    instance = find(world.instances, name_of(call))
    check_labels(call.body.get("labels", {}))
    if call.body.get("labelFingerprint") != instance["labelFingerprint"]:
        raise Refusal(412, "Labels fingerprint either invalid or changed.", "conditionNotMet")
    instance["labelFingerprint"] = fingerprint()

    def work():
        instance.update(labels=call.body.get("labels", {}), labelFingerprint=fingerprint())

    return zonal(world, name_of(call), work, 0.25)


def set_instance_metadata(world, call):
    instance = find(world.instances, name_of(call))
    if call.body.get("fingerprint") != instance["metadata"]["fingerprint"]:
        raise Refusal(412, "Supplied fingerprint does not match.", "conditionNotMet")
    metadata = {**call.body, "fingerprint": fingerprint()}
    return zonal(world, name_of(call), lambda: instance.update(metadata=metadata), 0.25)


def halt(world, name):
    for host in world.hosts.taken.get(name, []):
        host.halt()
    if instance := world.instances.get(name):
        instance["status"] = "TERMINATED"
        for access in instance["networkInterfaces"][0].get("accessConfigs", []):
            access.pop("natIP", None)


def stop(world, call):
    name = name_of(call)
    find(world.instances, name)["status"] = "STOPPING"
    return zonal(world, name, lambda: halt(world, name))


def start(world, call):
    name = name_of(call)
    instance = find(world.instances, name)
    if instance["status"] != "TERMINATED":
        raise Refusal(400, f"The resource '{name}' is not ready", "resourceNotReady")

    def work():
        instance["status"] = "TERMINATED"
        boot(world, name)

    instance["status"] = "STAGING"
    return zonal(world, name, work)


def delete(world, call):
    name = name_of(call)
    instance = find(world.instances, name)

    def work():
        if world.instances.get(name) is instance:
            del world.instances[name]
            world.hosts.give_back(name)
            for disk in (disk for disk in instance["disks"] if disk.get("autoDelete")):
                world.disks.pop(disk.get("source"), None)

    instance["status"] = "STOPPING"
    return zonal(world, name, work)


METHODS = {
    "compute.projects.get": get_project,
    "compute.projects.setCommonInstanceMetadata": set_metadata,
    "compute.zoneOperations.get": get_operation,
    "compute.globalOperations.get": get_operation,
    "compute.instances.list": list_instances,
    "compute.instances.aggregatedList": list_everywhere,
    "compute.instances.get": lambda world, call: find(world.instances, name_of(call)),
    "compute.instances.insert": insert,
    "compute.instances.setLabels": set_labels,
    "compute.instances.setMetadata": set_instance_metadata,
    "compute.instances.stop": stop,
    "compute.instances.start": start,
    "compute.instances.delete": delete,
}
