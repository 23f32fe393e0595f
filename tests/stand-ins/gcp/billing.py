"""The Cloud Billing Catalog's SKUs of Compute Engine."""

from errors import require

# Dollars for an hour of a core, a GiB or a GPU. Other regions and commitments cost otherwise.
RATES = [
    ("N2 Instance Core running in Americas", "OnDemand", 0.03),
    ("N2 Instance Ram running in Americas", "OnDemand", 0.005),
    ("Spot Preemptible N2 Instance Core running in Americas", "Preemptible", 0.01),
    ("Spot Preemptible N2 Instance Ram running in Americas", "Preemptible", 0.00125),
    ("N2 Instance Core running in Americas", "Commit1Yr", 0.02),
    ("Nvidia Tesla T4 GPU running in Americas", "OnDemand", 1.35),
]


def sku(description, usage, dollars, region):
    price = {"units": str(int(dollars)), "nanos": round(dollars % 1 * 1e9)}
    return {
        "description": description,
        "category": {"resourceFamily": "Compute", "usageType": usage},
        "serviceRegions": [region],
        "pricingInfo": [{"pricingExpression": {"tieredRates": [{"unitPrice": price}]}}],
    }


def list_skus(world, call):
    require(call.values == ["6F81-5844-456A"], "that service is not Compute Engine")
    skus = [sku(*rate, "us-west1") for rate in RATES]
    skus += [sku(name, usage, 2 * dollars, "asia-east1") for name, usage, dollars in RATES]
    return world.page(call, "skus", {f"{index:03}": one for index, one in enumerate(skus)})


METHODS = {
    "cloudbilling.services.skus.list": list_skus,
}
