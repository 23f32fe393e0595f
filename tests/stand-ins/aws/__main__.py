"""A proxy in front of moto, which adds what moto lacks. Usage: aws ADDRESS HOSTS_AS_JSON [FLAG...]

moto itself listens on the next port. The flags are `images`, for its own images, and `policies`,
for AWS's managed policies. Both take a while to load.
"""

import json
import os
import re
import sys
import time
import traceback
from dataclasses import dataclass, field
from urllib.parse import urlsplit

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    MOTO_EC2_LOAD_DEFAULT_AMIS=str("images" in sys.argv).lower(),
    MOTO_IAM_LOAD_MANAGED_POLICIES=str("policies" in sys.argv).lower(),
)

import catalog  # noqa: E402
import policies  # noqa: E402
import steering  # noqa: E402
import wire  # noqa: E402
from botocore import xform_name  # noqa: E402
from botocore.exceptions import ClientError  # noqa: E402
from errors import Refusal, throttled  # noqa: E402
from hosts import Pool  # noqa: E402
from instances import Instances, tags_of  # noqa: E402
from judge import ACCOUNT, Moto  # noqa: E402
from logins import Logins  # noqa: E402
from moto.core import exceptions  # noqa: E402
from moto.iam.access_control import IAMRequest, create_access_key  # noqa: E402
from moto.iam.models import iam_backends  # noqa: E402

BAD_LOGINS = (
    exceptions.AuthFailureError,
    exceptions.InvalidClientTokenIdError,
    exceptions.SignatureDoesNotMatchError,
)


@dataclass
class Settings:
    # Of the test's own calls, and of the hosts.
    region: str = "us-west-2"
    # In seconds.
    latency: float = 0
    lag: float = 0.3
    profile_lag: float = 0
    transition_time: float = 0.2
    page_size: int = 5
    workers_have_hosts: bool = True
    # Whether an interface gets the private address that it asks for.
    keeps_addresses: bool = True
    # Numbers of instances, by "spot" or "on-demand", and for `capacity` with a zone before that.
    quotas: dict = field(default_factory=dict)
    capacity: dict = field(default_factory=dict)
    # What Service Quotas says, by code.
    vcpu_quotas: dict = field(default_factory=dict)
    # Dollars an hour by instance type, and for spot by zone.
    prices: dict = field(default_factory=lambda: {"m5.large": 0.096, "m5.xlarge": 0.192})
    spot_prices: dict = field(default_factory=lambda: {"a": 0.03, "b": 0.04, "c": 0.09})
    # The role that the metadata service gives to the computer which runs the test.
    own_role: str | None = None


class Control(steering.Control):
    def __init__(self, address, hosts):
        super().__init__(Settings())
        host, port = address.split(":")
        self.moto, url = Moto(host, int(port) + 1), f"http://{address}"
        variables = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": url}
        variables["AWS_ENDPOINT_URL_S3"] = f"http://{host}:{int(port) + 1}"
        self.instances = Instances(self.moto, Pool(hosts), self.settings, variables)
        self.logins = Logins(self.moto, self.settings.region, self.role_of)

    def role_of(self, ip):
        return self.instances.role_of(self.settings.region, ip) or self.settings.own_role

    def call(self, service, action, given):
        """Asks moto as an administrator."""
        client = self.moto.client(service, self.settings.region)
        try:
            reply = getattr(client, xform_name(action))(**given)
        except ClientError as error:
            reply = error.response
        return json.loads(json.dumps(reply, default=str))

    def add_image(self, image, is_arm=False, device="/dev/sda1"):
        catalog.add_image(self.moto.ec2(self.settings.region), image, image, is_arm, device)

    def rename(self, kind, old, new):
        """Gives a subnet, a group or a launch template the id that a file has."""
        backend = self.moto.ec2(self.settings.region)
        tables = {
            "subnet": backend.subnets.values(),
            "group": backend.groups.values(),
            "template": [backend.launch_templates],
        }
        table = next(table for table in tables[kind] if old in table)
        table[new] = table.pop(old)
        table[new].id = table[new].group_id = new

    def role_may(self, role, service, action, given):
        """Whether IAM would let this role make the call."""
        keys = self.logins.assume(role, "test")
        headers = {"X-Amz-Security-Token": keys["SessionToken"]}
        key = create_access_key(ACCOUNT, "aws", keys["AccessKeyId"], headers)
        call = wire.Call(service, self.settings.region, action, service, given, {})
        try:
            return bool(policies.authorize(self.moto, key, call))
        except Refusal:
            return False

    def interrupt(self, instance):
        self.instances.interrupt(self.settings.region, instance)

    def forget_terminated(self):
        """As EC2 does after an hour."""
        reservations = self.moto.ec2(self.settings.region).reservations
        for name, reservation in list(reservations.items()):
            if all(one.state == "terminated" for one in reservation.instances):
                del reservations[name]

    def clear_instances(self):
        self.instances.clear(self.settings.region)

    def reset(self):
        """Makes it a new account again, apart from its users and images."""
        self.clear_instances()
        ec2, iam = self.moto.ec2(self.settings.region), iam_backends[ACCOUNT]["aws"]
        for groups in ec2.groups.values():
            for name in [name for name, group in groups.items() if group.name != "default"]:
                del groups[name]
        for table in [ec2.key_pairs, iam.roles, iam.instance_profiles]:
            table.clear()

    def check_on_moto(self):
        """From now on moto checks signatures and policies itself."""
        self.moto.send("POST", "/moto-api/reset-auth", {}, "0")

    def state(self):
        def describe(one):
            return {
                "id": one.id,
                "state": one.state,
                "zone": one.availability_zone,
                "spot": one.lifecycle == "spot",
                "ip": one.private_ip,
                "public_ip": one.public_ip,
                "tags": tags_of(one),
            }

        live = [describe(one) for one in self.instances.live(self.settings.region)]
        return {**super().state(), "instances": live, "made": self.instances.made}


class Handler(steering.Handler):
    def serve(self):
        body, start = self.body(), time.time()
        time.sleep(control.settings.latency)
        with control.lock:
            self.entry, self.protocol, self.fault = {"start": start}, "query", None
            try:
                reply = self.answer(body)
            except Refusal as refusal:
                self.entry["refused"] = refusal.code
                reply = refusal.status, "text/xml", refusal.encode(self.protocol)
            except Exception:
                control.misuses.append(f"{self.path} {body[:300]}\n{traceback.format_exc()}")
                reply = 400, "text/plain", b"the stand-in takes this for a mistake"
            control.log.append({**self.entry, "status": reply[0], "end": time.time()})
        if self.fault == "lose":
            self.close_connection = True
        else:
            self.send(reply[0], reply[2], reply[1])

    def answer(self, body):
        self.entry["action"] = urlsplit(self.path).path
        if login := control.logins.answer(self, body):
            text = login[1] if isinstance(login[1], str) else json.dumps(login[1])
            return login[0], "text/plain", text.encode()

        # Only the exchange of a web identity has no signature.
        scope = re.search(r"/\d{8}/([^/]+)/([^/]+)/", self.headers.get("Authorization", ""))
        region, service = scope.groups() if scope else ("us-east-1", "sts")
        text = body or urlsplit(self.path).query
        call = wire.read(service, region, self.headers["X-Amz-Target"], text)
        assert scope or call.action == "AssumeRoleWithWebIdentity"
        self.protocol = call.protocol
        self.entry.update(service=service, region=region, action=call.action)
        self.entry["input"] = json.loads(json.dumps(call.input, default=str))
        if scope:
            key = self.authenticate(call, body)
            self.entry["caller"] = key.arn.split(":", 5)[5]
            self.entry["needed"] = policies.authorize(control.moto, key, call)
        self.fault = control.next_fault(call.action)
        if self.fault == "throttle":
            raise throttled(service)
        if isinstance(self.fault, int):
            raise Refusal(self.fault, "Unavailable", "The service is unavailable.")
        return catalog.answer(control.moto, control.settings, call) or self.act(call, body)

    def authenticate(self, call, body):
        """With moto's own check of the signature."""
        headers = {name.title(): value for name, value in self.headers.items()}
        try:
            request = IAMRequest(
                ACCOUNT, self.command, self.path, {}, body.encode(), headers, call.action
            )
            request.check_signature()
        except BAD_LOGINS as error:
            code = "AuthFailure" if call.service == "ec2" else "InvalidClientTokenId"
            raise Refusal(401, code, "The credentials could not be validated.") from error
        return request._access_key

    def act(self, call, body):
        def forward(**changed):
            fields = {**call.fields, **changed}
            sent = {name: it for name, it in fields.items() if it is not None} if changed else body
            reply = control.moto.send(self.command, self.path, self.headers, sent)
            assert reply[0] < 500, reply
            return reply

        if call.action == "CreateInstanceProfile":
            control.instances.profiles_made[call.input["InstanceProfileName"]] = time.monotonic()
        return control.instances.answer(call, forward) if call.service == "ec2" else forward()


address, hosts = sys.argv[1], json.loads(sys.argv[2])
control = Control(address, hosts)
host, port = address.split(":")
steering.steer(control, control.instances.tick, steering.Server((host, int(port)), Handler))
