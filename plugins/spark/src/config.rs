//! The plugin's sections of a cluster file, and what can be checked without Spark.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Normalized};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Spark;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// `spark://HOST:PORT`, `yarn` or `local[N]`. By default, that of `spark-defaults.conf`.
    pub(crate) master: Option<String>,
    /// Any settings of Spark's.
    #[serde(default)]
    pub(crate) conf: BTreeMap<String, Setting>,
    /// Where each node makes its directory, on the driver and the executors. By default `/tmp`.
    pub(crate) temp_root_dir: Option<String>,
    /// Where each node copies Ray's logs as it ends.
    pub(crate) collect_log_to_path: Option<String>,
    /// Let a plain `ray.init()` on this computer find the cluster. There can be only one.
    #[serde(default)]
    pub(crate) global: bool,
    /// Refuse workers with under 4 CPUs or 10 GiB of heap, in place of a note.
    #[serde(default)]
    pub(crate) strict_mode: bool,
    /// How long to wait for an executor, or for the next worker to get a slot. By default 120.
    #[schemars(range(min = 1))]
    slot_timeout_s: Option<u32>,
    /// Set by `raylift.spark`: where to meet the Python session whose Spark is used.
    pub(crate) session: Option<String>,
    /// For Ray's own autoscaler. It has no effect.
    #[serde(rename = "use_node_id_as_ip")]
    _use_node_id_as_ip: Option<bool>,
    /// For Ray's own autoscaler. It has no effect.
    #[serde(rename = "disable_node_updaters")]
    _disable_node_updaters: Option<bool>,
    /// For Ray's own autoscaler. It has no effect.
    #[serde(rename = "disable_launch_config_check")]
    _disable_launch_config_check: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Setting {
    Text(String),
    Number(serde_json::Number),
    Switch(bool),
}

impl JsonSchema for Setting {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Setting".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"type": "string"}, {"type": ["number", "boolean"]}]})
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Switch(switch) => switch.fmt(f),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// More options of `ray start`, with `foo_bar` for `--foo-bar`.
    #[serde(default)]
    pub(crate) options: Map<String, Value>,
    /// As many workers as the executors have slots for. `max_workers: -1` says the same.
    #[serde(default)]
    pub(crate) every_slot: bool,
}

impl Config {
    pub(crate) fn slot_timeout(&self) -> f64 {
        self.slot_timeout_s.unwrap_or(120).into()
    }

    pub(crate) fn master(&self) -> Option<String> {
        self.master
            .clone()
            .or_else(|| self.conf.get("spark.master").map(Setting::to_string))
    }

    /// A resource of the head or a worker, by the name under which the user sets it.
    pub(crate) fn name_of(&self, resource: &str, head: bool) -> String {
        let argument = match resource {
            "CPU" => "num_cpus",
            "GPU" => "num_gpus",
            other => other,
        };
        match self.session {
            Some(_) => format!("`{argument}_{}_node`", if head { "head" } else { "worker" }),
            None => format!("`resources.{resource}`"),
        }
    }
}

pub(crate) const MASTERS: &str =
    "use a standalone master (`spark://HOST:PORT`), `yarn` or `local[N]`";

pub(crate) fn is_local(master: &str) -> bool {
    master == "local" || master.starts_with("local[")
}

pub(crate) fn is_supported(master: &str) -> bool {
    is_local(master)
        || master == "yarn"
        || master.starts_with("spark://")
        || master.starts_with("local-cluster[")
}

/// Whether `spark-submit` reads it before the bridge runs, so that it must stand in the command line.
fn is_for_submit(key: &str) -> bool {
    [
        "spark.master",
        "spark.driver.",
        "spark.jars",
        "spark.files",
        "spark.archives",
        "spark.submit.",
        "spark.pyspark.",
    ]
    .iter()
    .any(|start| key.starts_with(start))
}

const NAMING_FILES: [&str; 4] = [
    "spark.files",
    "spark.jars",
    "spark.archives",
    "spark.submit.pyFiles",
];

fn is_relative(path: &str) -> bool {
    !path.is_empty() && !path.starts_with('/') && !path.contains(':')
}

pub(crate) fn names_a_secret(text: &str) -> bool {
    text.contains("${secret:")
}

fn under(parent: &str, key: &str) -> String {
    format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"))
}

fn check_provider(config: &Config, found: &mut Normalized) {
    if let Some(master) = config.master().filter(|master| !is_supported(master)) {
        let path = if config.master.is_some() {
            "/provider/master"
        } else {
            "/provider/conf/spark.master"
        };
        found.error(
            path,
            format!("Ray cannot run on the master `{master}`"),
            MASTERS,
        );
    }
    let has_port = |master: &str| {
        master
            .rsplit(':')
            .next()
            .is_some_and(|port| port.parse::<u16>().is_ok())
    };
    if config
        .master
        .as_ref()
        .is_some_and(|master| master.starts_with("spark://") && !has_port(master))
    {
        found.error(
            "/provider/master",
            "a standalone master needs its port",
            "Spark's default is `:7077`",
        );
    }
    for (key, value) in config
        .conf
        .iter()
        .map(|(key, value)| (key, value.to_string()))
    {
        let path = under("/provider/conf", key);
        if !key.starts_with("spark.") || key.contains(['=', '\0']) || value.contains('\0') {
            found.error(
                &path,
                format!("`{key}` cannot be a setting of Spark's"),
                "a name starts with `spark.`, and has no `=`",
            );
        } else if key == "spark.submit.deployMode" && value != "client" {
            found.error(
                &path,
                "the driver must run on this computer, beside Ray's head",
                "remove it",
            );
        } else if key == "spark.master"
            && config
                .master
                .as_ref()
                .is_some_and(|master| *master != value)
        {
            found.error(&path, "`master` names another", "remove one of the two");
        } else if NAMING_FILES.contains(&key.as_str())
            && value.split(',').map(str::trim).any(is_relative)
        {
            found.error(
                &path,
                format!("`{key}` needs whole paths or URLs"),
                "the driver runs in a directory of its own",
            );
        } else if is_for_submit(key) && names_a_secret(&value) {
            let message = format!(
                "`{key}` stands in the command line of `spark-submit`, where others can read it"
            );
            found.error(&path, message, "put it in `spark-defaults.conf`");
        }
    }
    for (key, path) in [
        ("temp_root_dir", &config.temp_root_dir),
        ("collect_log_to_path", &config.collect_log_to_path),
    ] {
        if path
            .as_ref()
            .is_some_and(|path| !path.starts_with('/') || path.contains(char::is_control))
        {
            let hint = "it is used on the executors too";
            found.error(
                &under("/provider", key),
                format!("`{key}` must be a whole path, from `/`"),
                hint,
            );
        }
    }
    if config.global && config.temp_root_dir.is_some() {
        let message =
            "a global cluster uses Ray's default directory, where `ray.init()` looks for it";
        found.error("/provider/temp_root_dir", message, "remove it");
    }
}

/// Why an option may not be given, as what to do in its place.
fn owned(config: &Config, key: &str, head: bool) -> Option<String> {
    let set = |what: String| Some(format!("set {what} in its place"));
    match (key, head) {
        ("temp_dir", _) if config.session.is_some() => set("`ray_temp_root_dir`".into()),
        ("temp_dir", _) => set("`provider.temp_root_dir`".into()),
        ("num_cpus", _) => set(config.name_of("CPU", head)),
        ("num_gpus", _) => set(config.name_of("GPU", head)),
        ("memory" | "object_store_memory", false) => set(config.name_of(key, head)),
        ("block" | "head" | "dashboard_agent_listen_port", _)
        | ("node_ip_address" | "port" | "autoscaling_config", true)
        | ("address" | "min_worker_port" | "max_worker_port", false) => Some("remove it".into()),
        _ => None,
    }
}

fn check_options(
    config: &Config,
    path: &str,
    options: &Map<String, Value>,
    head: bool,
    found: &mut Normalized,
) {
    let node = if head { "the head" } else { "a worker" };
    for (key, value) in options {
        let path = under(&format!("{path}/node_config/options"), key);
        if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            found.error(
                &path,
                format!("`{key}` cannot be an option of {node}"),
                "write `--foo-bar` as `foo_bar`",
            );
        } else if let Some(hint) = owned(config, key, head) {
            found.error(
                &path,
                format!("raylift sets the option `{key}` of {node}"),
                &hint,
            );
        } else if ["dashboard_port", "ray_client_server_port"].contains(&key.as_str())
            && port(value).is_none()
        {
            found.error(&path, format!("`{key}` must be a port"), "");
        }
    }
}

pub(crate) fn port(value: &Value) -> Option<u16> {
    value
        .as_str()
        .map_or(value.to_string(), str::to_owned)
        .parse()
        .ok()
        .filter(|port| *port > 0)
}

pub(crate) fn normalize(cluster: &Cluster<Spark>) -> Normalized {
    let (config, mut found) = (&cluster.provider, Normalized::default());
    check_provider(config, &mut found);
    let mut fillers = 0;
    for (name, node_type) in &cluster.node_types {
        let (path, head) = (
            Normalized::node_type(name),
            name == cluster.head_node_type(),
        );
        check_options(
            config,
            &path,
            &node_type.node_config.options,
            head,
            &mut found,
        );
        let (resources, fills) = (&node_type.resources, node_type.node_config.every_slot);
        for resource in ["CPU", "GPU", "memory", "object_store_memory"] {
            let least = if resource == "CPU" && !head { 1.0 } else { 0.0 };
            if resources
                .get(resource)
                .is_some_and(|amount| *amount < least || amount.fract() != 0.0)
            {
                let message = format!(
                    "{} must be a whole number from {least}",
                    config.name_of(resource, head)
                );
                found.error(&format!("{path}/resources/{resource}"), message, "");
            }
        }
        if !head && resources.contains_key("GPU") && !resources.contains_key("CPU") {
            found.error(
                &format!("{path}/resources/GPU"),
                "a worker with a number of GPUs needs a `CPU` too",
                "",
            );
        }
        fillers += u32::from(fills);
        if head && (fills || node_type.min_workers.max(node_type.max_workers) > 0) {
            found.error(
                &path,
                "the head's type can have no workers",
                "give the workers a type of their own",
            );
        } else if fills && node_type.min_workers.max(node_type.max_workers) > 0 {
            let message =
                "a type that takes every slot has a fixed size, so it can have no other limit";
            found.error(
                &path,
                message,
                "remove `min_workers`, or give `max_workers` a number in place of -1",
            );
        } else if fills
            && (fillers > 1
                || cluster
                    .node_types
                    .values()
                    .any(|other| other.min_workers > 0))
        {
            found.error(
                &path,
                "a type that takes every slot leaves none for another",
                "give it a number of workers",
            );
        }
    }
    found
}
