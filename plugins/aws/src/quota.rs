//! EC2's quotas, which count the vCPUs of a class of instance types in one region.

use raylift_sdk::json::text;
use raylift_sdk::{Cluster, Error};
use serde_json::Value;

use crate::Aws;
use crate::api::Failure;
use crate::config::is_spot;

/// How the names of instance types start, the class, and its on-demand and spot codes. The first match counts.
const CLASSES: [(&[&str], &str, &str, &str); 10] = [
    (&["dl"], "DL", "L-6E869C2A", "L-85EED4F7"),
    (&["hpc"], "HPC", "L-F7808C92", ""),
    (&["inf"], "Inf", "L-1945791B", "L-B5D1601B"),
    (&["trn"], "Trn", "L-2C3B7624", "L-6B0D517C"),
    (&["g", "vt"], "G and VT", "L-DB2E81BA", "L-3819A6DF"),
    (&["f"], "F", "L-74FC7D96", "L-88CF9481"),
    (&["p"], "P", "L-417A185B", "L-7212CCBC"),
    (&["u"], "High Memory", "L-43DA4232", ""),
    (&["x"], "X", "L-7295265B", "L-E3A00192"),
    (
        &["a", "c", "d", "h", "i", "m", "r", "t", "z"],
        "Standard (A, C, D, H, I, M, R, T, Z)",
        "L-1216C47A",
        "L-34B43A08",
    ),
];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quota {
    pub(crate) name: String,
    pub(crate) code: &'static str,
}

impl Quota {
    pub(crate) fn of(node: &Value) -> Option<Self> {
        let instance_type = text(&node["InstanceType"]);
        let (_, class, on_demand, spot) = CLASSES
            .into_iter()
            .find(|(starts, ..)| starts.iter().any(|start| instance_type.starts_with(start)))?;
        let (name, code) = match is_spot(node) {
            true => (format!("All {class} Spot Instance Requests"), spot),
            false => (format!("Running On-Demand {class} instances"), on_demand),
        };
        (!code.is_empty()).then_some(Self { name, code })
    }

    pub(crate) fn how_to_raise(&self, region: &str) -> String {
        format!(
            "ask for more with `aws service-quotas request-service-quota-increase --region {region} \
             --service-code ec2 --quota-code {} --desired-value VCPUS`",
            self.code
        )
    }
}

/// EC2's own error does not say which quota it means.
pub(crate) fn explain(cluster: &Cluster<Aws>, input: &Value, failure: Failure) -> Error {
    let codes = [
        "VcpuLimitExceeded",
        "InstanceLimitExceeded",
        "MaxSpotInstanceCountExceeded",
    ];
    let Some(quota) = Quota::of(input).filter(|_| codes.contains(&failure.code.as_str())) else {
        return failure.error;
    };
    let (region, Error { kind, message, .. }) = (&cluster.provider.region, failure.error);
    let message = format!(
        "the quota `{}` ({}) in {region} is used up: {message}",
        quota.name, quota.code
    );
    Error::new(kind, message).hint(quota.how_to_raise(region))
}
