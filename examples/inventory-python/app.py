"""A raylift provider for a service that lends SSH hosts, written against the WIT alone.

`raylift plugin build` compiles it with componentize-py, which also makes the `wit_world` module.
To see its types: componentize-py -d WIT_DIRECTORY -w machines-plugin bindings OUTPUT_DIRECTORY
"""

import json
from typing import Any

from componentize_py_types import Err, Ok
from wit_world.exports import machines, provider
from wit_world.imports import http, types

import api

STATES = {"ready": "RUNNING", "preparing": "PENDING", "broken": "FAILED"}

PROVIDER_SCHEMA = {
    "type": "object",
    "required": ["url"],
    "additionalProperties": False,
    "properties": {"url": {"type": "string", "pattern": "^https?://"}, "token": {"type": "string"}},
}
NODE_CONFIG_SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "properties": {"pool": {"type": "string"}},
}


def base(cluster: types.Cluster) -> str:
    return str(json.loads(cluster.config)["provider"]["url"]).rstrip("/")


def request(method: str, url: str, body: object = None) -> http.Request:
    """raylift attaches the credential `api`, so the plugin never sees it."""
    data = b"" if body is None else json.dumps(body).encode()
    return http.Request(method, url, [("content-type", "application/json")], data, "api", "")


def read(result: Any) -> Any:
    """The JSON of a reply, or an `Err` of the kind that tells raylift what to do."""
    if isinstance(result, Err):
        raise result
    response = result.value
    kind = api.error_kind(response.status)
    if kind is None:
        return json.loads(response.body)
    words = response.body[:500].decode(errors="replace")
    raise Err(types.Error(types.ErrorKind[kind], f"{words} (HTTP {response.status})", None, None))


def machine(lease: dict[str, Any]) -> machines.Machine:
    access = machines.Access_Ssh(machines.SshAccess(lease["address"], None))
    return machines.Machine(
        id=lease["id"],
        state=types.MachineState[STATES.get(lease["state"], "UNKNOWN")],
        reason=lease["state"],
        failure=None,
        tags=list(lease["tags"].items()),
        hosts=[machines.Host(lease["address"], access, [], "")],
        endpoints=[],
        outlives=True,
        misplaced=False,
        extra="",
    )


class Provider:
    def config_schemas(self) -> provider.Schemas:
        return provider.Schemas(json.dumps(PROVIDER_SCHEMA), json.dumps(NODE_CONFIG_SCHEMA))

    def normalize(self, cluster: types.Cluster) -> provider.Normalized:
        return provider.Normalized([], "", f"the service at {base(cluster)}", "")

    def prepare(self, cluster: types.Cluster, read_only: bool, resume: str | None) -> Any:
        nothing = provider.Prepared("", "", "", None, None, [], None, False, None, "")
        return provider.PrepareProgress_Done(nothing)


class Machines:
    def create(self, cluster: types.Cluster, units: list[machines.Unit], resume: str | None) -> Any:
        def ask(unit: machines.Unit) -> http.Request:
            wish = {"cluster": cluster.name, "name": unit.name, "tags": dict(unit.tags)}
            wish["pool"] = json.loads(unit.node_config).get("pool")
            return request("POST", api.url(base(cluster)), wish)

        def outcome(result: Any) -> Any:
            try:
                return Ok(read(result)["id"])
            except Err as error:
                return error

        results = http.send([ask(unit) for unit in units])
        return machines.CreateProgress_Done([outcome(result) for result in results])

    def set_tags(
        self, cluster: types.Cluster, id: str, tags: list[tuple[str, str]], resume: str | None
    ) -> Any:
        read(http.send([request("PATCH", api.url(base(cluster), id), {"tags": dict(tags)})])[0])
        return types.Progress_Done()

    def terminate(self, cluster: types.Cluster, ids: list[str], resume: str | None) -> Any:
        for result in http.send([request("DELETE", api.url(base(cluster), id)) for id in ids]):
            if isinstance(result, Err) or result.value.status != 404:
                read(result)
        return types.Progress_Done()

    def list(self, cluster: types.Cluster, head_only: bool) -> Any:
        leases, after = [], ""
        while after is not None:
            url = api.url(base(cluster), cluster=cluster.name, after=after)
            page = read(http.send([request("GET", url)])[0])
            leases += page["leases"]
            after = page["next"]
        return [machine(lease) for lease in leases]
