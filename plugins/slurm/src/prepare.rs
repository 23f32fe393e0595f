//! Finding out which Slurm this is, and what each node type's job will have.

use raylift_sdk::{Cluster, Prepared, Result};
use serde_json::{Map, Value, json};

use crate::Slurm;
use crate::config::NodeConfig;
use crate::site::Site;

/// It opens only the SSH servers inside the user's jobs.
const KEY_NAME: &str = "jobs";
/// Ray refuses a smaller object store.
const MIN_STORE_MIB: u64 = 80;

/// As Ray does, it gives the object store three tenths of the memory.
pub(crate) fn resources(
    cpus: Option<u64>,
    memory_mib: Option<u64>,
    gpus: u64,
) -> Map<String, Value> {
    let store = memory_mib.map(|all| MIN_STORE_MIB.max(all * 3 / 10));
    let rest = memory_mib
        .zip(store)
        .map(|(all, store)| all.saturating_sub(store));
    let amounts = [
        ("CPU", cpus),
        ("GPU", Some(gpus)),
        ("memory", rest.map(|mib| mib << 20)),
        ("object_store_memory", store.map(|mib| mib << 20)),
    ];
    let known = |(name, amount): (&str, Option<u64>)| Some((name.to_owned(), amount?.into()));
    amounts.into_iter().filter_map(known).collect()
}

fn mebibytes(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let number = u64::from(digits.parse::<u32>().ok()?);
    match text[digits.len()..].to_uppercase().trim_end_matches('B') {
        "K" => Some(number >> 10),
        "" | "M" => Some(number),
        "G" => Some(number << 10),
        "T" => Some(number << 20),
        _ => None,
    }
}

/// The sum of a list like `a100:2,v100:1`, in which a missing number is 1.
fn count<'a>(entries: impl Iterator<Item = &'a str>) -> u64 {
    let number = |entry: &str| entry.rsplit(':').next()?.parse::<u32>().ok();
    entries
        .map(|entry| u64::from(number(entry).unwrap_or(1)))
        .sum()
}

/// What one node of the job gets. `partitions` are lines of a name, CPUs and memory.
pub(crate) fn estimate(node: &NodeConfig, partitions: &[&str]) -> Map<String, Value> {
    let nodes = node.number("nodes").unwrap_or(1).max(1);
    let spread = node.number("ntasks").map(|tasks| tasks.div_ceil(nodes));
    let tasks = node.number("ntasks-per-node").or(spread).unwrap_or(1);
    let listed = |option| node.text(option).map(|list| count(list.split(',')));
    let of_gres = node.text("gres").map(|list| {
        count(
            list.split(',')
                .filter(|it| it.split(':').next() == Some("gpu")),
        )
    });
    let gpus = listed("gpus-per-node")
        .or(listed("gpus").map(|all| all / nodes))
        .or(listed("gpus-per-task").map(|each| each * tasks))
        .or(of_gres)
        .unwrap_or_default();

    let wanted = node.text("partition");
    let smallest = |column: usize| {
        let size = |line: &&str| {
            let words: Vec<_> = line.split(' ').collect();
            let is_wanted = match &wanted {
                Some(names) => names
                    .split(',')
                    .any(|name| name == words[0].trim_end_matches('*')),
                None => words[0].ends_with('*'),
            };
            words
                .get(column)
                .filter(|_| is_wanted)?
                .trim_end_matches('+')
                .parse::<u64>()
                .ok()
        };
        partitions.iter().filter_map(size).min()
    };
    let is_exclusive = node.0.get("exclusive").is_some_and(|value| *value == true);
    let cpus = (smallest(1).filter(|_| is_exclusive))
        .or(node.number("cpus-per-gpu").map(|each| each * gpus))
        .unwrap_or(tasks * node.number("cpus-per-task").unwrap_or(1));
    let size = |option| mebibytes(&node.text(option)?);
    let memory = match size("mem") {
        Some(0) => smallest(2),
        other => other
            .or(size("mem-per-cpu").map(|each| each * cpus))
            .or(size("mem-per-gpu").map(|each| each * gpus)),
    };
    let mut resources = resources(Some(cpus), memory, gpus);
    resources.retain(|name, amount| name != "object_store_memory" && *amount != 0);
    resources
}

pub(crate) fn prepare(cluster: &Cluster<Slurm>) -> Result<Prepared> {
    let described = Site::of(cluster).run("describe", &[])?;
    let mut lines = described.lines();
    let (site, user) = (
        lines.next().unwrap_or_default(),
        lines.next().unwrap_or_default(),
    );
    let partitions: Vec<_> = lines.collect();
    let (mut node_types, mut typed_resources) = (json!({}), json!({}));
    for (name, node_type) in &cluster.node_types {
        let node = &node_type.node_config;
        node_types[name] = json!({"resources": estimate(node, &partitions)});
        if let Some(nodes @ 2..=10_000) = node.number("nodes") {
            node_types[name]["host_resources"] = vec![json!({}); nodes as usize].into();
        }
        typed_resources[name] = Vec::from_iter(node_type.resources.keys().cloned()).into();
    }
    Ok(Prepared {
        node_types,
        data: json!({
            "site": site,
            "user": user,
            "public_key": cluster.host.key_pair(KEY_NAME)?.trim(),
            "typed_resources": typed_resources,
            "checks_on_head": true,
        }),
        location: Some(format!("Slurm cluster {site}, user {user}")),
        account: Some(user.to_owned()),
        ssh_key: Some(KEY_NAME.into()),
        ..Prepared::default()
    })
}
