"""IAM's decision, with the resources, conditions and `PassRole` that moto does not check."""

import json
from fnmatch import fnmatchcase

from errors import Refusal
from judge import ACCOUNT
from moto.iam.models import iam_backends

EC2_TYPES = {"i": "instance", "sg": "security-group", "sir": "spot-instances-request"}
LAUNCH_USES = ["image", "subnet", "security-group", "key-pair", "volume", "network-interface"]


def listed(value):
    return value if isinstance(value, list) else [value]


def statements_of(policy):
    if isinstance(policy, dict):
        policy = policy["policy_document"]
    elif not isinstance(policy, str):
        policy = next(version.document for version in policy.versions if version.is_default)
    return listed(json.loads(policy)["Statement"])


def holds(operator, key, wanted, context):
    if operator == "Null":
        return (key not in context) == (wanted == "true")
    assert operator == "StringEquals", f"the stand-in has no `{operator}`"
    return context.get(key) in listed(wanted)


def allows(statement, action, resource, context):
    def matches(key, value):
        return any(fnmatchcase(value, pattern) for pattern in listed(statement[key]))

    assert statement["Effect"] == "Allow"
    if "NotResource" in statement:
        covers = not matches("NotResource", resource)
    else:
        covers = matches("Resource", resource)
    conditions = statement.get("Condition", {}).items()
    return (
        matches("Action", action)
        and covers
        and all(holds(test, *pair, context) for test, keys in conditions for pair in keys.items())
    )


def ec2_needs(moto, call):
    given, action = call.input, f"ec2:{call.action}"

    def arn(kind, name="new"):
        return f"arn:aws:ec2:{call.region}:{ACCOUNT}:{kind}/{name}"

    new = {"RunInstances": {"instance": {}}, "ImportKeyPair": {"key-pair": {}}}.get(call.action, {})
    for specification in given.get("TagSpecifications", []):
        kind = specification["ResourceType"]
        new[kind] = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in specification["Tags"]}
        yield "ec2:CreateTags", arn(kind), {**new[kind], "ec2:CreateAction": call.action}
    if call.action == "RunInstances":
        new = {**{kind: {} for kind in LAUNCH_USES}, **new}
        if profile := given.get("IamInstanceProfile"):
            name = profile.get("Name") or profile["Arn"].rpartition("/")[2]
            found = iam_backends[ACCOUNT]["aws"].instance_profiles.get(name)
            yield from (("iam:PassRole", role.arn, {}) for role in (found.roles if found else []))
    elif call.action == "CreateSecurityGroup":
        new = {"security-group": {}, "vpc": {}, **new}
    yield from ((action, arn(kind), context) for kind, context in new.items())

    ids = [*given.get("InstanceIds", []), *given.get("Resources", [])]
    ids += [given["GroupId"]] if "GroupId" in given else []
    if call.action.startswith("Describe") or not (ids or new):
        yield action, "*", {}
        return
    for name in ids:
        yield action, arn(EC2_TYPES[name.partition("-")[0]], name), tags_of(moto, call, name)


def tags_of(moto, call, name):
    tags = moto.ec2(call.region).tags.get(name, {})
    return {f"aws:ResourceTag/{key}": value for key, value in tags.items()}


def needs(moto, call):
    """Each action, resource and context for which IAM is asked."""
    given = call.input
    action = f"{'cloudwatch' if call.service == 'monitoring' else call.service}:{call.action}"
    iam, ssm = f"arn:aws:iam::{ACCOUNT}", f"arn:aws:ssm:{call.region}"
    if call.service == "ec2":
        yield from ec2_needs(moto, call)
    elif call.service == "iam" and "InstanceProfileName" in given:
        yield action, f"{iam}:instance-profile/{given['InstanceProfileName']}", {}
        if "RoleName" in given:
            yield "iam:PassRole", f"{iam}:role/{given['RoleName']}", {}
    elif call.service == "iam":
        yield action, f"{iam}:role/{given.get('RoleName')}", {}
    elif action == "ssm:SendCommand":
        yield action, f"{ssm}::document/{given['DocumentName']}", {}
        for name in given["InstanceIds"]:
            instance = f"arn:aws:ec2:{call.region}:{ACCOUNT}:instance/{name}"
            yield action, instance, tags_of(moto, call, name)
    elif call.service == "ssm" and "Parameter" in call.action:
        for name in given.get("Names") or [given["Name"]]:
            owner = "" if name.startswith("/aws/service/") else ACCOUNT
            yield action, f"{ssm}:{owner}:parameter/{name.lstrip('/')}", {}
    elif action != "sts:GetCallerIdentity":
        yield action, given.get("RoleArn", "*"), {}


def authorize(moto, key, call):
    """Returns the actions that were needed."""
    statements = [one for policy in key.collect_policies() for one in statements_of(policy)]
    wanted = list(needs(moto, call))
    for action, resource, context in wanted:
        if not any(allows(statement, action, resource, context) for statement in statements):
            words = (
                f"User: {key.arn} is not authorized to perform: {action} on resource: {resource}"
            )
            if call.service == "ec2":
                words += ". Encoded authorization failure message: " + "x" * 600
                raise Refusal(403, "UnauthorizedOperation", words)
            code = "AccessDeniedException" if call.protocol == "json" else "AccessDenied"
            raise Refusal(403, code, words)
    return sorted({action for action, _, _ in wanted})
