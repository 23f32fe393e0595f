//! A cluster as Anyscale has it. Its API calls that a session.

use raylift_sdk::Result;
use raylift_sdk::managed::State;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Api;
use crate::place::Place;

pub(crate) const LIST: &str = "/api/v2/decorated_sessions/";

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Session {
    pub(crate) id: String,
    pub(crate) name: String,
    state: String,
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
    pub(crate) archived_at: Option<String>,
    /// For the dashboard. It is left out of the snapshot.
    #[serde(skip_serializing)]
    pub(crate) access_token: Option<String>,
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

impl Session {
    /// An archived cluster still holds its name, so it counts.
    pub(crate) fn find(api: &Api, place: &Place, name: &str) -> Result<Option<Self>> {
        let request = api
            .get(LIST, &[])
            .query("project_id", &place.project_id)
            .query("name_match", name);
        let alike: Vec<Self> = api.all(request.query("archive_status", "ALL"))?;
        Ok(alike.into_iter().find(|session| session.name == name))
    }

    pub(crate) fn phase(&self) -> Phase {
        match (self.pending_state.as_deref(), self.state.as_str()) {
            (Some("Terminated" | "Terminating" | "Stopped" | "Stopping"), _) => Phase::Stopping,
            (Some(_), _) => Phase::Starting,
            (None, "Running") if self.host_name.is_some() => Phase::Running,
            (None, "Terminating" | "Stopping") => Phase::Stopping,
            (None, "Terminated" | "Stopped") => Phase::Stopped,
            (None, errored) if errored.ends_with("Errored") => Phase::Failed,
            (
                None,
                "Running" | "StartingUp" | "AwaitingStartup" | "AwaitingFileMounts" | "Updating",
            ) => Phase::Starting,
            (None, _) => Phase::Unknown,
        }
    }

    pub(crate) fn has_failed_to_stop(&self) -> bool {
        ["TerminatingErrored", "StoppingErrored"].contains(&self.state.as_str())
    }

    /// The state that users see, and Anyscale's words for it.
    pub(crate) fn state(&self) -> (State, Option<String>) {
        let (state, detail) = match self.phase() {
            Phase::Running => return (State::Ready, None),
            Phase::Starting => (
                State::Starting,
                &self.state_data["startup"]["startup_progress"],
            ),
            Phase::Stopping => (
                State::Stopped,
                &self.state_data["stopping"]["stop_progress"],
            ),
            Phase::Stopped => (State::Stopped, &Value::Null),
            Phase::Failed if self.has_failed_to_stop() => {
                (State::Failed, &self.state_data["stopping"]["stop_error"])
            }
            Phase::Failed => (State::Failed, &self.state_data["startup"]["startup_error"]),
            Phase::Unknown => (State::Unknown, &Value::Null),
        };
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
