//! One of a cluster's pods, and what keeps it from running.

use raylift_sdk::managed::Node;
use raylift_sdk::{MachineState, Tags};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::status::{condition, ending, words};
use crate::api::{POD, items, text};

/// Without most of its `spec`.
#[derive(Deserialize, Serialize)]
pub(crate) struct Pod {
    pub(crate) metadata: PodMetadata,
    #[serde(default, skip_serializing)]
    pub(crate) status: Value,
    #[serde(default, skip_serializing)]
    spec: PodSpec,
    /// From its Events: why it has not started.
    #[serde(skip)]
    pub(super) cause: Option<String>,
}

#[derive(Default, Deserialize)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodMetadata {
    pub(crate) name: String,
    pub(super) uid: String,
    labels: Tags,
    pub(super) annotations: Tags,
    deletion_timestamp: Option<String>,
}

impl Pod {
    pub(crate) fn is_head(&self) -> bool {
        self.metadata
            .labels
            .get("ray.io/node-type")
            .is_some_and(|kind| kind == "head")
    }

    pub(crate) fn group(&self) -> &str {
        self.metadata
            .labels
            .get("ray.io/group")
            .map_or("", String::as_str)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Enough to delete it by.
    pub(crate) fn reference(&self) -> Value {
        json!({"kind": POD.name, "metadata": {"name": self.metadata.name, "uid": self.metadata.uid}})
    }

    pub(crate) fn ray_container(&self) -> &str {
        self.spec
            .containers
            .first()
            .map_or("", |container| &container.name)
    }

    fn containers(&self) -> impl Iterator<Item = &Value> {
        ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|key| items(&self.status[key]))
    }

    pub(super) fn is_scheduled(&self) -> bool {
        condition(&self.status, "PodScheduled", false).is_none()
    }

    pub(super) fn has_started(&self) -> bool {
        self.containers()
            .any(|container| container["state"]["waiting"].is_null())
    }

    /// The state of a container that waits for more than time.
    pub(super) fn waiting(&self) -> Option<&Value> {
        let is_trouble = |waiting: &&Value| {
            !["", "ContainerCreating", "PodInitializing"].contains(&text(&waiting["reason"]))
        };
        self.containers()
            .map(|container| &container["state"]["waiting"])
            .find(is_trouble)
    }

    /// How one of its containers last failed.
    pub(crate) fn last_crash(&self) -> Option<String> {
        self.containers().find_map(|container| {
            let ends = [
                &container["state"]["terminated"],
                &container["lastState"]["terminated"],
            ];
            let end = ends
                .into_iter()
                .find(|end| end.is_object())
                .filter(|end| end["exitCode"] != 0)?;
            Some(format!(
                "container `{}` {}",
                text(&container["name"]),
                ending(end)
            ))
        })
    }

    pub(super) fn is_crashing(&self) -> bool {
        self.last_crash().is_some() && !self.is_ready()
    }

    pub(super) fn is_ready(&self) -> bool {
        condition(&self.status, "Ready", true).is_some() && !self.is_leaving()
    }

    /// What keeps it from running, where that is more than time.
    pub(crate) fn trouble(&self) -> Option<String> {
        let has_failed =
            (self.status["phase"] == "Failed").then(|| format!("Failed {}", words(&self.status)));
        let state = has_failed.or(condition(&self.status, "PodScheduled", false)
            .or(self.waiting())
            .map(words));
        let crash = self.last_crash().filter(|_| !self.is_ready());
        let parts: Vec<_> = [crash, state, self.cause.clone()]
            .into_iter()
            .flatten()
            .collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    pub(crate) fn node(&self, head_type: &str) -> Node {
        let state = match text(&self.status["phase"]) {
            _ if self.is_leaving() => MachineState::Terminating,
            _ if self.is_ready() => MachineState::Running,
            "Failed" | "Succeeded" => MachineState::Failed,
            "Unknown" => MachineState::Unknown,
            _ => MachineState::Pending,
        };
        Node {
            id: self.metadata.name.clone(),
            head: self.is_head(),
            node_type: if self.is_head() {
                head_type
            } else {
                self.group()
            }
            .to_owned(),
            state,
            reason: self.trouble(),
            ip: self.status["podIP"].as_str().map(str::to_owned),
        }
    }
}
