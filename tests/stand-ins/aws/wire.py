"""Reading a request by botocore's models, and checking that botocore would have sent the same."""

import base64
import functools
import json
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import parse_qsl

import botocore.session
from botocore.serialize import create_serializer
from botocore.validate import validate_parameters

MODELS = {"monitoring": "cloudwatch", "servicequotas": "service-quotas"}


@dataclass
class Call:
    service: str
    region: str
    action: str
    protocol: str
    # In boto3's names and types.
    input: dict
    fields: dict


@functools.cache
def model_of(service):
    return botocore.session.get_session().get_service_model(MODELS.get(service, service))


def decode(serializer, shape, fields, path):
    """None where the form has nothing at this path."""
    if path and not any(name == path or name.startswith(f"{path}.") for name in fields):
        return None
    if shape.type_name == "structure":
        found = {}
        for name, member in shape.members.items():
            inner = f"{path}.{serializer._get_serialized_name(member, name)}".lstrip(".")
            if (value := decode(serializer, member, fields, inner)) is not None:
                found[name] = value
        return found
    if shape.type_name == "list":
        path += ".member" if any(name.startswith(f"{path}.member.") for name in fields) else ""
        items = []
        while (
            item := decode(serializer, shape.member, fields, f"{path}.{len(items) + 1}")
        ) is not None:
            items.append(item)
        return items
    read = {
        "timestamp": datetime.fromisoformat,
        "integer": int,
        "long": int,
        "boolean": {"true": True, "false": False}.__getitem__,
        "blob": lambda text: base64.b64decode(text).decode(),
    }
    return read.get(shape.type_name, str)(fields[path])


def read(service, region, target, text):
    """Raises for a request that boto3 would refuse, or would encode otherwise."""
    model = model_of(service)
    if target:
        prefix, action = target.split(".")
        assert prefix == model.metadata["targetPrefix"], target
        call = Call(service, region, action, "json", json.loads(text), {})
        validate_parameters(call.input, model.operation_model(action).input_shape)
        return call
    fields = dict(parse_qsl(text, keep_blank_values=True))
    operation = model.operation_model(fields["Action"])
    protocol = "ec2" if service == "ec2" else "query"
    serializer = create_serializer(protocol, include_validation=False)
    given = decode(serializer, operation.input_shape, fields, "")
    validate_parameters(given, operation.input_shape)
    again = serializer.serialize_to_request(given, operation)["body"]
    again = {name: str(value) for name, value in again.items()}
    assert again == fields, f"botocore differs in {sorted(again.items() ^ fields.items())}"
    return Call(service, region, operation.name, protocol, given, fields)
