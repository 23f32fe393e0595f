"""What EC2 does and moto does not: client tokens, time, lag, capacity, quotas and real hosts."""

import contextlib
import re
import time

from errors import Refusal, throttled
from judge import ACCOUNT
from moto.core.responses import ActionContext, ActionResult
from moto.core.serialize import get_serializer_class
from moto.core.utils import get_service_model
from moto.ec2.models.instances import StateReason
from moto.ec2.responses.instances import InstanceResponse
from moto.iam.models import iam_backends

# EC2's documented bucket for RunInstances.
BURST, REFILL_PER_SECOND = 5, 2
CODES = {"pending": 0, "running": 16, "shutting-down": 32, "terminated": 48, "stopping": 64}
CODES["stopped"] = 80


def page_token(backend, given):
    """moto's token is a page's last reservation, and it fails once the filters drop that one."""
    if "NextToken" not in given:
        return None
    filters = {one["Name"]: one["Values"] for one in given.get("Filters", [])}
    listed = {one.id for one in backend.describe_instances(filters=filters)}
    order = list(backend.reservations)
    earlier = [one for one in order[: order.index(given["NextToken"]) + 1] if one in listed]
    return earlier[-1] if earlier else None


def tags_of(instance):
    return {tag["key"]: tag["value"] for tag in instance.get_tags()}


class Instances:
    def __init__(self, moto, pool, settings, variables):
        self.moto, self.pool, self.settings, self.variables = moto, pool, settings, variables
        self.tokens, self.visible_at, self.transitions, self.is_public = {}, {}, {}, {}
        self.bucket, self.filled_at, self.profiles_made = BURST, time.monotonic(), {}
        self.made = 0

    def answer(self, call, forward):
        """`forward` gives the request to moto, with any fields that are to be changed."""
        given, backend = call.input, self.moto.ec2(call.region)
        if call.action == "RunInstances" and not given.get("DryRun"):
            return self.run(call, forward)
        if sum(len(one.get("Values", [])) for one in given.get("Filters", [])) > 200:
            words = "The maximum number of filter values specified on a single call is 200"
            raise Refusal(400, "FilterLimitExceeded", words)
        if call.action == "DescribeInstances":
            with self.lagging(backend):
                size = min(given.get("MaxResults", 1000), self.settings.page_size)
                return forward(MaxResults=size, NextToken=page_token(backend, given))
        if call.action in ["StartInstances", "StopInstances", "TerminateInstances"]:
            return self.switch(call, forward)
        if call.action == "DeleteSecurityGroup":
            for one in self.live(call.region):
                if given["GroupId"] in [group.id for group in one.dynamic_group_list]:
                    words = f"resource {given['GroupId']} has a dependent object"
                    raise Refusal(400, "DependencyViolation", words)
        return forward()

    def live(self, region):
        return [one for one in self.moto.instances(region) if one.state != "terminated"]

    @contextlib.contextmanager
    def lagging(self, backend):
        whole = {group: group.instances for group in backend.reservations.values()}
        for group, members in whole.items():
            now = time.monotonic()
            group.instances = [one for one in members if self.visible_at.get(one.id, 0) <= now]
        try:
            yield
        finally:
            for group, members in whole.items():
                group.instances = members

    def take_from_bucket(self):
        now = time.monotonic()
        self.bucket = min(BURST, self.bucket + (now - self.filled_at) * REFILL_PER_SECOND)
        self.filled_at = now
        if self.bucket < 1:
            raise throttled("ec2")
        self.bucket -= 1

    def room(self, call, zone, instance_type, is_spot):
        """How many may be launched. It raises where that is none."""
        market = "spot" if is_spot else "on-demand"
        live = [one for one in self.live(call.region) if one.state != "stopped"]
        live = [one for one in live if (one.lifecycle == "spot") == is_spot]
        in_quota = self.settings.quotas.get(market, 10_000) - len(live)
        in_zone = self.settings.capacity.get(f"{zone} {market}", 10_000)
        in_zone -= sum(one.availability_zone == zone for one in live)
        if in_quota < 1 and is_spot:
            raise Refusal(400, "MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
        if in_quota < 1:
            words = "You have requested more vCPU capacity than your current vCPU limit allows."
            raise Refusal(400, "VcpuLimitExceeded", words)
        if in_zone < 1:
            words = f"We currently do not have sufficient {instance_type} capacity in {zone}."
            raise Refusal(500, "InsufficientInstanceCapacity", words)
        return min(in_quota, in_zone)

    def run(self, call, forward):
        given, backend = call.input, self.moto.ec2(call.region)
        self.take_from_bucket()
        token = given.get("ClientToken")
        if token in self.tokens:
            first, reservation = self.tokens[token]
            if first != given:
                words = "Arguments on this idempotent request are inconsistent with earlier ones."
                raise Refusal(400, "IdempotentParameterMismatch", words)
            if reservation.id not in backend.reservations:
                words = "The client token is associated with a terminated instance."
                raise Refusal(400, "IdempotentInstanceTerminated", words)
            return self.reply(reservation)
        assert len(token or "") <= 64, token
        for specification in given.get("TagSpecifications", []):
            assert len(specification["Tags"]) <= 50
            assert all(len(tag["Value"]) <= 256 for tag in specification["Tags"])
        name = given.get("IamInstanceProfile", {}).get("Name")
        if time.monotonic() < self.profiles_made.get(name, 0) + self.settings.profile_lag:
            words = f"Value ({name}) for parameter iamInstanceProfile.name is invalid."
            raise Refusal(400, "InvalidParameterValue", words)

        interfaces = given.get("NetworkInterfaces", [])
        assert not (interfaces and "SecurityGroupIds" in given), "groups beside interfaces"
        primary = interfaces[0] if interfaces else given
        subnet = backend.get_subnet(primary["SubnetId"])
        is_spot = "InstanceMarketOptions" in given
        room = self.room(call, subnet.availability_zone, given.get("InstanceType"), is_spot)
        # moto launches `MinCount`.
        count = min(room, given["MaxCount"])
        fixed = [name for name in call.fields if name.endswith(".PrivateIpAddress")]
        dropped = dict.fromkeys([] if self.settings.keeps_addresses else fixed)
        status, kind, body = forward(MinCount=count, MaxCount=count, **dropped)
        if status != 200:
            return status, kind, body
        reservation = backend.reservations[re.search(rb"r-[0-9a-f]{8,}", body)[0].decode()]
        is_public = primary.get("AssociatePublicIpAddress", subnet.map_public_ip_on_launch)
        for index, instance in enumerate(reservation.instances):
            is_real = self.settings.workers_have_hosts or self.is_head(instance)
            [host] = self.pool.take(instance.id, 1, is_real)
            instance.nics[0].private_ip_address = host.ip
            self.is_public[instance.id] = is_public and len(interfaces) < 2
            self.visible_at[instance.id] = (
                time.monotonic() + self.settings.lag * (1 + index % 2) / 2
            )
            self.begin(instance, "pending", "running")
        self.made += count
        if token:
            self.tokens[token] = given, reservation
        return self.reply(reservation)

    def is_head(self, instance):
        return tags_of(instance).get("ray-node-type") == "head"

    def reply(self, reservation):
        """As moto would write it now."""
        model, serializer = get_service_model("ec2"), get_serializer_class("ec2", "ec2")
        operation = model.operation_model("RunInstances")
        context = ActionContext(model, operation, serializer, InstanceResponse())
        status, _, body = ActionResult(reservation).execute_result(context)
        assert "<instanceId>" in body, body
        return status, "text/xml", body.encode()

    def switch(self, call, forward):
        backend = self.moto.ec2(call.region)
        known = {one.id: one for one in self.moto.instances(call.region)}
        for name in call.input["InstanceIds"]:
            if name not in known or self.visible_at.get(name, 0) > time.monotonic():
                raise Refusal(400, "InvalidInstanceID.NotFound", f"'{name}' does not exist")
            one = known[name]
            if call.action == "StopInstances":
                assert one.lifecycle != "spot", "a spot instance cannot be stopped"
            allowed = {"StartInstances": "stopped pending running", "StopInstances": "running stop"}
            if not one.state.startswith(tuple(allowed.get(call.action, one.state).split())):
                raise Refusal(400, "IncorrectInstanceState", f"'{name}' is {one.state}")
            if call.action == "StartInstances" and one.state == "stopped":
                self.room(call, one.availability_zone, one.instance_type, False)
        before = {name: known[name].state for name in call.input["InstanceIds"]}
        reply = forward()
        passing, final = {
            "StartInstances": ("pending", "running"),
            "StopInstances": ("stopping", "stopped"),
            "TerminateInstances": ("shutting-down", "terminated"),
        }[call.action]
        for name, state in before.items():
            if state != final:
                self.begin(backend.get_instance(name), passing, final)
        return reply

    def begin(self, instance, passing, final):
        instance._state.name, instance._state.code = passing, CODES[passing]
        instance.nics[0].public_ip = None
        self.transitions[instance] = time.monotonic() + self.settings.transition_time, final

    def interrupt(self, region, name):
        instance = self.moto.ec2(region).get_instance(name)
        instance.terminate()
        code = "Server.SpotInstanceTermination"
        instance.state_reason = StateReason(f"{code}: Spot instance termination", code)
        self.begin(instance, "shutting-down", "terminated")

    def clear(self, region):
        for instance in self.live(region):
            instance.terminate()
            self.pool.give_back(instance.id)
        for table in [self.moto.ec2(region).reservations, self.tokens, self.transitions]:
            table.clear()

    def tick(self):
        for instance, (due, state) in list(self.transitions.items()):
            if due > time.monotonic():
                continue
            del self.transitions[instance]
            instance._state.name, instance._state.code = state, CODES[state]
            if state == "terminated":
                self.pool.give_back(instance.id)
                continue
            [host] = self.pool.taken[instance.id]
            if state == "stopped":
                host.halt()
                continue
            pair = instance.ec2_backend.key_pairs.get(instance.key_name)
            keys = [f"rig:{pair.public_key}"] if pair else []
            host.boot(keys, self.is_public[instance.id], self.variables)
            instance.nics[0].public_ip = host.external

    def role_of(self, region, ip):
        """The role of the instance at this address."""
        association = self.moto.ec2(region).iam_instance_profile_associations.get(
            self.pool.owner(ip)
        )
        if association is None:
            return None
        name = association.iam_instance_profile.name
        return iam_backends[ACCOUNT]["aws"].instance_profiles[name].roles[0].arn
