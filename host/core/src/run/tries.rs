//! The tries of a job on one cluster. Ray's job list is their only record, so the watcher and the cluster's
//! autoscaler can both read it and reach the same decision.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A job's id in Ray. Tries are numbered from 0 across all of a run's clusters.
pub fn try_id(first_id: &str, number: u32) -> String {
    match number {
        0 => first_id.to_owned(),
        _ => format!("{first_id}-retry{number}"),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TryEnd {
    Succeeded,
    Failed,
    /// The program failed just after Ray lost a node.
    WorkerLost,
    /// Ray lost touch with the program, which may still be running.
    DriverLost,
    Stopped,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Try {
    pub id: String,
    pub end: Option<TryEnd>,
    pub exit_code: Option<u8>,
    /// Ray's words, for a job that has no exit code.
    pub message: Option<String>,
    pub started: Option<u64>,
    pub ended: Option<u64>,
    /// The job as Ray describes it.
    pub job: Value,
}

/// How many more tries each cause of failure allows.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Budget {
    pub retries: u32,
    pub recoveries: u32,
}

impl Budget {
    /// Whether another try follows these on the same cluster.
    pub fn allows_another(self, tries: &[Try]) -> bool {
        let count = |end| tries.iter().filter(|it| it.end == Some(end)).count() as u32;
        match tries.last().and_then(|last| last.end) {
            Some(TryEnd::Failed) => count(TryEnd::Failed) <= self.retries,
            Some(TryEnd::WorkerLost) => count(TryEnd::WorkerLost) <= self.recoveries,
            _ => false,
        }
    }

    /// Whether the job is over on this cluster.
    pub fn is_settled(self, tries: &[Try]) -> bool {
        tries.last().is_some_and(|last| last.end.is_some()) && !self.allows_another(tries)
    }
}
