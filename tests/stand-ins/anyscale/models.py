"""Anyscale's API as the `anyscale` package describes it, read from its source."""

import functools
import re
from pathlib import Path

CLIENTS = {"/ext/v0": "sdk/anyscale_client", "": "client/openapi_client"}
SCALARS = {"str": str, "int": int, "float": (int, float), "bool": bool, "datetime": str}
OPERATION = re.compile(
    r"def (\w+)_with_http_info\(self(.*?)\*\*kwargs.*?all_params = \[(.*?)\](.*?)"
    r"call_api\(\s*'([^']+)', '(\w+)'.*?response_type='?(\w+)",
    re.S,
)


class Client:
    def __init__(self, directory):
        self.directory, self.operations = directory, {}
        for found in OPERATION.finditer((directory / "api/default_api.py").read_text()):
            self.operations[found[6], found[5]] = found

    @functools.cache  # noqa: B019
    def model(self, name):
        """Its fields and which are required, or for an enum its values."""
        file = re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", name).lower()
        source = (self.directory / f"models/{file}.py").read_text()
        if "allowable_values = [" in source:
            return re.findall(r'^    \w+ = "(.*)"$', source, re.M), None
        types = re.search(r"openapi_types = \{(.*?)\}", source, re.S)[1]
        required = re.findall(r"Invalid value for `(\w+)`, must not be", source)
        return dict(re.findall(r"'(\w+)': '([^']+)'", types)), required

    def problems(self, kind, value, place):
        if value is None or kind == "object" or kind.endswith("BASEIMAGESENUM"):
            return
        if kind in SCALARS:
            if not isinstance(value, SCALARS[kind]):
                yield f"{place} is no {kind}"
        elif inner := re.fullmatch(r"list\[(.*)\]|dict\(str, (.*)\)", kind):
            for item in value if inner[1] else value.values():
                yield from self.problems(inner[1] or inner[2], item, f"{place}[]")
        else:
            fields, required = self.model(kind)
            if required is None:
                yield from [] if value in fields else [f"{place}: {value!r} is no {kind}"]
                return
            yield from (f"{place} lacks {key}" for key in required if value.get(key) is None)
            for key, item in value.items():
                if key not in fields:
                    yield f"{place} has the unknown {key}"
                else:
                    yield from self.problems(fields[key], item, f"{place}.{key}")

    def fit(self, kind, value):
        """What this version has of a record: each reply is made from the one full record."""
        if inner := re.fullmatch(r"list\[(.*)\]", kind):
            return value and [self.fit(inner[1], item) for item in value]
        if not isinstance(value, dict) or kind == "object" or kind.startswith("dict"):
            return value
        return {key: self.fit(of, value.get(key)) for key, of in self.model(kind)[0].items()}


class Operation:
    def __init__(self, client, found):
        self.client, self.reply = client, found[7]
        self.parameters = re.findall(r"'(\w+)'", found[3])
        body = re.search(r"body_params = local_var_params\['(\w+)'\]", found[4])
        self.body = body and re.search(rf":param (\S+) {body[1]}:", found[0])[1]
        most = re.search(r"local_var_params\['count'\] > (\d+)", found[4])
        self.most = int(most[1]) if most else 1000

    def problems(self, query, body):
        yield from (f"unknown parameter {key}" for key in query if key not in self.parameters)
        if int(query.get("count", 0)) > self.most:
            yield f"count is over {self.most}"
        if self.body and body is not None:
            yield from self.client.problems(self.body, body, "body")

    def answer(self, value):
        """The reply in this version's shape, and what is wrong with it."""
        if self.reply in ("None", "str"):
            return value, []
        value = self.client.fit(self.reply, value)
        return value, [*self.client.problems(self.reply, value, "reply")]


class Version:
    def __init__(self, directory):
        self.clients = {
            at: Client(Path(directory, "anyscale", at_dir)) for at, at_dir in CLIENTS.items()
        }

    def operation(self, verb, route):
        root = "/ext/v0" if route.startswith("/ext/v0") else ""
        found = self.clients[root].operations.get((verb, route.removeprefix(root)))
        return found and Operation(self.clients[root], found)
