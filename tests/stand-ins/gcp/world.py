"""All that exists, what tests have set, and what the APIs share: time, pages and operations."""

import base64
import itertools
import re
import time
import uuid
from dataclasses import dataclass, field

from errors import NotYet, Refusal, require

PROJECT = "lab-project"
ROOT = "https://www.googleapis.com/compute/v1/"


def fingerprint():
    return base64.b64encode(uuid.uuid4().bytes[:8]).decode()


@dataclass
class Settings:
    """Tests change these. Times are seconds."""

    latency: float = 0
    operation_time: float = 0.2
    token_life: int = 3600
    page_size: int = 2
    metadata_limit: int = 256 << 10
    # "ZONE" has no capacity at all, and "ZONE spot" none for spot machines.
    exhausted: list = field(default_factory=list)
    # The most machines that there may be.
    quota: int = 1000
    # The networks that have Cloud NAT, in every region.
    nat_networks: list = field(default_factory=list)
    queue_is_open: bool = True
    zones_without_tpus: list = field(default_factory=list)
    # The zones in which a queue stays closed.
    full_queues: list = field(default_factory=list)
    # "ZONE NAME" for each machine type or accelerator that a zone lacks.
    not_offered: list = field(default_factory=list)
    # The names of the images and families that are gone.
    missing_images: list = field(default_factory=list)
    # The constraints that the organisation enforces.
    constraints: list = field(default_factory=list)
    # The names of the rules in networks.py that every network has.
    firewall: list = field(default_factory=lambda: ["ssh", "internal"])
    # Limits in place of those in catalog.py.
    quotas: dict = field(default_factory=dict)
    # For this long after the policy has changed, service accounts may do nothing.
    role_delay: float = 0
    # Who may use a Shared VPC, besides its owners.
    network_users: list = field(default_factory=list)
    # The APIs that the project has turned off.
    disabled: list = field(default_factory=list)
    # Without this, an instance that is a worker is only an address.
    workers_have_hosts: bool = True
    # Google ignores unknown fields, and public files have some.
    unknown_fields: bool = False


def new_project(name, owner):
    timed = {"title": "until May", "expression": 'request.time < timestamp("2020-05-01T00:00:00Z")'}
    bindings = [
        {"role": "roles/owner", "members": [f"user:{owner}", "user:second@example.com"]},
        {"role": "roles/compute.admin", "members": ["user:temp@example.com"], "condition": timed},
        {"role": "roles/compute.admin", "members": ["user:limited@example.com"]},
        {"role": "roles/iam.serviceAccountUser", "members": ["user:limited@example.com"]},
    ]
    return {
        "record": {"projectId": name, "name": name, "lifecycleState": "ACTIVE"},
        "policy": {"version": 3, "etag": fingerprint(), "bindings": bindings},
        "metadata": {"fingerprint": fingerprint()},
        "accounts": {},
        "networks": ["apart", "proxies", "default"],
    }


class World:
    def __init__(self, hosts, variables):
        """`variables` are those of a login on each machine."""
        self.settings, self.hosts, self.variables, self.busy = Settings(), hosts, variables, set()
        self.projects = {PROJECT: new_project(PROJECT, "first@example.com")}
        # By resource name, such as projects/P/zones/Z/instances/N.
        self.instances, self.nodes, self.queued, self.operations = {}, {}, {}, {}
        self.disks, self.policy_changed_at = {}, 0
        # The keys of each account, and what each IAP tunnel has carried.
        self.os_login, self.tunnels = {}, []
        self.request_ids, self.timers, self.numbers = {}, [], itertools.count(1)
        # The name of every machine that was ever made.
        self.made = []

    def later(self, action, share=1.0):
        self.timers.append((time.monotonic() + share * self.settings.operation_time, action))

    def tick(self):
        now, timers = time.monotonic(), self.timers
        self.timers = [timer for timer in timers if timer[0] > now]
        for at, action in timers:
            if at <= now:
                action()

    def once(self, call, start):
        """A request with the id of an earlier one gets that one's operation."""
        if "requestId" not in call.query:
            return start()
        typed = call.query["requestId"]
        require(re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", typed), "it is no UUID")
        key = (call.method, *call.values, typed)
        if key not in self.request_ids:
            self.request_ids[key] = start()
        return self.request_ids[key]

    def operation(self, name, record, work, outcome, share=1.0):
        """`work` is done after a while. `outcome` gives the fields that say how it has ended."""

        def finish():
            try:
                work()
                record.update(outcome(None))
            except NotYet:
                self.later(finish, 0.5)
            except Refusal as refusal:
                record.update(outcome(refusal))

        self.operations[name] = record
        self.later(finish, share)
        return record

    def page(self, call, key, items):
        """An empty page has no list at all."""
        size = int(call.query.get("maxResults", call.query.get("pageSize", 500)))
        size, after = min(size, self.settings.page_size), call.query.get("pageToken", "")
        rest = [(name, item) for name, item in sorted(items.items()) if name > after]
        page = {key: [item for _, item in rest[:size]]} if rest else {}
        return {**page, "nextPageToken": rest[size - 1][0]} if len(rest) > size else page

    def check_quota(self):
        if len(self.instances) + len(self.nodes) >= self.settings.quota:
            message = f"Quota 'INSTANCES' exceeded. Limit: {self.settings.quota}.0 in the region."
            raise Refusal(403, message, "quotaExceeded")

    def enforce(self, constraint, is_broken):
        if is_broken and constraint in self.settings.constraints:
            message = f"Constraint constraints/{constraint} violated for project {PROJECT}."
            raise Refusal(412, message, "conditionNotMet")

    def is_full(self, zone, spot):
        exhausted = self.settings.exhausted
        return zone in exhausted or (spot and f"{zone} spot" in exhausted)

    def keys(self, project, own):
        """The lines of `ssh-keys` that a machine with this metadata accepts."""
        shared = as_mapping(self.projects[project]["metadata"])
        if own.get("enable-oslogin", shared.get("enable-oslogin", "")).lower() == "true":
            return [f"rig:{key}" for keys in self.os_login.values() for key in keys]
        if own.get("block-project-ssh-keys", "").lower() == "true":
            shared = {}
        return [*own.get("ssh-keys", "").splitlines(), *shared.get("ssh-keys", "").splitlines()]


def as_mapping(metadata):
    return {item["key"]: item.get("value", "") for item in metadata.get("items", [])}


def under(table, prefix):
    """A `-` in the prefix stands for any place."""
    pattern = re.escape(prefix).replace("/\\-/", "/[^/]+/")
    return {name: item for name, item in table.items() if re.match(pattern, name)}


def check_labels(labels):
    require(len(labels) <= 64, "there are too many labels")
    for key, value in labels.items():
        require(re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key), f"{key!r} cannot be a label's key")
        require(re.fullmatch(r"[a-z0-9_-]{0,63}", value), f"{value!r} cannot be a label's value")
