"""OS Login. Every account has the user name `rig`, once it has registered a key."""

from errors import Refusal


def profile(world, call):
    if call.values[0] != call.caller:
        raise Refusal(403, "End user credentials must match the user in the request.", "forbidden")
    keys = world.os_login.get(call.caller)
    if not keys:
        return {"name": "1"}
    return {
        "name": "1",
        "posixAccounts": [{"username": "other"}, {"username": "rig", "primary": True}],
        "sshPublicKeys": {str(index): {"key": key} for index, key in enumerate(keys)},
    }


def import_key(world, call):
    world.os_login.setdefault(call.caller, []).append(call.body["key"])
    return {"loginProfile": profile(world, call)}


METHODS = {
    "oslogin.users.getLoginProfile": profile,
    "oslogin.users.importSshPublicKey": import_key,
}
