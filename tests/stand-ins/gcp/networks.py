"""Subnets, Cloud NAT, firewall rules and Shared VPC."""

from errors import Refusal, find
from world import ROOT

RULES = {
    "ssh": ({"IPProtocol": "tcp", "ports": ["22"]}, "0.0.0.0/0"),
    "iap": ({"IPProtocol": "tcp", "ports": ["22"]}, "35.235.240.0/20"),
    "internal": ({"IPProtocol": "tcp", "ports": ["0-65535"]}, "10.0.0.0/8"),
}


def subnets(world, project, region):
    return {
        network: {
            "name": network,
            "network": f"{ROOT}projects/{project}/global/networks/{network}",
            "selfLink": f"{ROOT}projects/{project}/regions/{region}/subnetworks/{network}",
            "purpose": "REGIONAL_MANAGED_PROXY" if network == "proxies" else "PRIVATE",
            "ipCidrRange": "10.88.0.0/20",
        }
        for network in world.projects[project]["networks"]
    }


def list_subnets(world, call):
    in_order = enumerate(subnets(world, *call.values).values())
    return world.page(call, "items", {str(index): subnet for index, subnet in in_order})


def list_usable(world, call):
    usable = {
        one["selfLink"]: {"subnetwork": one["selfLink"], "network": one["network"]}
        for region in ("asia-east1", "us-west1")
        for one in subnets(world, call.values[0], region).values()
    }
    return world.page(call, "items", usable)


def get_host(world, call):
    host = world.projects[call.values[0]].get("host")
    return {"name": host} if host else {}


def may_use(world, email, project):
    return email in world.settings.network_users or world.logins.may(email, project, "compute.")


def held_permissions(world, call):
    return call.body if may_use(world, call.caller, call.values[0]) else {}


def check_interface(world, email, project, interface):
    world.enforce("compute.vmExternalIpAccess", "accessConfigs" in interface)
    owner = interface.get("subnetwork", "").partition("projects/")[2].partition("/")[0]
    if owner != project and owner in world.projects and not may_use(world, email, owner):
        raise Refusal(403, "Required 'compute.subnetworks.use' permission", "forbidden")


def list_routers(world, call):
    nat = {"name": "nat", "sourceSubnetworkIpRangesToNat": "ALL_SUBNETWORKS_ALL_IP_RANGES"}
    networks = f"{ROOT}projects/{call.values[0]}/global/networks/"
    routers = {
        name: {"name": name, "network": networks + name, "nats": [nat]}
        for name in world.settings.nat_networks
        if name in world.projects[call.values[0]]["networks"]
    }
    return world.page(call, "items", routers)


def get_firewalls(world, call):
    rules = [
        {"name": name, "allowed": [RULES[name][0]], "sourceRanges": [RULES[name][1]]}
        for name in world.settings.firewall
    ]
    return {"firewalls": rules} if rules else {}


def allows_ssh(world):
    """The rig's hosts have no firewall, so one behind a closed port accepts no key."""
    return bool({"ssh", "iap"} & {*world.settings.firewall})


METHODS = {
    "compute.subnetworks.list": list_subnets,
    "compute.subnetworks.get": lambda w, call: find(subnets(w, *call.values[:2]), call.values[2]),
    "compute.subnetworks.listUsable": list_usable,
    "compute.subnetworks.testIamPermissions": held_permissions,
    "compute.projects.getXpnHost": get_host,
    "compute.routers.list": list_routers,
    "compute.networks.getEffectiveFirewalls": get_firewalls,
}
