//! What happens during a command. Every view of progress is made from this one stream.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::plan::Line;
use crate::text::{size, span};

/// Text in an event has been cleared of secrets and control characters.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Note {
        message: String,
    },
    Warning {
        message: String,
        hint: Option<String>,
    },
    /// `ssh` begins or ends asking on the terminal for a host's password or second factor.
    Login {
        host: String,
        asking: bool,
    },
    Plan(Proposal),
    /// What the controller is about to do, and why.
    Decision {
        plan: Vec<Line>,
    },
    /// Something that is not one node is awaited: the lock, or the provider.
    Waiting {
        message: String,
    },
    Node {
        node: String,
        phase: Phase,
        detail: String,
        /// The file's command that this step runs.
        #[serde(skip_serializing_if = "Option::is_none")]
        command: Option<String>,
    },
    /// A request that a plugin made, or a line that it logged.
    Trace {
        plugin: String,
        message: String,
    },
    /// A line from a command on a node.
    Output {
        node: String,
        line: String,
    },
    Transfer(TransferProgress),
}

/// How far a copy has got. One that takes more than a second is reported twice a second, and each at its end.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct TransferProgress {
    /// The node that is copied to or from. It is empty for a server.
    pub node: String,
    pub what: String,
    /// Of files that are compressed on their way, these are the bytes before that.
    pub bytes: u64,
    pub total: Option<u64>,
    /// Since it began.
    pub seconds: f64,
    /// It has ended, well or badly.
    pub done: bool,
}

impl std::fmt::Display for TransferProgress {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rate = self.bytes as f64 / self.seconds.max(0.001);
        write!(out, "{}: {}", self.what, size(self.bytes))?;
        let total = self.total.filter(|total| *total > self.bytes);
        if let Some(total) = total {
            write!(out, " of {}", size(total))?;
        }
        write!(out, " at {}/s", size(rate as u64))?;
        match total.and_then(|total| {
            Duration::try_from_secs_f64(((total - self.bytes) as f64 / rate).ceil()).ok()
        }) {
            _ if self.done => write!(out, " in {:.1} s", self.seconds),
            Some(left) => write!(out, ", {} left", span(left)),
            None => Ok(()),
        }
    }
}

#[test]
fn a_transfer_shows_its_bytes_rate_and_time_left() {
    let mut progress = TransferProgress {
        what: "`~/data`".into(),
        bytes: 5_000_000,
        total: Some(20_000_000),
        seconds: 2.0,
        ..TransferProgress::default()
    };
    assert_eq!(
        progress.to_string(),
        "`~/data`: 5.0 MB of 20.0 MB at 2.5 MB/s, 6 s left"
    );
    progress.bytes = 0;
    assert_eq!(progress.to_string(), "`~/data`: 0 B of 20.0 MB at 0 B/s");
    (progress.bytes, progress.done) = (20_000_000, true);
    assert_eq!(
        progress.to_string(),
        "`~/data`: 20.0 MB at 10.0 MB/s in 2.0 s"
    );
}

/// A plan, with what the user should know before agreeing to it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Proposal {
    pub cluster: String,
    pub provider: String,
    /// The cluster does not exist yet.
    pub new: bool,
    pub plan: Vec<Line>,
    /// For a plan that ends, replaces or restarts something: where the cluster is.
    #[serde(default)]
    pub location: Option<String>,
    /// For such a plan: who launched it, where that is known.
    #[serde(default)]
    pub launched_by: Option<String>,
    /// The running jobs that it would end.
    pub interrupted_jobs: Vec<String>,
    /// The variables, secrets and paths that will leave this machine.
    pub sends: Vec<String>,
    /// None where a price is not known.
    pub cost: Option<Estimate>,
    /// The node types that cost an unknown amount.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpriced: Vec<String>,
}

impl Proposal {
    /// Whether it only replaces files that raylift itself has uploaded.
    pub fn only_copies_files(&self) -> bool {
        !self.plan.is_empty() && self.plan.iter().all(Line::only_copies_files)
    }
}

/// For an hour, in the currency of the prices.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    /// Once the plan is carried out.
    pub hourly: f64,
    /// At the most that the cluster can scale to.
    pub most: f64,
    /// When the provider's prices were looked up, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priced_at: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Creating,
    Waiting,
    Connecting,
    SyncingFiles,
    Initializing,
    Container,
    SettingUp,
    StartingRay,
    Ready,
    Removing,
    Removed,
    Stopping,
    Stopped,
    Failed,
}
