"""Routes and checks each request by the discovery documents in google-api-python-client."""

import json
import re
from importlib.resources import files
from urllib.parse import unquote

from errors import Misuse, require

VERSIONS = {"compute": "v1", "tpu": "v2alpha1", "iam": "v1", "cloudresourcemanager": "v1"}
VERSIONS.update(cloudbilling="v1", oslogin="v1")
TYPES = {"object": dict, "array": list, "boolean": bool, "string": str, "any": object}


def methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from methods(inner)


class Service:
    def __init__(self, name):
        path = f"discovery_cache/documents/{name}.{VERSIONS[name]}.json"
        self.document = json.loads(files("googleapiclient").joinpath(path).read_text())
        self.methods = list(methods(self.document))

    def route(self, verb, path):
        """The method, and the values in its path."""
        parts = path.removeprefix(self.document["servicePath"])
        for method in self.methods:
            shape = method.get("flatPath", method["path"])
            if method["httpMethod"] == verb and shape.count("/") == parts.count("/"):
                pieces = zip(shape.split("/"), parts.split("/"), strict=True)
                if not all("{" in wanted or wanted == given for wanted, given in pieces):
                    continue
                if found := re.fullmatch(re.sub(r"\{\w+\}", "([^/:]+)", shape), parts):
                    return method, [unquote(value) for value in found.groups()]
        raise Misuse(f"there is no method {verb} {path}")

    def check(self, method, values, query, body, lenient):
        parameters = {**self.document["parameters"], **method.get("parameters", {})}
        in_path = dict(zip(re.findall(r"\{(\w+)\}", method["path"]), values, strict=False))
        for name, value in {**query, **in_path}.items():
            require(name in parameters, f"{method['id']} has no parameter {name}")
            pattern = parameters[name].get("pattern", ".*")
            require(re.fullmatch(pattern, value), f"{name} {value!r} must match {pattern}")
        for name, parameter in parameters.items():
            is_needed = parameter.get("required") and parameter["location"] == "query"
            require(not is_needed or name in query, f"{method['id']} needs {name}")
        require(body is None or "request" in method, f"{method['id']} takes no body")
        if body is not None:
            self.check_value(method["request"], body, "body", lenient)

    def check_value(self, schema, value, path, lenient):
        if value is None:
            return
        if "$ref" in schema:
            schema = self.document["schemas"][schema["$ref"]]
        # Ray's own examples write it so, and work.
        if path == "body.scheduling" and isinstance(value, list):
            value = merged(value)
        kind = schema["type"]
        if kind in ("integer", "number") or schema.get("format") in ("int64", "uint64"):
            require(re.fullmatch(r"-?\d+(\.\d+)?", str(value)), f"{path} must be a number")
            return
        require(isinstance(value, TYPES[kind]), f"{path} must be of type {kind}")
        require(value in schema.get("enum", [value]), f"{path} cannot be {value!r}")
        if "pattern" in schema:
            require(re.fullmatch(schema["pattern"], value), f"{path} cannot be {value!r}")
        if kind == "array":
            for index, item in enumerate(value):
                self.check_value(schema["items"], item, f"{path}[{index}]", lenient)
        elif kind == "object":
            for key, item in value.items():
                inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
                require(inner or lenient, f"{path} has no field {key}")
                self.check_value(inner or {"type": "any"}, item, f"{path}.{key}", lenient)


def merged(value):
    return {k: v for part in value for k, v in part.items()} if isinstance(value, list) else value
