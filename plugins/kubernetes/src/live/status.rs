//! A cluster's state, in the contract's word and the platform's reason.
//!
//! It is read from the pods, since a `RayCluster` that has once been `ready` goes on saying so.

use raylift_sdk::managed::State;
use serde_json::Value;

use crate::api::{items, text};
use crate::live::{AUTOSTOPPED, Live, Pod};
use crate::manifest::{QUEUE, pods_of};
use crate::wrapper;

pub(crate) type Verdict = (State, Option<String>);

fn because(state: State, reason: impl Into<String>) -> Verdict {
    (state, Some(reason.into()))
}

pub(super) fn condition<'a>(status: &'a Value, kind: &str, holds: bool) -> Option<&'a Value> {
    let wanted = if holds { "True" } else { "False" };
    items(&status["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == wanted)
}

/// How a container has terminated, in words that follow its name.
pub(crate) fn ending(terminated: &Value) -> String {
    let when = terminated["finishedAt"]
        .as_str()
        .map(|time| format!(" at {time}"))
        .unwrap_or_default();
    match text(&terminated["reason"]) {
        "OOMKilled" => format!("ran out of memory (OOMKilled){when}"),
        _ => format!("exited with status {}{when}", terminated["exitCode"]),
    }
}

pub(crate) fn words(source: &Value) -> String {
    let parts = [&source["reason"], &source["message"]].map(text);
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .map(|part| part.trim_end_matches('.'))
        .collect::<Vec<_>>()
        .join(": ")
}

/// What today's `AppWrapper` says of itself. None while its cluster says more.
fn of_phase(wrapper: &Value) -> Option<Verdict> {
    let status = &wrapper["status"];
    let why = condition(status, "Unhealthy", true)
        .map(|why| format!(": {}", words(why)))
        .unwrap_or_default();
    match text(&status["phase"]) {
        ended @ ("Failed" | "Succeeded") => Some(because(
            State::Failed,
            format!("its AppWrapper has the phase {ended}{why}"),
        )),
        "Resetting" => Some(because(
            State::Starting,
            format!("its AppWrapper is making it again{why}"),
        )),
        _ => None,
    }
}

/// For an `AppWrapper` whose cluster does not exist.
pub(crate) fn of_wrapper(wrapper: &Value, workloads: &[Value]) -> Verdict {
    if wrapper::is_current(wrapper) {
        let queue = wrapper["metadata"]["labels"][QUEUE].as_str();
        let verdict = of_phase(wrapper)
            .or_else(|| held(wrapper["spec"]["suspend"] == true, queue, workloads));
        return verdict.unwrap_or(because(
            State::Starting,
            "its AppWrapper has not made it yet",
        ));
    }
    let status = &wrapper["status"];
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

/// Whether waiting cannot get a Workload its quota. Another flavor may have room once others end.
fn needs_someone(refusal: &Value) -> bool {
    let message = text(&refusal["message"]);
    let is_too_large =
        refusal["reason"] == "ExceedsMaxQuota" || message.contains("maximum capacity");
    ["Inadmissible", "Misconfigured"].contains(&text(&refusal["reason"]))
        || (is_too_large && !message.contains("unused quota"))
}

/// For a cluster that is not meant to have pods now. `queue` and `workloads` are Kueue's, the newest last.
pub(crate) fn held(
    is_suspended: bool,
    queue: Option<&str>,
    workloads: &[Value],
) -> Option<Verdict> {
    let status = &workloads.last().unwrap_or(&Value::Null)["status"];
    let refusal = condition(status, "QuotaReserved", false);
    match queue {
        _ if !workloads.is_empty()
            && workloads
                .iter()
                .all(|workload| workload["spec"]["active"] == false) =>
        {
            let by_kueue = condition(status, "Evicted", true)
                .filter(|why| text(&why["reason"]).starts_with("DeactivatedDueTo"));
            let why = by_kueue.map_or("its workload is not active", |why| text(&why["message"]));
            Some(because(State::Stopped, format!("suspended: {why}")))
        }
        Some(queue) if is_suspended && refusal.is_some_and(needs_someone) => Some(because(
            State::Failed,
            format!(
                "the queue `{queue}` cannot admit it: {}",
                text(&refusal?["message"])
            ),
        )),
        _ if !is_suspended => None,
        None => Some(because(State::Stopped, "suspended")),
        Some(queue) => {
            let why = refusal.or(condition(status, "Evicted", true));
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

/// Those that Kueue still acts on, the newest last.
pub(crate) fn unfinished(mut workloads: Vec<Value>) -> Vec<Value> {
    workloads.retain(|one| {
        one["metadata"]["deletionTimestamp"].is_null()
            && condition(&one["status"], "Finished", true).is_none()
    });
    workloads.sort_by_key(|one| text(&one["metadata"]["creationTimestamp"]).to_owned());
    workloads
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

    /// The Event outlasts its cause, so it counts only while a pod is missing.
    fn failure_to_create(&self) -> Option<String> {
        self.last_failure
            .clone()
            .filter(|_| (self.pods.len() as u64) < self.least_pods())
    }

    /// Whether Kueue has suspended it for a deactivated Workload, and given back its quota.
    pub(crate) fn has_left_queue(&self) -> bool {
        let is_out = |workload: &Value| {
            workload["spec"]["active"] == false
                && condition(&workload["status"], "QuotaReserved", true).is_none()
        };
        self.suspendable()["spec"]["suspend"] == true
            && matches!(&self.workloads[..], [only] if is_out(only))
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
        let (status, suspendable) = (&self.cluster["status"], self.suspendable());
        let (is_suspended, queue) = (
            suspendable["spec"]["suspend"] == true,
            suspendable["metadata"]["labels"][QUEUE].as_str(),
        );
        if self.is_leaving() && self.cleans_redis() {
            return because(
                State::Unknown,
                "it is being deleted, and KubeRay is removing its data from Redis",
            );
        } else if self.is_leaving() {
            return because(State::Unknown, "it is being deleted");
        } else if self.top().is_null() {
            return (State::Absent, None);
        } else if is_suspended && queue.is_some() && self.workloads.is_empty() {
            // This is no queue, so the wait has a deadline.
            return because(
                State::Starting,
                "Kueue has made no Workload for it yet; if that lasts, Kueue's own log says why",
            );
        } else if self.cluster.is_null() {
            return of_wrapper(&self.wrapper, &self.workloads);
        } else if let Some(verdict) = of_phase(&self.wrapper) {
            return verdict;
        } else if let Some(why) = self.cluster["metadata"]["annotations"][AUTOSTOPPED]
            .as_str()
            .filter(|_| is_suspended)
        {
            return because(
                State::Stopped,
                format!("suspended by autostop, since {why}"),
            );
        } else if let Some(refusal) = self.refusal() {
            let state = if self.has_head() {
                State::Degraded
            } else {
                State::Failed
            };
            return because(state, format!("KubeRay refuses its spec: {refusal}"));
        } else if let Some(held) = held(is_suspended, queue, &self.workloads) {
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
                _ if let Some(failure) = self.failure_to_create() => {
                    because(State::Starting, failure)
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
        match (
            self.shortfall(),
            trouble.or(failure(status)).or(self.failure_to_create()),
        ) {
            (None, _) => (State::Ready, None),
            (Some(shortfall), Some(trouble)) => {
                because(State::Degraded, format!("{shortfall}; {trouble}"))
            }
            (Some(shortfall), None) => because(State::Starting, shortfall),
        }
    }
}
