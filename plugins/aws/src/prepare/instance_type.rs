//! What an instance type has, and the Ray resources that follow.

use raylift_sdk::Result;
use raylift_sdk::json::{items, text};
use serde_json::{Value, json};

use crate::api::{Api, Tolerate, number};
use crate::config::invalid;

/// Ray gives the rest to its object store.
const SHARE_OF_MEMORY: f64 = 0.7;

#[derive(Default)]
pub(crate) struct InstanceType {
    pub(crate) name: String,
    pub(crate) vcpus: i64,
    memory_mib: i64,
    pub(crate) architectures: Vec<String>,
    /// Their number and their model.
    pub(crate) gpus: Option<(i64, String)>,
    pub(crate) neuron_cores: i64,
}

impl InstanceType {
    pub(crate) fn read(api: Api, name: &str) -> Result<Self> {
        if name.is_empty() {
            return Err(invalid(
                "neither it nor its launch template has an `InstanceType`",
            ));
        }
        let found = api.list(
            "DescribeInstanceTypes",
            json!({"InstanceType": [name]}),
            "InstanceTypeSet",
        );
        let found = found
            .tolerate(&["InvalidInstanceType"])?
            .and_then(|mut found| found.pop());
        let missing = || invalid(format!("`{}` has no instance type `{name}`", api.region));
        Ok(Self::from_description(&found.ok_or_else(missing)?))
    }

    pub(crate) fn from_description(found: &Value) -> Self {
        let count = |value| number(value).unwrap_or_default();
        let gpu = items(&found["GpuInfo"]["Gpus"]).first();
        let name = text(&found["InstanceType"]);
        let neurons = items(&found["NeuronInfo"]["NeuronDevices"]).iter();
        let architectures = items(&found["ProcessorInfo"]["SupportedArchitectures"]).iter();
        Self {
            name: name.to_owned(),
            vcpus: count(&found["VCpuInfo"]["DefaultVCpus"]),
            memory_mib: count(&found["MemoryInfo"]["SizeInMiB"]),
            architectures: architectures.map(|it| text(it).to_owned()).collect(),
            gpus: gpu.map(|gpu| (count(&gpu["Count"]), text(&gpu["Name"]).to_owned())),
            neuron_cores: neurons
                .map(|it| count(&it["Count"]) * count(&it["CoreInfo"]["Count"]))
                .sum(),
        }
    }

    /// The same that Ray's provider fills in.
    pub(crate) fn resources(&self, is_head: bool) -> Value {
        let mut resources = json!({"CPU": self.vcpus});
        if !is_head {
            resources["memory"] = json!(((self.memory_mib << 20) as f64 * SHARE_OF_MEMORY) as i64);
        }
        if let Some((count @ 1.., model)) = &self.gpus {
            resources["GPU"] = json!(count);
            resources[format!("accelerator_type:{model}")] = json!(1);
        }
        if self.neuron_cores > 0 {
            resources["neuron_cores"] = json!(self.neuron_cores);
            resources["accelerator_type:aws-neuron-core"] = json!(1);
        }
        resources
    }
}
