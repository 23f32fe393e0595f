"""Resource Manager and IAM."""

import copy
import time

from errors import Refusal, find, require
from world import fingerprint, new_project


def create(world, call):
    name, key = call.body["projectId"], f"operations/cp.{next(world.numbers)}"
    if name in world.projects:
        raise Refusal(409, "Requested entity already exists", "alreadyExists")

    def work():
        world.projects[name] = new_project(name, call.caller)

    return world.operation(key, {"name": key}, work, lambda _: {"done": True})


def get_policy(world, call):
    """A client that does not ask for version 3 is not shown the conditions."""
    policy = copy.deepcopy(world.projects[call.values[0]]["policy"])
    if (call.body or {}).get("options", {}).get("requestedPolicyVersion") != 3:
        policy["version"] = 1
        for binding in policy["bindings"]:
            binding["role"] += "_withcond_1" if binding.pop("condition", None) else ""
    return policy


def set_policy(world, call):
    project, policy = world.projects[call.values[0]], call.body["policy"]
    require("etag" in policy and policy.get("version") == 3, "it could drop others' bindings")
    if policy["etag"] != project["policy"]["etag"]:
        raise Refusal(409, "There were concurrent policy changes.", "aborted")
    for member in (member for binding in policy["bindings"] for member in binding["members"]):
        kind, email = member.split(":")
        if kind == "serviceAccount" and email not in project["accounts"]:
            raise Refusal(400, f"Service account {email} does not exist.")
    project["policy"] = {**policy, "etag": fingerprint()}
    world.policy_changed_at = time.time()
    return project["policy"]


def held_permissions(world, call):
    asked = call.body["permissions"]
    held = [name for name in asked if world.logins.may(call.caller, call.values[0], name)]
    return {"permissions": held} if held else {}


def create_account(world, call):
    world.enforce("iam.disableServiceAccountCreation", True)
    name = call.values[0]
    accounts = world.projects[name]["accounts"]
    email = f"{call.body['accountId']}@{name}.iam.gserviceaccount.com"
    if email in accounts:
        raise Refusal(409, f"Service account {email} already exists", "alreadyExists")
    accounts[email] = {"email": email, "projectId": name}
    return accounts[email]


def get_account(world, call):
    return find(world.projects[call.values[0]]["accounts"], call.values[1])


def get_operation(world, call):
    return find(world.operations, f"operations/{call.values[0]}")


METHODS = {
    "cloudresourcemanager.projects.get": lambda w, call: w.projects[call.values[0]]["record"],
    "cloudresourcemanager.projects.create": create,
    "cloudresourcemanager.projects.getIamPolicy": get_policy,
    "cloudresourcemanager.projects.setIamPolicy": set_policy,
    "cloudresourcemanager.projects.testIamPermissions": held_permissions,
    "cloudresourcemanager.operations.get": get_operation,
    "iam.projects.serviceAccounts.get": get_account,
    "iam.projects.serviceAccounts.create": create_account,
}
