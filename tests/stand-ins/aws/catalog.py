"""What AWS publishes and moto lacks: today's images, and EC2's quotas."""

import hashlib
import json
import re

from errors import Refusal
from moto.ec2.models.amis import Ami

PUBLISHED = re.compile(
    r"/aws/service/(canonical/ubuntu/server/24.04/stable/current/(amd64|arm64)/hvm/ebs-gp3/ami-id"
    r"|deeplearning/ami/(x86_64|arm64)/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
    r"|neuron/dlami/base/ubuntu-24.04/latest/image_id)"
)


def add_image(backend, image, name, is_arm=False, device="/dev/sda1"):
    if image not in backend.amis:
        architecture = "arm64" if is_arm else "x86_64"
        backend.amis[image] = Ami(
            backend,
            image,
            name=name,
            architecture=architecture,
            root_device_name=device,
            root_device_type="ebs",
            region_name=f"{backend.region_name}a",
        )
    return image


def answer(moto, settings, call):
    """None for a call that is moto's to answer."""
    name = call.input.get("Name", "")
    if call.action == "GetParameter" and PUBLISHED.fullmatch(name):
        image = f"ami-{hashlib.sha256(name.encode()).hexdigest()[:17]}"
        add_image(moto.ec2(call.region), image, name, "arm64" in name)
        reply = {"Parameter": {"Name": name, "Value": image}}
    elif call.action == "GetServiceQuota":
        if call.input["ServiceCode"] != "ec2":
            raise Refusal(400, "NoSuchResourceException", "There is no such quota.")
        reply = {"Quota": {"Value": settings.vcpu_quotas.get(call.input["QuotaCode"], 1000.0)}}
    else:
        return None
    return 200, "application/x-amz-json-1.1", json.dumps(reply).encode()
