//! The cluster that a workspace runs on. Anyscale's API calls it a session.

use raylift_sdk::Result;
use raylift_sdk::managed::State;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Api;

pub(crate) const LIST: &str = "/api/v2/decorated_sessions/";

/// The states in which a cluster may have machines.
pub(crate) const BILLED_STATES: [&str; 11] = [
    "Running",
    "StartingUp",
    "AwaitingStartup",
    "AwaitingFileMounts",
    "Updating",
    "Stopping",
    "Terminating",
    "StartupErrored",
    "UpdatingErrored",
    "StoppingErrored",
    "TerminatingErrored",
];

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Session {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) state: String,
    /// The state that it has been told to reach.
    pending_state: Option<String>,
    #[serde(default)]
    state_data: Value,
    pub(crate) creator: Creator,
    pub(crate) project: Option<Named>,
    pub(crate) cloud: Named,
    pub(crate) build: Option<Revision>,
    pub(crate) compute_template_id: Option<String>,
    pub(crate) idle_timeout: Option<i64>,
    pub(crate) allow_public_internet_traffic: Option<bool>,
    pub(crate) host_name: Option<String>,
    pub(crate) head_node_ip: Option<String>,
    latest_started_at: Option<String>,
    ha_job_id: Option<String>,
    is_system_cluster: Option<bool>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Creator {
    pub(crate) email: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Named {
    pub(crate) id: String,
    pub(crate) name: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Revision {
    pub(crate) id: String,
    application_template_name: String,
    revision: u32,
}

impl Revision {
    pub(crate) fn label(&self) -> String {
        format!("{}:{}", self.application_template_name, self.revision)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Starting,
    Running,
    Stopping,
    Stopped,
    Failed,
    Unknown,
}

impl Phase {
    pub(crate) fn of(state: &str) -> Self {
        match state {
            "Running" => Self::Running,
            "Terminating" | "Stopping" => Self::Stopping,
            "Terminated" | "Stopped" => Self::Stopped,
            errored if errored.ends_with("Errored") => Self::Failed,
            "StartingUp" | "AwaitingStartup" | "AwaitingFileMounts" | "Updating" => Self::Starting,
            _ => Self::Unknown,
        }
    }
}

impl From<Phase> for State {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Running => Self::Ready,
            Phase::Starting => Self::Starting,
            Phase::Stopping | Phase::Stopped => Self::Stopped,
            Phase::Failed => Self::Failed,
            Phase::Unknown => Self::Unknown,
        }
    }
}

impl Session {
    /// None where it has just been deleted.
    pub(crate) fn get(api: &Api, id: &str) -> Result<Option<Self>> {
        let found = api.one(api.get("/api/v2/decorated_sessions/{}", &[id]));
        found
            .map(Some)
            .or_else(|error| error.allow_not_found().map(|()| None))
    }

    /// Whether it is no job's, service's or workspace's, as the clusters of raylift 0.1 are.
    pub(crate) fn is_bare(&self) -> bool {
        self.ha_job_id.is_none()
            && self.is_system_cluster != Some(true)
            && !self.name.starts_with("workspace-cluster-")
    }

    pub(crate) fn find_bare(api: &Api, project_id: &str, name: &str) -> Result<Option<Self>> {
        let request = api
            .get(LIST, &[])
            .query("project_id", project_id)
            .query("name_match", name);
        let alike: Vec<Self> = api.all(request.query("archive_status", "ALL"))?;
        Ok(alike
            .into_iter()
            .find(|session| session.name == name && session.is_bare()))
    }

    pub(crate) fn phase(&self) -> Phase {
        match (
            self.pending_state.as_deref().map(Phase::of),
            Phase::of(&self.state),
        ) {
            (Some(Phase::Stopping | Phase::Stopped), _) => Phase::Stopping,
            (Some(_), _) => Phase::Starting,
            (None, Phase::Running) if self.host_name.is_none() => Phase::Starting,
            (None, phase) => phase,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        matches!(self.phase(), Phase::Starting | Phase::Running)
    }

    /// It changes once Anyscale has noticed a start.
    pub(crate) fn sign_of_start(&self) -> String {
        format!(
            "{} {:?} {:?}",
            self.state, self.pending_state, self.latest_started_at
        )
    }

    pub(crate) fn has_failed_to_stop(&self) -> bool {
        ["TerminatingErrored", "StoppingErrored"].contains(&self.state.as_str())
    }

    /// The state that users see, and Anyscale's words for it.
    pub(crate) fn state(&self) -> (State, Option<String>) {
        let detail = match self.phase() {
            Phase::Running => return (State::Ready, None),
            Phase::Starting => &self.state_data["startup"]["startup_progress"],
            Phase::Stopping => &self.state_data["stopping"]["stop_progress"],
            Phase::Failed if self.has_failed_to_stop() => {
                &self.state_data["stopping"]["stop_error"]
            }
            Phase::Failed => &self.state_data["startup"]["startup_error"],
            Phase::Stopped | Phase::Unknown => &Value::Null,
        };
        let state = self.phase().into();
        let words = detail.as_str().filter(|words| !words.is_empty());
        (
            state,
            Some(
                words.map_or(format!("Anyscale calls it {}", self.state), |words| {
                    format!("{words} ({})", self.state)
                }),
            ),
        )
    }
}
