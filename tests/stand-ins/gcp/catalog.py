"""What Compute Engine offers: machine types, accelerators, images and quotas."""

from errors import Refusal

GLOBAL_QUOTAS = {"CPUS_ALL_REGIONS": 1000, "GPUS_ALL_REGIONS": 0}
REGIONAL_QUOTAS = {
    **dict.fromkeys(["CPUS", "N2_CPUS", "INSTANCES", "IN_USE_ADDRESSES"], 1000),
    **{"PREEMPTIBLE_CPUS": 0, "NVIDIA_L4_GPUS": 1, "PREEMPTIBLE_NVIDIA_L4_GPUS": 0},
}


def last(link):
    return link.rpartition("/")[2]


def quotas(world, limits):
    usage = {"INSTANCES": len(world.instances)}
    return [
        {
            "metric": name,
            "limit": world.settings.quotas.get(name, limit),
            "usage": usage.get(name, 0),
        }
        for name, limit in limits.items()
    ]


def get_machine_type(world, call):
    zone, name = call.values[1:]
    if "-standard-" not in name or f"{zone} {name}" in world.settings.not_offered:
        raise Refusal(404, f"The machine type '{name}' was not found", "notFound")
    cpus = int(name.rpartition("-")[2])
    found = {"name": name, "guestCpus": cpus, "memoryMb": 4096 * cpus}
    if name.startswith("g2-"):
        found["accelerators"] = [{"guestAcceleratorType": "nvidia-l4", "guestAcceleratorCount": 1}]
    return found


def check_image(world, link):
    if last(link) in world.settings.missing_images:
        raise Refusal(404, f"The resource '{link}' was not found", "notFound")


def get_image(world, call):
    check_image(world, call.values[1])
    return {"name": f"{call.values[1]}-v20260101", "status": "READY"}


def check_instance(world, zone, instance):
    machine, gpus = last(instance["machineType"]), instance.get("guestAccelerators", [])
    if f"{zone} {machine}" in world.settings.not_offered:
        raise Refusal(400, f"Machine type with name '{machine}' does not exist in zone '{zone}'.")
    for link in (gpu["acceleratorType"] for gpu in gpus):
        if f"{zone} {last(link)}" in world.settings.not_offered:
            raise Refusal(404, f"The resource '{link}' was not found", "notFound")
    for disk in instance["disks"]:
        check_image(world, disk.get("initializeParams", {}).get("sourceImage", ""))

    scheduling = instance["scheduling"]
    is_spot = scheduling.get("preemptible") or scheduling.get("provisioningModel") == "SPOT"
    terminates = scheduling.get("onHostMaintenance", "TERMINATE" if is_spot else "") == "TERMINATE"
    if (gpus or machine.startswith("g2-")) and not terminates:
        raise Refusal(400, "Instances with guest accelerators do not support live migration.")
    if machine.startswith("e2-") and terminates and not is_spot:
        raise Refusal(400, "e2 instances do not support onHostMaintenance=TERMINATE.")


METHODS = {
    "compute.machineTypes.get": get_machine_type,
    "compute.images.get": get_image,
    "compute.images.getFromFamily": get_image,
    "compute.regions.get": lambda world, call: {"quotas": quotas(world, REGIONAL_QUOTAS)},
}
