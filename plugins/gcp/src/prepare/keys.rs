//! The SSH key in the project's metadata, which every machine then accepts.

use raylift_sdk::{Cluster, Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::{Wanted, What, write};
use crate::Gcp;
use crate::api::{Api, items, text};
use crate::config::{self, NodeConfig};

pub(crate) struct Key {
    pub(super) name: String,
    pub(super) user: String,
    /// Its type and its material.
    pub(super) public: String,
}

/// An instance's metadata is a list of items, and a TPU's a mapping.
fn entry<'a>(metadata: &'a Value, key: &str) -> Option<&'a str> {
    let item = items(&metadata["items"])
        .iter()
        .find(|item| item["key"] == key);
    item.map_or(&metadata[key], |item| &item["value"]).as_str()
}

fn flag(metadata: &Value, key: &str) -> Option<bool> {
    entry(metadata, key)
        .map(|value| ["true", "1", "y", "yes"].contains(&value.to_lowercase().as_str()))
}

pub(super) fn may_trim(cluster: &Cluster<Gcp>) -> bool {
    cluster.provider.trim_ssh_keys
        || cluster
            .host
            .variable("RAY_TRIM_AUTOSCALER_SSH_KEYS")
            .is_some_and(|value| value == "1")
}

fn own_metadata(node: &NodeConfig) -> &Value {
    node.get("metadata").unwrap_or(&Value::Null)
}

/// `project` is the project's metadata, in which an organisation that requires OS Login turns it on.
pub(super) fn uses_os_login(node: &NodeConfig, project: &Value) -> bool {
    flag(own_metadata(node), "enable-oslogin").or(flag(project, "enable-oslogin")) == Some(true)
}

/// Fails where the machines would ignore the project's keys, and so never let anyone in.
pub(super) fn check_logins(cluster: &Cluster<Gcp>, project: &Value) -> Result<()> {
    let blocks = |node: &NodeConfig| {
        flag(own_metadata(node), "block-project-ssh-keys") == Some(true)
            && !uses_os_login(node, project)
    };
    match cluster.node_types.iter().find(|(_, node_type)| blocks(&node_type.node_config)) {
        None => Ok(()),
        Some((name, _)) => Err(Error::new(
            ErrorKind::InvalidConfig,
            format!("`{name}` has `block-project-ssh-keys`, so its machines ignore the SSH keys in the project's metadata"),
        )
        .hint("give `auth.ssh_private_key`, and its public half as `ssh-keys` in that `metadata`")),
    }
}

/// Whether a key in a machine's own metadata works for every node type. OS Login ignores it, and
/// metadata in a request would replace a template's.
pub(super) fn can_install_controller_key(cluster: &Cluster<Gcp>, project: &Value) -> bool {
    cluster
        .node_types
        .values()
        .map(|node_type| &node_type.node_config)
        .all(|node| {
            !uses_os_login(node, project)
                && (own_metadata(node).is_object() || !node.contains_key("sourceInstanceTemplate"))
        })
}

/// Lets the autoscaler on the head log in to a machine that it creates, and to no other in the project.
pub(crate) fn add_controller_key(cluster: &Cluster<Gcp>, body: &mut Value, is_tpu: bool) {
    let Some(key) = cluster.config["raylift"]["controller_public_key"].as_str() else {
        return;
    };
    let line = format!(
        "{}:{key} raylift-controller",
        text(&cluster.config["auth"]["ssh_user"])
    );
    let metadata = &mut body["metadata"];
    let present = entry(metadata, "ssh-keys").unwrap_or_default().lines();
    if present.clone().any(|known| known == line) {
        return;
    }
    let others = present.filter(|known| !known.ends_with(" raylift-controller"));
    let lines = others.chain([line.as_str()]).collect::<Vec<_>>().join("\n");
    if is_tpu {
        metadata["ssh-keys"] = lines.into();
    } else {
        let others = items(&metadata["items"])
            .iter()
            .filter(|item| item["key"] != "ssh-keys")
            .cloned();
        metadata["items"] = others
            .chain([json!({"key": "ssh-keys", "value": lines})])
            .collect();
    }
}

/// Launchers write `USER:TYPE MATERIAL USER`. People's keys end otherwise, and are never dropped.
pub(crate) fn trim(lines: &mut Vec<String>) -> usize {
    let is_launchers = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [start, _, comment] => start
            .split_once(':')
            .is_some_and(|(user, _)| user == comment),
        _ => false,
    };
    let dropped = lines
        .iter()
        .filter(|line| is_launchers(line))
        .count()
        .div_ceil(2);
    let mut left = dropped;
    lines.retain(|line| {
        !(is_launchers(line) && left.checked_sub(1).map(|fewer| left = fewer).is_some())
    });
    dropped
}

impl Key {
    /// None where the file names a key.
    pub(super) fn wanted(cluster: &Cluster<Gcp>, api: &Api) -> Result<Option<Self>> {
        let (auth, provider) = (&cluster.config["auth"], &cluster.provider);
        if !auth["ssh_private_key"].is_null() {
            return Ok(None);
        }
        let (user, region) = (
            text(&auth["ssh_user"]),
            provider
                .region
                .as_deref()
                .unwrap_or(config::region_of(&provider.availability_zone)),
        );
        // Ray's name for its first key, so the host finds one that `ray up` has made.
        let name = format!("ray-autoscaler_gcp_{region}_{}_{user}_0", api.project);
        let public = cluster
            .host
            .key_pair(&name)?
            .split(' ')
            .take(2)
            .collect::<Vec<_>>()
            .join(" ");
        Ok(Some(Self {
            name,
            user: user.to_owned(),
            public,
        }))
    }

    /// The metadata carries its fingerprint, so a change that came between is never overwritten.
    pub(super) fn add(&self, api: &Api, metadata: &Value, must_trim: bool) -> Wanted {
        let mut lines: Vec<_> = entry(metadata, "ssh-keys")
            .unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect();
        let start = format!("{}:{}", self.user, self.public);
        if lines
            .iter()
            .any(|line| line.trim().split(' ').take(2).eq(start.split(' ')))
        {
            return None;
        }
        let trimmed = if must_trim {
            format!(", and drop {} older ones", trim(&mut lines))
        } else {
            String::new()
        };
        lines.push(format!("{start} {}", self.user));
        let others = items(&metadata["items"])
            .iter()
            .filter(|item| item["key"] != "ssh-keys")
            .cloned();
        let all: Vec<_> = others
            .chain([json!({"key": "ssh-keys", "value": lines.join("\n")})])
            .collect();
        let request = api
            .compute("POST", &["setCommonInstanceMetadata"])
            .json(&json!({"fingerprint": metadata["fingerprint"], "items": all}));
        write(
            What::Key,
            format!(
                "add an SSH key for `{}` to the project's metadata{trimmed}",
                self.user
            ),
            request,
        )
    }
}
