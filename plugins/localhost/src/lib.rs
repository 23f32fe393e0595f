//! The `localhost` provider: each node is a process tree with a directory of its own.

mod node;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use raylift_sdk::{
    Cluster, Created, Error, ErrorKind, Machine, Machines, Normalized, Provider, Result, Step,
    Tags, Unit,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::node::{Note, Shared};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Install this version of Ray, even where another is on `PATH`.
    #[schemars(pattern(r"^[0-9]+\.[0-9]+\.[0-9]+[a-z0-9.]*$"))]
    ray_version: Option<String>,
    /// The dashboard's port. By default, a free one.
    #[schemars(range(min = 1))]
    dashboard_port: Option<u16>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// Variables for every process of the node.
    #[serde(default)]
    env: BTreeMap<String, String>,
}

pub struct Localhost;

raylift_sdk::export!(Localhost: Machines);

const COMMAND_LISTS: [&str; 6] = [
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
];

fn stops_ray(command: &str) -> bool {
    let words: Vec<_> = command
        .split(|c: char| c.is_whitespace() || ";&|()`'\"".contains(c))
        .filter(|word| !word.is_empty() && !word.starts_with('-'))
        .collect();
    words
        .windows(2)
        .any(|pair| pair[0].rsplit('/').next() == Some("ray") && pair[1] == "stop")
}

fn escape(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

impl Provider for Localhost {
    type Config = Config;
    type NodeConfig = NodeConfig;

    fn location(_: &Cluster<Self>) -> String {
        "this computer".into()
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        let mut found = Normalized::default();
        let types = cluster
            .node_types
            .keys()
            .map(|name| format!("/available_node_types/{}", escape(name)));
        for section in types.chain([String::new()]) {
            for list in COMMAND_LISTS.map(|list| format!("{section}/{list}")) {
                let commands = cluster
                    .config
                    .pointer(&list)
                    .and_then(|list| list.as_array());
                for (index, command) in commands.into_iter().flatten().enumerate() {
                    if command.as_str().is_some_and(stops_ray) {
                        found.error(
                            &format!("{list}/{index}"),
                            "`ray stop` would end every Ray on this computer",
                            "remove it: raylift stops a node's own processes before it restarts Ray",
                        );
                    }
                }
            }
        }
        for (name, node_type) in &cluster.node_types {
            let valid = |key: &str| {
                key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                    && key.starts_with(|c: char| !c.is_ascii_digit())
            };
            for (key, _) in node_type
                .node_config
                .env
                .iter()
                .filter(|(key, value)| !valid(key) || value.contains('\0'))
            {
                let path = format!(
                    "/available_node_types/{}/node_config/env/{}",
                    escape(name),
                    escape(key)
                );
                found.error(
                    &path,
                    format!("`{key}` cannot be a variable"),
                    "a name has letters, digits and `_`, and a value has no NUL",
                );
            }
        }
        let version = cluster
            .provider
            .ray_version
            .iter()
            .flat_map(|version| version.split('.').take(2));
        if let [major, minor] = version
            .filter_map(|number| number.parse().ok())
            .collect::<Vec<u32>>()[..]
            && (major, minor) < (2, 40)
        {
            found.error(
                "/provider/ray_version",
                "Ray 2.40 is the oldest that raylift supports",
                "",
            );
        }
        if cluster.config["docker"]["container_name"]
            .as_str()
            .is_some_and(|name| !name.is_empty())
        {
            found.error(
                "/docker",
                "`localhost` runs nodes as processes, not in containers",
                "remove `docker`",
            );
        }
        for target in cluster.config["file_mounts"]
            .as_object()
            .into_iter()
            .flat_map(|mounts| mounts.keys())
        {
            if target.starts_with('/') || target.split('/').any(|part| part == "..") {
                found.warning(
                    &format!("/file_mounts/{}", escape(target)),
                    format!("`{target}` is a path on this computer: the nodes share it, and `down` leaves it"),
                    "a path under `~/` gives each node its own copy",
                );
            }
        }
        found
    }
}

impl Machines for Localhost {
    fn list(cluster: &Cluster<Self>, _head_only: bool) -> Result<Vec<Machine>> {
        let nodes = node::all(cluster)?;
        // A worker that outlived its head joins the next one, at that head's ports.
        let ports = nodes
            .iter()
            .find(|(_, note)| note.head)
            .map(|(_, note)| note.shared.ports);
        let paths = cluster.host.paths()?;
        Ok(nodes
            .iter()
            .map(|(tree, note)| note.machine(cluster, tree, ports, &paths))
            .collect())
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        let nodes = node::all(cluster)?;
        // Every node must run the head's Ray, whatever is on `PATH` by now.
        let shared = match nodes.iter().find(|(_, note)| note.head) {
            Some((_, head)) => head.shared.clone(),
            None => Shared::choose(cluster)?,
        };
        let create =
            |unit: &Unit<NodeConfig>| match nodes.iter().find(|(tree, _)| tree.name == unit.name) {
                Some((_, note)) => Ok(note.id.clone()),
                None => Note::spawn(cluster, unit, &shared),
            };
        Ok(Step::Done(units.iter().map(create).collect()))
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        let node = node::all(cluster)?
            .into_iter()
            .find(|(_, note)| note.id == id);
        let (tree, mut note) =
            node.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("node `{id}` is gone")))?;
        note.tags.extend(tags.clone());
        cluster
            .host
            .set_note(&tree.name, &serde_json::to_string(&note)?)
            .map(Step::Done)
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let nodes = node::all(cluster)?
            .into_iter()
            .filter(|(_, note)| ids.contains(&note.id));
        cluster
            .host
            .kill(&nodes.map(|(tree, _)| tree.name).collect::<Vec<_>>())
            .map(Step::Done)
    }
}
