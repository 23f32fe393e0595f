"""What AWS publishes and moto lacks: today's images, prices, and EC2's quotas."""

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


def products(settings, call):
    """Each filter that is left out lets another, dearer product through."""
    assert call.region in ("us-east-1", "eu-central-1", "ap-south-1"), "it answers nowhere else"
    filters = {one["Field"]: one["Value"] for one in call.input["Filters"]}
    price = settings.prices.get(filters["instanceType"])
    plain = {"regionCode": settings.region, "operation": "RunInstances", "tenancy": "Shared"}
    plain["capacitystatus"] = "Used"
    offers = [(plain, 1), *(({**plain, key: "other"}, 7) for key in plain)]
    for attributes, factor in offers if price else []:
        if all(filters.get(key, value) == value for key, value in attributes.items()):
            rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price * factor:.10f}"}}
            terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}}
            yield json.dumps({"product": {"attributes": attributes}, "terms": terms})


def spot_history(settings, call):
    assert call.input["ProductDescriptions"] == ["Linux/UNIX"] and "StartTime" in call.input
    items = "".join(
        f"<item><availabilityZone>{call.region}{zone}</availabilityZone>"
        f"<spotPrice>{price:.6f}</spotPrice></item>"
        for zone, price in settings.spot_prices.items()
    )
    inner = f"<spotPriceHistorySet>{items}</spotPriceHistorySet><nextToken/>"
    return f"<{call.action}Response>{inner}</{call.action}Response>".encode()


def answer(moto, settings, call):
    """None for a call that is moto's to answer."""
    name = call.input.get("Name", "")
    if call.action == "GetParameter" and PUBLISHED.fullmatch(name):
        image = f"ami-{hashlib.sha256(name.encode()).hexdigest()[:17]}"
        add_image(moto.ec2(call.region), image, name, "arm64" in name)
        reply = {"Parameter": {"Name": name, "Value": image}}
    elif call.action == "GetProducts":
        reply = {"FormatVersion": "aws_v1", "PriceList": list(products(settings, call))}
    elif call.action == "DescribeSpotPriceHistory":
        return 200, "text/xml", spot_history(settings, call)
    elif call.action == "GetServiceQuota":
        if call.input["ServiceCode"] != "ec2":
            raise Refusal(400, "NoSuchResourceException", "There is no such quota.")
        reply = {"Quota": {"Value": settings.vcpu_quotas.get(call.input["QuotaCode"], 1000.0)}}
    else:
        return None
    return 200, "application/x-amz-json-1.1", json.dumps(reply).encode()
