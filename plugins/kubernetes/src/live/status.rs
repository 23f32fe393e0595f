//! A cluster's state, in the contract's word and the platform's reason.
//!
//! It is read from the pods, since a `RayCluster` that has once been `ready` goes on saying so.

use raylift_sdk::MachineState;
use raylift_sdk::managed::{Node, State};
use serde_json::Value;

use crate::api::{items, text};
use crate::live::{Live, Pod};
use crate::manifest::{QUEUE, pods_of};

pub(crate) type Verdict = (State, Option<String>);

fn because(state: State, reason: impl Into<String>) -> Verdict {
    (state, Some(reason.into()))
}

fn condition<'a>(status: &'a Value, kind: &str, holds: bool) -> Option<&'a Value> {
    let wanted = if holds { "True" } else { "False" };
    items(&status["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == wanted)
}

fn words(source: &Value) -> String {
    let parts = [&source["reason"], &source["message"]].map(text);
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .map(|part| part.trim_end_matches('.'))
        .collect::<Vec<_>>()
        .join(": ")
}

/// For an `AppWrapper` whose cluster does not exist.
pub(crate) fn of_wrapper(status: &Value) -> Verdict {
    let latest = |kinds: &[&str]| {
        let fitting = items(&status["conditions"])
            .iter()
            .filter(|condition| kinds.contains(&text(&condition["type"])));
        let latest = fitting.max_by_key(|condition| {
            (
                condition["message"].is_string(),
                text(&condition["lastUpdateMicroTime"]),
            )
        });
        latest
            .map(|condition| format!(": {}", words(condition)))
            .unwrap_or_default()
    };
    match text(&status["state"]) {
        "" => because(State::Queued, "pending: MCAD has given it no status yet"),
        "Pending" => because(
            State::Queued,
            format!(
                "queueing in MCAD{}",
                latest(&["Queueing", "HeadOfLine", "Backoff", "Preempted"])
            ),
        ),
        "Running" | "RunningHoldCompletion" => because(State::Starting, "MCAD has dispatched it"),
        ended @ ("Failed" | "Deleted" | "Completed") => because(
            State::Failed,
            format!("MCAD calls it {ended}{}", latest(&[ended])),
        ),
        other => because(State::Unknown, format!("MCAD calls it {other}")),
    }
}

/// For a cluster that is not meant to have pods now. `queue` and `workload` are Kueue's.
pub(crate) fn held(is_suspended: bool, queue: Option<&str>, workload: &Value) -> Option<Verdict> {
    let status = &workload["status"];
    match queue {
        _ if workload["spec"]["active"] == false => Some(because(
            State::Stopped,
            "suspended: its workload is not active",
        )),
        _ if !is_suspended => None,
        None => Some(because(State::Stopped, "suspended")),
        Some(queue) => {
            let why =
                condition(status, "QuotaReserved", false).or(condition(status, "Evicted", true));
            let why = why
                .map(|why| format!(": {}", text(&why["message"])))
                .unwrap_or_default();
            Some(because(
                State::Queued,
                format!("queueing in `{queue}`{why}"),
            ))
        }
    }
}

/// Why KubeRay cannot make a pod, such as a quota.
pub(crate) fn failure(status: &Value) -> Option<String> {
    let is_failed = status["state"] == "unhealthy"
        || (status["state"] == "failed" && !text(&status["reason"]).is_empty());
    let older = is_failed.then(|| {
        format!(
            "KubeRay calls it {}: {}",
            text(&status["state"]),
            text(&status["reason"])
        )
    });
    condition(status, "ReplicaFailure", true)
        .map(words)
        .or(older)
}

impl Pod {
    fn is_ready(&self) -> bool {
        condition(&self.status, "Ready", true).is_some() && !self.is_leaving()
    }

    /// What keeps it from running, where that is more than time.
    fn trouble(&self) -> Option<String> {
        let containers = ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|key| items(&self.status[key]));
        let is_trouble = |waiting: &&Value| {
            !["", "ContainerCreating", "PodInitializing"].contains(&text(&waiting["reason"]))
        };
        let waiting = containers
            .map(|container| &container["state"]["waiting"])
            .find(is_trouble);
        let has_failed =
            (self.status["phase"] == "Failed").then(|| format!("Failed {}", words(&self.status)));
        has_failed.or(condition(&self.status, "PodScheduled", false)
            .or(waiting)
            .map(words))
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

impl Live {
    fn scales(&self) -> bool {
        self.cluster["spec"]["enableInTreeAutoscaling"] == true
    }

    /// With the head. An autoscaler's workers come and go above each group's least.
    pub(crate) fn least_pods(&self) -> u64 {
        1 + items(&self.cluster["spec"]["workerGroupSpecs"])
            .iter()
            .map(|group| pods_of(group, self.scales()))
            .sum::<u64>()
    }

    pub(crate) fn has_head(&self) -> bool {
        self.pods.iter().any(|pod| pod.is_head() && pod.is_ready())
    }

    /// The first group that has too few ready pods, or too many.
    fn shortfall(&self) -> Option<String> {
        let compare = |group: &Value| {
            let own = || {
                self.pods.iter().filter(|pod| {
                    !pod.is_head() && group["groupName"] == pod.group() && !pod.is_leaving()
                })
            };
            let (ready, wanted) = (
                own().filter(|pod| pod.is_ready()).count() as u64,
                pods_of(group, self.scales()),
            );
            let is_off = ready < wanted || (!self.scales() && own().count() as u64 > wanted);
            is_off.then(|| {
                format!(
                    "`{}` has {ready} of {wanted} pods ready",
                    text(&group["groupName"])
                )
            })
        };
        items(&self.cluster["spec"]["workerGroupSpecs"])
            .iter()
            .find_map(compare)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        let (status, queue) = (
            &self.cluster["status"],
            self.cluster["metadata"]["labels"][QUEUE].as_str(),
        );
        if self.is_leaving() {
            return because(State::Unknown, "it is being deleted");
        } else if self.top().is_null() {
            return (State::Absent, None);
        } else if self.cluster.is_null() {
            return of_wrapper(&self.wrapper["status"]);
        } else if let Some(refusal) = self.refusal() {
            let state = if self.has_head() {
                State::Degraded
            } else {
                State::Failed
            };
            return because(state, format!("KubeRay refuses its spec: {refusal}"));
        } else if let Some(held) = held(
            self.cluster["spec"]["suspend"] == true,
            queue,
            &self.workload,
        ) {
            return held;
        }
        let mut troubled: Vec<_> = self
            .pods
            .iter()
            .filter(|pod| !pod.is_leaving() && pod.trouble().is_some())
            .collect();
        troubled.sort_by_key(|pod| !pod.is_head());
        let trouble = troubled
            .first()
            .and_then(|pod| Some(format!("pod `{}`: {}", pod.metadata.name, pod.trouble()?)));
        if !self.has_head() {
            return match (trouble, failure(status)) {
                (Some(trouble), _) => because(State::Starting, trouble),
                (None, Some(failure)) if !self.pods.iter().any(Pod::is_head) => {
                    because(State::Failed, failure)
                }
                _ if status.is_null() && self.pods.is_empty() => because(
                    State::Starting,
                    "pending: KubeRay has given it no status yet",
                ),
                _ => because(State::Starting, "the head is not ready yet"),
            };
        } else if let Some(pod) = self
            .pods
            .iter()
            .find(|pod| self.is_stale(pod) && !pod.is_leaving())
        {
            return because(
                State::Degraded,
                format!(
                    "pod `{}` is from an earlier config, which `up` ends",
                    pod.metadata.name
                ),
            );
        }
        match (self.shortfall(), trouble.or(failure(status))) {
            (None, _) => (State::Ready, None),
            (Some(shortfall), Some(trouble)) => {
                because(State::Degraded, format!("{shortfall}; {trouble}"))
            }
            (Some(shortfall), None) => because(State::Starting, shortfall),
        }
    }
}
