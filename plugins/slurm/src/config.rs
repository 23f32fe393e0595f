//! The parts of a cluster file that belong to this provider.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Normalized};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::Slurm;

/// raylift sets these options, or cannot work with them.
const RESERVED: &str = "array chdir cluster-constraint clusters comment error export export-file get-user-env help input \
    job-name no-requeue open-mode output parsable quiet requeue test-only usage version wait wrap";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The login node, which `auth` logs in to. Without it, Slurm's commands run on this machine.
    pub(crate) login_host: Option<String>,
}

/// The long options of `sbatch`, without their dashes. `true` stands for one that takes no value.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NodeConfig(pub(crate) BTreeMap<String, Value>);

impl NodeConfig {
    pub(crate) fn text(&self, option: &str) -> Option<String> {
        match self.0.get(option)? {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }

    pub(crate) fn number(&self, option: &str) -> Option<u64> {
        self.text(option)?.parse().ok()
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        let argument = |(option, value): (&String, &Value)| match self.text(option) {
            Some(text) => Some(format!("--{option}={text}")),
            None => (*value == true).then(|| format!("--{option}")),
        };
        self.0.iter().filter_map(argument).collect()
    }
}

/// What is wrong with an option, and what to do about it.
fn problem(option: &str, value: &Value) -> Option<(String, String)> {
    let long = option
        .trim_start_matches('-')
        .replace('_', "-")
        .to_lowercase();
    let (message, hint) = match value {
        _ if long.len() < 3 || !long.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') => (
            "is not a long option of `sbatch`",
            "write it like `cpus-per-task`".into(),
        ),
        _ if long != option => ("is not how `sbatch` spells it", format!("write `{long}`")),
        _ if RESERVED.split_whitespace().any(|it| it == option) => {
            ("cannot be set for a node's job", "leave it out".into())
        }
        Value::Array(_) | Value::Object(_) => (
            "must be text, a number or `true`",
            "write a list as one text, with commas".into(),
        ),
        Value::String(text) if text.contains("${secret:") => (
            "cannot hold a secret, since other users can see a job's options",
            String::new(),
        ),
        // YAML reads 4:00:00 as the number 14400, which Slurm would take for minutes.
        Value::Number(number) if option.starts_with("time") && number.as_f64() >= Some(60.0) => (
            "needs quotes",
            format!("write it like `{option}: \"4:00:00\"`"),
        ),
        _ if option == "nodes"
            && value
                .as_str()
                .is_some_and(|text| text.parse::<u32>().is_err()) =>
        {
            (
                "must be one number",
                "let the cluster grow with `max_workers`".into(),
            )
        }
        _ => return None,
    };
    Some((format!("`{option}` {message}"), hint))
}

pub(crate) fn normalize(cluster: &Cluster<Slurm>) -> Normalized {
    let mut found = Normalized::default();
    for (name, node_type) in &cluster.node_types {
        let node = &node_type.node_config;
        if node.number("nodes") > Some(1) && node.0.contains_key("gpus-per-task") {
            let path = format!("{}/node_config/gpus-per-task", Normalized::node_type(name));
            let message = "in a job of several nodes, Ray would get only one task's GPUs on each";
            found.error(&path, message, "use `gpus-per-node`");
        }
        for (option, value) in &node.0 {
            if let Some((message, hint)) = problem(option, value) {
                let key = option.replace('~', "~0").replace('/', "~1");
                let path = format!("{}/node_config/{key}", Normalized::node_type(name));
                found.error(&path, message, &hint);
            }
        }
    }
    if cluster.config["docker"]["container_name"]
        .as_str()
        .is_some_and(|name| !name.is_empty())
    {
        let message = "Docker would start its containers outside the job";
        found.error(
            "/docker",
            message,
            "load what Ray needs in `setup_commands`",
        );
    }
    found
}
